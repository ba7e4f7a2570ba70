"""The size budget of constant folding, which decides whether a fold is worth the bytes that it adds to the file."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value

_NODE_BYTES = 128
_SMALL_TOTAL = 8 << 10


class SizeBudget:
    """Lets a file grow by 1%, or a small file by a few kilobytes.

    Nodes that share large constants are judged as a group. For example, three Slices of one weight each add bytes, but
    folding all three frees the weight.
    """

    def __init__(self, model_bytes: int, small_file_allowance: int) -> None:
        self._small_file_allowance = small_file_allowance
        self._allowance = model_bytes // 100
        self._spent = 0
        self._small_total = 0

    def declined(self, analysis: Analysis, nodes: list[Node]) -> set[Node]:
        """Return the constant nodes that must stay unfolded. `nodes` must be in topological order."""
        unfolded: set[Node] = set()
        for group in _groups(analysis, nodes):
            if not self._try_spend_on(analysis, group):
                unfolded |= _growing_nodes(analysis, group)
        return unfolded | set(self._excess_small_results(analysis, nodes))

    def _excess_small_results(self, analysis: Analysis, nodes: list[Node]) -> Iterator[Node]:
        """Yield the nodes whose small results exceed the budget in total, although each is negligible by itself."""
        members = set(nodes)
        for node in reversed(nodes):
            added = sum(_size(analysis, t) for t in node.outputs if t.is_output or not members.issuperset(t.readers))
            stored = sum(_size(analysis, t) for t in node.inputs if stored_value(t) is not None)
            if node.inputs and max(_NODE_BYTES, stored) < added <= SMALL_CONSTANT_BYTES:
                self._small_total += added - _NODE_BYTES
                if self._small_total > max(self._allowance, _SMALL_TOTAL):
                    members.remove(node)  # the node stays, so its inputs must be stored
                    yield node

    def _try_spend_on(self, analysis: Analysis, group: list[Node]) -> bool:
        """Charge the budget with the net growth from folding a group, and return whether it fits."""
        members = set(group)

        def survives(tensor: Tensor) -> bool:
            return tensor.is_output or not members.issuperset(tensor.readers)

        sources = {t for node in group for t in _large(analysis, node.inputs) if t.producer not in members}
        added = sum(_size(analysis, t) for node in group for t in _large(analysis, node.outputs) if survives(t))
        growth = added - sum(_size(analysis, tensor) for tensor in sources if not survives(tensor))
        # The allowance for small files must not be spent on a second copy of a weight.
        return growth <= 0 or self.spend(growth, 0 if sources else self._small_file_allowance)

    def spend(self, size: int, min_allowance: int = 0) -> bool:
        """Take `size` bytes from the budget if it has them left, and return whether it did."""
        if self._spent + size > max(self._allowance, min_allowance):
            return False
        self._spent += size
        return True


def _growing_nodes(analysis: Analysis, group: list[Node]) -> set[Node]:
    """Return the nodes that stay unfolded in a group that is over budget: those that add more bytes than they free."""
    unfolded: set[Node] = set()
    for node in group:
        added = sum(_size(analysis, tensor) for tensor in _large(analysis, node.outputs))
        inputs = set(_large(analysis, node.inputs))
        only_here = (t for t in inputs if t.producer not in unfolded and len(t.readers) + t.output_count == 1)
        freed = sum(_size(analysis, tensor) for tensor in only_here)
        if added > freed:
            unfolded.add(node)
    return unfolded


def _groups(analysis: Analysis, nodes: list[Node]) -> Iterator[list[Node]]:
    """Yield the groups of nodes that are connected by large constants, each in topological order."""
    positions = {node: position for position, node in enumerate(nodes) if stored_value(node.outputs[0]) is None}
    seen: set[Node | Tensor] = set()
    for start in positions:
        if start in seen or not _large(analysis, start.outputs):
            continue
        group = [start]
        seen.add(start)
        for node in group:
            for tensor in _large(analysis, node.inputs + node.outputs):
                if tensor not in seen:
                    seen.add(tensor)
                    near = filter(None, (tensor.producer, *tensor.readers))
                    neighbours = [other for other in near if other in positions and other not in seen]
                    seen.update(neighbours)
                    group += neighbours
        yield sorted(group, key=positions.__getitem__)


def _large(analysis: Analysis, tensors: list[Tensor]) -> list[Tensor]:
    return [t for t in tensors if analysis[t].constant and _size(analysis, t) > SMALL_CONSTANT_BYTES]


def _size(analysis: Analysis, tensor: Tensor) -> int:
    info = analysis[tensor]
    if info.value is not None and info.dtype == TensorProto.STRING:
        return sum(map(len, info.value.flat))
    return info.nbytes or 0
