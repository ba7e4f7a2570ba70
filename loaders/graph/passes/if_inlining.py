"""Replacing an If by one of its branches."""

from __future__ import annotations

from collections import Counter

from onnxchain.loaders.graph.analysis import Analysis, taken_branch
from onnxchain.loaders.graph.ir import Index, Node, Scope, Tensor, edits


def find_constant_ifs(analysis: Analysis) -> dict[Node, str]:
    """The Ifs that can be inlined, each with the branch that it takes."""
    ifs = [node for node in analysis.index.nodes() if node.op == "If" and node.inputs and len(node.subgraphs) == 2]
    # An output may need an Identity to keep its name, which took no sequence or optional before opset 16.
    if analysis.index.opset("") < 16:
        ifs = [node for node in ifs if not any(t.is_output and analysis[t].container for t in node.outputs)]
    return {node: branch for node in ifs if (branch := taken_branch(analysis[node.inputs[0]]))}


def inline_constant_ifs(analysis: Analysis) -> int:
    """Inline each If whose condition is known. Returns their number."""
    if decided := find_constant_ifs(analysis):
        inliner = _BranchInliner(analysis.index)
        for node, branch in reversed(decided.items()):  # inner ones first, to be moved along with those around them
            inliner.inline(node, node.subgraph(branch))
    return len(decided)


class _BranchInliner:
    """Moves branches out into the scopes around them, renaming only what would collide there."""

    def __init__(self, index: Index) -> None:
        scopes = list(index.main.walk())
        self._tensor_names = Counter(name for scope in scopes for name in scope.tensors)
        self._node_names = Counter(node.name for scope in scopes for node in scope.nodes)

    def inline(self, node: Node, branch: Scope) -> None:
        scope, results = node.scope, list(branch.output_ports)
        made_inside = {port.tensor for port in results if port.tensor.scope is branch}
        edits.set_outputs(branch, [])
        self._move(branch, scope)
        edits.remove_node(node)
        # Aliasing may hand a result's producer over to an output, and the branch may list that result again.
        moved: dict[Tensor, Tensor] = {}
        for output, port in zip(node.outputs, results, strict=True):
            if output:
                result = moved.get(port.tensor, port.tensor)
                edits.alias(output, result, keep_name=result in made_inside)
                moved[port.tensor] = result if result.is_defined else output

    def _move(self, branch: Scope, scope: Scope) -> None:
        for tensor in list(branch.tensors.values()):
            if self._tensor_names[tensor.name] > 1:
                self._tensor_names[tensor.name] -= 1
                edits.rename(tensor, scope.index.fresh_name(tensor.name))
        for node in branch.nodes:
            if node.name and self._node_names[node.name] > 1:
                self._node_names[node.name] -= 1
                node.name = scope.index.fresh_node_name(node.name)
        edits.move_contents(branch, scope)
