"""What the values of a graph's float32 constants mean for the nodes that read them."""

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
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._extents: dict[Tensor, MagnitudeRange] = {}

    def extent(self, tensor: Tensor) -> MagnitudeRange | None:
        """The extent of a float32 constant that is stored or small, or of an input's default."""
        if tensor not in self._extents:
            if (stored := self._message(tensor)) is None:
                return None
            self._extents[tensor] = magnitude_range(self._analysis.index.weights, stored)
        return self._extents[tensor]

    def _message(self, tensor: Tensor) -> TensorProto | None:
        fact = self._analysis[tensor]
        if fact.dtype != TensorProto.FLOAT:
            return None
        if fact.constant and fact.value is not None:
            return self._analysis.message(tensor)
        return tensor.initializer if tensor.is_fed else stored_value(tensor)

    def least_divisor(self, node: Node) -> float | None:
        """The least value of a constant that a node divides by, if float16 would lose it among the others."""
        position = {"Div": 1, "BatchNormalization": 4}.get(node.op)
        if position is None or (stored := self._message(node.inputs[position])) is None:
            return None
        epsilon = node.attribute("epsilon", 1e-5) if position == 4 else 0
        least = min_magnitude(self._analysis.index.weights, stored) + epsilon
        return least if 0 < least < FP16_MIN_ACCURATE and math.prod(stored.dims) > 1 else None

    def has_fine_limit(self, node: Node) -> bool:
        """Whether a node keeps values just short of a whole number, as 0.99999 does, onto which float16 would round."""
        limits = (self._analysis[t].value for t in node.inputs if node.op in ("Clip", "Min") and self.extent(t))
        numbers = (float(limit.item()) for limit in limits if limit is not None and limit.size == 1)
        return any(0.5 < abs(n) < 1024 and not n.is_integer() and float(np.float16(n)).is_integer() for n in numbers)

    def is_idle(self, node: Node, position: int) -> bool:
        """Whether a constant is a limit that nothing reaches, or a weight so near zero that it may as well be."""
        tensor = node.inputs[position]
        found, value = self.extent(tensor), self._analysis[tensor].value
        if found is None or stored_value(tensor) is None:
            return False
        if found.is_tiny:
            return node.op in ("Conv", "Gemm", "LayerNormalization") and position == 2
        if value is None or value.size != 1:
            return False
        is_upper = node.op == "Min" or (node.op, position) == ("Clip", 2)
        is_lower = node.op == "Max" or (node.op, position) == ("Clip", 1)
        return bool(is_upper if value.item() > 0 else is_lower)
