"""Inlining of If nodes whose condition is constant."""

from __future__ import annotations

from collections import Counter

from onnxchain.loaders.graph.analysis import Analysis, taken_branch
from onnxchain.loaders.graph.ir import Index, Node, Scope, Tensor, edits


def find_constant_ifs(analysis: Analysis) -> dict[Node, str]:
    """Return the If nodes that can be inlined, each with the attribute name of the branch that it takes."""
    ifs = [node for node in analysis.index.nodes() if node.op == "If" and node.inputs and len(node.subgraphs) == 2]
    # An output may need an Identity to keep its name, and Identity accepts all sequences and optionals only
    # from opset 16.
    if analysis.index.opset("") < 16:
        ifs = [node for node in ifs if not any(t.is_output and analysis[t].container for t in node.outputs)]
    return {node: branch for node in ifs if (branch := taken_branch(analysis[node.inputs[0]]))}


def inline_constant_ifs(analysis: Analysis) -> int:
    """Replace each If whose condition is known with the branch that it takes, and return how many were replaced."""
    if branches := find_constant_ifs(analysis):
        inline_branches(analysis.index, branches)
    return len(branches)


def inline_branches(index: Index, branches: dict[Node, str]) -> None:
    """Replace some Ifs, given in the order of `index.nodes()`, each with the branch in the named attribute."""
    inliner = _BranchInliner(index)
    for node, branch in reversed(branches.items()):  # innermost first, so that they move with the outer branch
        inliner.inline(node, node.subgraph(branch))


class _BranchInliner:
    """Moves the contents of branches into the enclosing scope, renaming only what would collide there."""

    def __init__(self, index: Index) -> None:
        scopes = list(index.main.walk())
        self._tensor_names = Counter(name for scope in scopes for name in scope.tensors)
        self._node_names = Counter(node.name for scope in scopes for node in scope.nodes)

    def inline(self, node: Node, branch: Scope) -> None:
        scope, results = node.scope, list(branch.output_ports)
        defined_inside = {port.tensor for port in results if port.tensor.scope is branch}
        for dropped in (inner for other in node.subgraphs if other is not branch for inner in other.walk()):
            self._tensor_names.subtract(iter(dropped.tensors))
            self._node_names.subtract(inner.name for inner in dropped.nodes)
        edits.set_outputs(branch, [])
        self._move(branch, scope)
        edits.remove_node(node)
        # Aliasing may make a result's producer write the If's output instead, and a branch may list a result twice.
        moved: dict[Tensor, Tensor] = {}
        for output, port in zip(node.outputs, results, strict=True):
            if output:
                result = moved.get(port.tensor, port.tensor)
                edits.alias(output, result, keep_name=result in defined_inside)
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
