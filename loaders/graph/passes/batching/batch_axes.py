"""Where each tensor has its samples, and the edits that the rules for single ops share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxchain.loaders.graph.analysis import Analysis, Dim
from onnxchain.loaders.graph.ir import Node, Tensor, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder


class MixesSamplesError(Exception):
    """A node cannot treat the samples of a batch apart. The message completes a sentence about the node."""


@dataclass(frozen=True)
class BatchAxis:
    """An axis that holds the batch, and perhaps more: it is [outer, batch, inner], flattened."""

    axis: int
    outer: Dim = 1


class Batch:
    """The state of freeing one graph's batch. All shapes, those of `analysis` too, stay those of the original size."""

    def __init__(self, analysis: Analysis, size: int, source: Tensor, axis: int) -> None:
        """`size` is the original batch size, and `source` an input that has the batch on `axis`."""
        self.analysis, self.size = analysis, size
        self.shape = analysis.shape
        self.axes: dict[Tensor, BatchAxis] = {}
        self.new = NodeBuilder(analysis.index.main, "batch")
        self.count = self.new.size(source, axis)
        """The batch size at run time, as a list of one."""
        self._factors: dict[tuple[int, int], Tensor] = {}

    def factors(self, rank: int, axis: int) -> Tensor:
        """Return a list of ones, with the batch size at `axis`."""
        if (rank, axis) not in self._factors:
            self._factors[rank, axis] = self.new.joined(*(self.count if i == axis else 1 for i in range(rank)))
        return self._factors[rank, axis]

    def rescaled(self, sizes: Tensor, rank: int, axis: int, undo: bool = False) -> Tensor:
        """Turn a shape for the original batch into one for the present batch, or with `undo` the other way."""
        original = self.new.constant([self.size if i == axis else 1 for i in range(rank)]) if self.size > 1 else None
        factor, divisor = (original, self.factors(rank, axis)) if undo else (self.factors(rank, axis), original)
        sizes = self.new.op("Mul", sizes, factor) if factor else sizes
        return self.new.op("Div", sizes, divisor) if divisor else sizes

    def common(self, node: Node, positions: range, rank: int, broadcasts: bool) -> BatchAxis:
        """Return the batch axis of a node's result of some rank, and fit the inputs that have no batch to it."""
        tensors = {i: node.inputs[i] for i in positions if node.inputs[i]}
        offsets = {i: rank - len(self.shape(tensor)) for i, tensor in tensors.items()}
        batched = {i: self.axes[tensor] for i, tensor in tensors.items() if tensor in self.axes}
        placed = {i: BatchAxis(own.axis + offsets[i], own.outer) for i, own in batched.items()}
        found = next(iter(placed.values()))
        own_axes = {i: found.axis - offset for i, offset in offsets.items()}
        sizes = {i: self.shape(tensors[i])[axis] if axis >= 0 else 1 for i, axis in own_axes.items()}
        is_broadcast = len({size == self.size for i, size in sizes.items() if i in placed or size != 1}) > 1
        if len(set(placed.values())) > 1 or is_broadcast:
            raise MixesSamplesError("combines each sample with the others")
        for i in (i for i in tensors if i not in placed and not (broadcasts and sizes[i] == 1)):
            place = BatchAxis(own_axes[i], found.outer)
            edits.set_input(node, i, self.for_each_sample(tensors[i], place, broadcasts and sizes[i] == self.size))
        return found

    def for_each_sample(self, tensor: Tensor, place: BatchAxis, may_broadcast: bool) -> Tensor:
        """Repeat a tensor that does not depend on the samples, such as a class token, for each of them."""
        shape = self.shape(tensor)
        if place.outer != 1:
            raise MixesSamplesError(f"needs {tensor.name!r} repeated within an axis")
        if self.size > 1:
            tensor = self._first_sample(tensor, place.axis)
        if shape[place.axis] != self.size:
            return self.new.op("Tile", tensor, self.factors(len(shape), place.axis))
        return tensor if may_broadcast else self.new.op("Expand", tensor, self.factors(len(shape), place.axis))

    def _first_sample(self, tensor: Tensor, axis: int) -> Tensor:
        shape, node = self.shape(tensor), tensor.producer
        if self.analysis[tensor].constant:
            parts = np.split(value := self.analysis.value(tensor), self.size, axis)
            if all(np.array_equal(part, parts[0]) for part in parts):
                return self.new.constant(parts[0], value.dtype)
        elif node is not None and node.op in ("ConstantOfShape", "Expand") and isinstance(size := shape[axis], int):
            before = self.shape(node.inputs[0]) if node.op == "Expand" else ()
            if (*[1] * len(shape), *before)[axis - len(shape)] == 1:
                return self.new.op("Slice", tensor, starts=[0], ends=[size // self.size], axes=[axis])
        raise MixesSamplesError(f"gives each of the {self.size} samples its own part of {tensor.name!r}")
