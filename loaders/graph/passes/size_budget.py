"""Which folds are worth the room that their results take in the file."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value

_NODE_BYTES = 128
_SMALL_TOTAL = 8 << 10


class SizeBudget:
    """A file may grow by 1%, and a small one by a few kilobytes.

    Nodes that share large constants are judged together: three Slices of one weight each add bytes, but between
    them they free the weight.
    """

    def __init__(self, model_bytes: int, small_file_allowance: int) -> None:
        self._least = small_file_allowance
        self._share = model_bytes // 100
        self._spent = 0
        self._small_total = 0

    def declined(self, analysis: Analysis, nodes: list[Node]) -> set[Node]:
        """Those of the constant nodes, given in running order, that are to stay."""
        stay: set[Node] = set()
        for group in _groups(analysis, nodes):
            if not self._afford(analysis, group):
                stay |= _growing(analysis, group)
        return stay | set(self._one_too_many(analysis, nodes))

    def _one_too_many(self, analysis: Analysis, nodes: list[Node]) -> Iterator[Node]:
        """A small result is free, but not a thousand of them."""
        members = set(nodes)
        for node in reversed(nodes):
            added = sum(_size(analysis, t) for t in node.outputs if t.is_output or not members.issuperset(t.readers))
            stored = sum(_size(analysis, t) for t in node.inputs if stored_value(t) is not None)
            if node.inputs and max(_NODE_BYTES, stored) < added <= SMALL_CONSTANT_BYTES:
                self._small_total += added - _NODE_BYTES
                if self._small_total > max(self._share, _SMALL_TOTAL):
                    members.remove(node)  # what it reads is then needed
                    yield node

    def _afford(self, analysis: Analysis, group: list[Node]) -> bool:
        members = set(group)

        def survives(tensor: Tensor) -> bool:
            return tensor.is_output or not members.issuperset(tensor.readers)

        sources = {t for node in group for t in _large(analysis, node.inputs) if t.producer not in members}
        added = sum(_size(analysis, t) for node in group for t in _large(analysis, node.outputs) if survives(t))
        growth = added - sum(_size(analysis, tensor) for tensor in sources if not survives(tensor))
        # The few kilobytes are not for storing a weight a second time.
        return growth <= 0 or self.spend(growth, 0 if sources else self._least)

    def spend(self, size: int, least_allowance: int = 0) -> bool:
        """Take some bytes from the budget, if it has them."""
        if self._spent + size > max(self._share, least_allowance):
            return False
        self._spent += size
        return True


def _growing(analysis: Analysis, group: list[Node]) -> set[Node]:
    """What has to stay of a group that is too costly: all but the nodes that pay for themselves."""
    stay: set[Node] = set()
    for node in group:
        added = sum(_size(analysis, tensor) for tensor in _large(analysis, node.outputs))
        inputs = set(_large(analysis, node.inputs))
        freed = sum(
            _size(analysis, t) for t in inputs if t.producer not in stay and len(t.readers) + t.output_count == 1
        )
        if added > freed:
            stay.add(node)
    return stay


def _groups(analysis: Analysis, nodes: list[Node]) -> Iterator[list[Node]]:
    """The nodes that touch large tensors, split into those connected by them, each in running order."""
    place = {node: position for position, node in enumerate(nodes) if stored_value(node.outputs[0]) is None}
    seen: set[Node | Tensor] = set()
    for start in place:
        if start in seen or not _large(analysis, start.outputs):
            continue
        group = [start]
        seen.add(start)
        for node in group:
            for tensor in _large(analysis, node.inputs + node.outputs):
                if tensor not in seen:
                    seen.add(tensor)
                    near = [n for n in (tensor.producer, *tensor.readers) if n and n in place and n not in seen]
                    seen.update(near)
                    group += near
        yield sorted(group, key=place.__getitem__)


def _large(analysis: Analysis, tensors: list[Tensor]) -> list[Tensor]:
    return [
        tensor for tensor in tensors if analysis[tensor].constant and _size(analysis, tensor) > SMALL_CONSTANT_BYTES
    ]


def _size(analysis: Analysis, tensor: Tensor) -> int:
    fact = analysis[tensor]
    if fact.value is not None and fact.dtype == TensorProto.STRING:
        return sum(map(len, fact.value.flat))
    return fact.nbytes or 0
