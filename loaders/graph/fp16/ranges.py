"""The tensors whose values float16 cannot hold, as far as the constants show."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis.constants import stored_value
from onnxchain.loaders.graph.analysis.dims import terms_of
from onnxchain.loaders.graph.analysis.inference import Analysis
from onnxchain.loaders.graph.fp16.values import LARGEST, SMALLEST, Extent, extent
from onnxchain.loaders.graph.ir import Node, Tensor

_BOUNDED = {
    *("Cos", "Erf", "Exp", "HardSigmoid", "Hardmax", "Log", "Reciprocal", "Sigmoid", "Sign", "Sin", "Softmax"),
    *("Softsign", "Tanh", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    "RMSNormalization",
}
"""Ops whose result is of ordinary size even if a mask or a huge scale goes in."""
_COUNT_OF_ELEMENTS = 1e6
"""What a product of dynamic sizes is taken to reach."""
_GUARDING = {"Add", "Clip", "Max"}
_SINGULAR_AT_ZERO = {"Div", "Log", "Pow", "Reciprocal", "Sqrt"}


class Ranges:
    """Follows huge constants, such as a mask's -3.4e38, until an op such as Softmax brings them back into range.

    A tiny one, such as an epsilon, is followed to the op that it keeps away from zero. Give it nodes in running order.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._extents: dict[Tensor, Extent] = {}
        self._magnitudes: dict[Tensor, float] = {}

    def extent(self, tensor: Tensor) -> Extent | None:
        """The extent of a stored float32 constant."""
        if tensor not in self._extents:
            stored = stored_value(tensor)
            if stored is None or stored.data_type != TensorProto.FLOAT:
                return None
            self._extents[tensor] = extent(self._analysis.graph.weights, stored)
        return self._extents[tensor]

    def outlier(self, tensor: Tensor) -> float | None:
        """Roughly the magnitude that a tensor reaches, if float16 cannot hold that."""
        found = self.extent(tensor)
        if found is None:
            return self._magnitudes.get(tensor)
        return found.peak if found.is_huge or found.is_tiny else None

    def offender(self, node: Node) -> Tensor | None:
        """An input that keeps a node from working in float16."""
        if node.op in ("Shape", "Size"):
            return None
        for position, tensor in enumerate(node.inputs):
            if self.outlier(tensor) is not None and not self._is_idle(node, position):
                return tensor
        return None

    def inherit(self, tensor: Tensor, sources: list[Tensor]) -> None:
        """Note that a tensor may be any of some others."""
        if huge := [size for source in sources if (size := self.outlier(source) or 0) > LARGEST]:
            self._magnitudes[tensor] = max(huge)

    def visit(self, node: Node) -> None:
        size = self._magnitude(node)
        if size is not None and (size > LARGEST or 0 < size < SMALLEST):
            floats = (tensor for tensor in node.outputs if self._analysis[tensor].dtype == TensorProto.FLOAT)
            self._magnitudes.update(dict.fromkeys(floats, size))

    def _magnitude(self, node: Node) -> float | None:
        if node.op == "ConstantOfShape" and (fill := node.attribute("value")) and fill.data_type == TensorProto.FLOAT:
            return extent(self._analysis.graph.weights, fill).peak
        if node.op == "Pad" and node.attribute("value"):
            return float(abs(node.attribute("value")))
        if node.op in ("Cast", "CastLike") and (fact := self._analysis[node.inputs[0]]).dtype != TensorProto.FLOAT:
            if any(len(symbols) > 1 for size in fact.elements or () for symbols in terms_of(size)):
                return _COUNT_OF_ELEMENTS
            is_number = fact.value is not None and fact.value.dtype.kind in "iuf"
            return float(np.abs(np.asarray(fact.value, float)).max(initial=0)) if is_number else None
        if node.op in _BOUNDED or self.offender(node) is None:
            return None
        sizes = [self.outlier(t) if not self._is_idle(node, i) else None for i, t in enumerate(node.inputs)]
        known = [size for size in sizes if size is not None]
        if node.op == "Sqrt":
            return math.sqrt(known[0])
        if node.op in ("Mul", "Div"):
            first, second = (size or self._ordinary(tensor) for size, tensor in zip(sizes, node.inputs, strict=True))
            # What a tiny factor or a huge divisor is applied to is presumably huge.
            is_guarded = node.op == "Div" and second < 1 and not self._analysis[node.inputs[1]].constant
            return None if is_guarded else max(first * second if node.op == "Mul" else first / second, 1)
        if max(known) > LARGEST:
            return max(known)
        all_tiny = all(size is not None for size in sizes[:1]) and node.op not in _GUARDING | {"Sub", "Sum", "Concat"}
        return min(known) if all_tiny or (node.op in _GUARDING and _meets_singularity(node)) else None

    def _ordinary(self, tensor: Tensor) -> float:
        found = self.extent(tensor)
        return (found.peak if found else 0) or 1.0

    def _is_idle(self, node: Node, position: int) -> bool:
        """Whether a constant is a limit that nothing reaches, or a weight so near zero that it may as well be."""
        tensor = node.inputs[position]
        found, value = self.extent(tensor), self._analysis[tensor].value
        if found is None:
            return False
        if found.is_tiny:
            return node.op in ("Conv", "Gemm", "LayerNormalization") and position == 2
        if value is None or value.size != 1:
            return False
        is_upper = node.op == "Min" or (node.op, position) == ("Clip", 2)
        is_lower = node.op == "Max" or (node.op, position) == ("Clip", 1)
        return bool(is_upper if value.item() > 0 else is_lower)


def _meets_singularity(node: Node) -> bool:
    readers = list(node.outputs[0].readers)
    readers += (after for reader in list(readers) if reader.op == "Expand" for after in reader.outputs[0].readers)
    return any(reader.op in _SINGULAR_AT_ZERO for reader in readers)
