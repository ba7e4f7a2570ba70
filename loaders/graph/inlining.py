"""Replacing an If by one of its branches."""

from __future__ import annotations

from collections import Counter

from onnxchain.loaders.graph import editing
from onnxchain.loaders.graph.index import Index
from onnxchain.loaders.graph.ir import Node, Scope, Tensor


class BranchInliner:
    """Moves branches out into the scopes around them, renaming only what would collide there."""

    def __init__(self, index: Index) -> None:
        scopes = list(index.main.walk())
        self._tensor_names = Counter(name for scope in scopes for name in scope.tensors)
        self._node_names = Counter(node.name for scope in scopes for node in scope.nodes)

    def inline(self, node: Node, branch: Scope) -> None:
        scope, results = node.scope, list(branch.output_ports)
        editing.set_outputs(branch, [])
        self._move(branch, scope)
        editing.remove_node(node)
        # Aliasing may hand a result's producer over to an output, and the branch may list that result again.
        moved: dict[Tensor, Tensor] = {}
        for output, port in zip(node.outputs, results, strict=True):
            if output:
                result = moved.get(port.tensor, port.tensor)
                editing.alias(output, result)
                moved[port.tensor] = result if result.is_defined else output

    def _move(self, branch: Scope, scope: Scope) -> None:
        for tensor in list(branch.tensors.values()):
            if self._tensor_names[tensor.name] > 1:
                self._tensor_names[tensor.name] -= 1
                editing.rename(tensor, scope.index.fresh_name(tensor.name))
            tensor.scope = scope
            scope.tensors[tensor.name] = tensor
        for node in branch.nodes:
            if node.name and self._node_names[node.name] > 1:
                self._node_names[node.name] -= 1
                while self._node_names[name := scope.index.fresh_name(node.name)]:
                    pass
                node.proto.name = name
            node.scope = scope
        scope.nodes |= branch.nodes
        scope.stored |= branch.stored
        branch.nodes = {}
