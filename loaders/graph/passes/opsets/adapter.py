"""The definition of an adapter, which rewrites a node for the next higher or lower version of its op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import Analysis, NotKnownError, Shape, normal_axis
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits
from onnxchain.loaders.graph.passes.node_builder import OPEN, NodeBuilder


class RefusalError(Exception):
    """The other opset cannot express a node. The message says why, and completes a sentence about the node."""


class Conversion(NodeBuilder):
    """One node on its way to another opset. New nodes are written in that opset."""

    def __init__(self, old: Node, analysis: Analysis, notes: list[str]) -> None:
        super().__init__(old.scope, next((tensor.name for tensor in old.outputs if tensor), old.op_type))
        self.old, self.analysis, self.notes = old, analysis, notes
        self.inputs = list(old.inputs)

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] or None if position < len(self.inputs) else None

    def shape(self, position: int = 0) -> Shape:
        shape = self.analysis[self.inputs[position]].shape
        if shape is None:
            raise RefusalError(f"needs the rank of {self.inputs[position].name!r}, which is not known")
        return shape

    def axis(self, axis: int) -> int:
        """Return an axis of the first input, counted from the front."""
        return axis if axis >= 0 else normal_axis(axis, len(self.shape()))

    def dtype(self, position: int = 0) -> np.dtype[Any]:
        if not (dtype := self.analysis[self.inputs[position]].dtype):
            raise RefusalError(f"needs the type of {self.inputs[position].name!r}, which is not known")
        return dtypes.to_numpy(dtype)

    def is_constant(self, position: int) -> bool:
        return self.input(position) is None or self.analysis[self.inputs[position]].constant

    def value(self, position: int) -> Array:
        if not self.is_constant(position):
            raise RefusalError(f"computes {self.inputs[position].name!r} at run time, and it would have to be constant")
        return self.analysis.value(self.inputs[position])

    def ints(self, position: int) -> list[int]:
        """Return the values of a constant input, or none if it is left out."""
        try:
            return self.analysis.node_context(self.old).ints(position)
        except NotKnownError:
            return list(self.value(position).ravel().tolist())

    def like(self, value: Any, position: int = 0) -> Tensor:
        """Return a constant of an input's type."""
        return self.constant(value, self.dtype(position))

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return self.op("Cast", tensor, to=dtypes.from_numpy(np.dtype(dtype)))

    def take(self, name: str, default: Any = None) -> Any:
        """Remove an attribute, and return its value."""
        value = self.old.attribute(name, default)
        edits.set_attribute(self.old, name, None)
        return value

    def set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            edits.set_attribute(self.old, name, value)

    def set_inputs(self, *inputs: Tensor | None) -> None:
        edits.set_node_inputs(self.old, inputs)

    def then(self, build: Callable[[Tensor], Tensor], position: int = 0) -> None:
        """Put more nodes after one of the node's outputs. `build` adds them, and returns their result."""
        result = self.old.outputs[position]
        inner = edits.new_tensor(self.scope, result.name)
        edits.set_output(self.old, position, inner)
        edits.alias(result, build(inner), keep_name=True)

    def reshape_exactly(self, data: Tensor, shape: Tensor, rank: int | None) -> Tensor:
        """Reshape so that a 0 in `shape` means zero, although before opset 14 it copies a size of the input.

        The input is first given zeros in the same places. `rank` is that of the result, if it is known.
        """
        if rank != 0:
            kept = self.cast(self.cast(shape, bool), np.int64)
            if rank is None:
                ones = self.op("Add", self.op("Sub", kept, kept), self.constant(1))
                column = self.joined(-1, self.op("Slice", ones, starts=[1], ends=[OPEN]))
            else:
                column = self.constant([-1] + [1] * (rank - 1))
            data = self.op("Expand", self.op("Reshape", data, column), kept)
        return self.op("Reshape", data, shape)

    def become(self, *results: Tensor) -> None:
        self.replace(self.old, *results)


Adapter = Callable[[Conversion], object]


class Adapters(dict[tuple[str, int], Adapter]):
    """Adapters, by op and by the opset in which the op changed."""

    def adapts(self, ops: str, *versions: int) -> Callable[[Adapter], Adapter]:
        """Register an adapter for some ops, separated by spaces, at the opsets in which they changed."""

        def register(adapter: Adapter) -> Adapter:
            self.update({(op, version): adapter for op in ops.split() for version in versions})
            return adapter

        return register


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise RefusalError(reason)


REFUSALS = Adapters()
"""These apply in both directions, except where a direction has an adapter of its own."""


@REFUSALS.adapts("Scan", 9)
@REFUSALS.adapts("Upsample", 7)
@REFUSALS.adapts("Cast Tile", 6)
@REFUSALS.adapts("Reshape", 5)
@REFUSALS.adapts("Pad", 2)
def _redesigned(c: Conversion) -> None:
    raise RefusalError("works in another way there")


@REFUSALS.adapts("AveragePool", 19)
def _negative_padding(c: Conversion) -> None:
    """Refuse a pool whose SAME padding can be negative, which ONNX Runtime treats in another way from opset 19."""
    skips = any(np.greater(c.old.attribute("strides", 1), c.old.attribute("kernel_shape")))
    is_same = c.old.attribute("auto_pad", "NOTSET").startswith("SAME")
    refuse_if(skips and is_same, "has SAME padding and strides above its kernel, which backends may then refuse")


@REFUSALS.adapts("GlobalLpPool LpPool", 2)
def _whole_norm(c: Conversion) -> None:
    norm = c.take("p", 2)
    refuse_if(norm != int(norm), f"has a norm of {norm}")
    c.set(p=int(norm) if c.opset >= 2 else float(norm))


@REFUSALS.adapts("Attention", 24)
def _short_mask(c: Conversion) -> None:
    """From opset 24, a mask that is shorter than the keys is padded. Before, a length of 1 is broadcast."""
    if c.input(3) and not c.input(4) and (mask := c.analysis[c.inputs[3]].shape) and isinstance(mask[-1], int):
        keys = (c.analysis[c.inputs[1]].shape or (None, None))[-2]
        refuse_if(mask[-1] != keys and (mask[-1] == 1 or isinstance(keys, int)), "has a mask shorter than its keys")


@REFUSALS.adapts("Cast CastLike", 24)
def _saturated_infinity(c: Conversion) -> None:
    target = c.analysis[c.old.outputs[0]].dtype
    is_affected = target in (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ) and c.old.attribute("saturate", 1)
    refuse_if(is_affected, "turns infinity into NaN before opset 24, and into the largest number from there on")
    c.take("round_mode")


REDUCTIONS = " ".join(sorted(op_traits.REDUCTIONS - {"ReduceSum"}))
"""The reductions whose `axes` became an input in opset 18. For ReduceSum that happened in 13."""
BINARY_OPS = "Add And Div Equal Greater Less Mul Or Pow Sub Xor"


HAMMING_ALPHA = 25 / 46
"""Before opset 29 this is fixed. From there on it is an attribute, with another default."""
