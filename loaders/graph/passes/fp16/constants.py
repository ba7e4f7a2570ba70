"""Checks on float32 constants that decide whether their consumers can run in float16."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value
from onnxchain.loaders.graph.passes.fp16.weight_conversion import (
    FP16_MIN_ACCURATE,
    MagnitudeRange,
    magnitude_range,
    min_magnitude,
)


class Constants:
    """Answers questions about the magnitudes of a graph's float32 constants, and caches their ranges."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._ranges: dict[Tensor, MagnitudeRange] = {}

    def range_of(self, tensor: Tensor) -> MagnitudeRange | None:
        """Return the magnitude range of a stored or small float32 constant, or of an input's default, or else None."""
        if tensor not in self._ranges:
            if (stored := self._message(tensor)) is None:
                return None
            self._ranges[tensor] = magnitude_range(self._analysis.index.weights, stored)
        return self._ranges[tensor]

    def _message(self, tensor: Tensor) -> TensorProto | None:
        info = self._analysis[tensor]
        if info.dtype != TensorProto.FLOAT:
            return None
        if info.constant and info.value is not None:
            return self._analysis.message(tensor)
        return tensor.initializer if tensor.is_fed else stored_value(tensor)

    def tiny_divisor(self, node: Node) -> float | None:
        """Return the smallest magnitude in a node's constant divisor, if it is too small for float16.

        The divisor is a Div's second input, or a BatchNormalization's variance plus epsilon. It must have several
        elements, since the tensor's peak magnitude already covers a single one.
        """
        position = {"Div": 1, "BatchNormalization": 4}.get(node.op)
        if position is None or (stored := self._message(node.inputs[position])) is None:
            return None
        epsilon = node.attribute("epsilon", 1e-5) if position == 4 else 0
        smallest = min_magnitude(self._analysis.index.weights, stored) + epsilon
        return smallest if 0 < smallest < FP16_MIN_ACCURATE and math.prod(stored.dims) > 1 else None

    def has_near_integer_bound(self, node: Node) -> bool:
        """Whether a Clip or Min has a bound close to an integer, such as 0.99999, that float16 would round to it."""
        limits = (self._analysis[t].value for t in node.inputs if node.op in ("Clip", "Min") and self.range_of(t))
        numbers = (float(limit.item()) for limit in limits if limit is not None and limit.size == 1)
        return any(0.5 < abs(n) < 1024 and not n.is_integer() and float(np.float16(n)).is_integer() for n in numbers)

    def is_harmless(self, node: Node, position: int) -> bool:
        """Whether an out-of-range constant input is harmless: a bound that nothing reaches, or a negligible bias."""
        tensor = node.inputs[position]
        magnitudes, value = self.range_of(tensor), self._analysis[tensor].value
        if magnitudes is None or stored_value(tensor) is None:
            return False
        if magnitudes.is_tiny:
            return node.op in ("Conv", "Gemm", "LayerNormalization") and position == 2
        if value is None or value.size != 1:
            return False
        is_upper = node.op == "Min" or (node.op, position) == ("Clip", 2)
        is_lower = node.op == "Max" or (node.op, position) == ("Clip", 1)
        return bool(is_upper if value.item() > 0 else is_lower)
