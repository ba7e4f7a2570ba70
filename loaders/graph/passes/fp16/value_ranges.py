"""Range analysis: find the tensors whose values do not fit float16, as far as the graph's constants show."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, Analysis, terms_of
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.fp16.constants import Constants
from onnxchain.loaders.graph.passes.fp16.weight_conversion import FP16_MAX, FP16_MIN_ACCURATE, magnitude_range

_BOUNDED = {
    *("Cos", "Erf", "Exp", "HardSigmoid", "Hardmax", "Log", "Reciprocal", "Sigmoid", "Sign", "Sin", "Softmax"),
    *("Softsign", "Tanh", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    "RMSNormalization",
}
"""Ops whose output has an ordinary magnitude even if an input is a mask or has a huge scale."""
_COUNT_OF_ELEMENTS = 1e6
"""The magnitude that a product of dynamic dimensions is assumed to reach."""
_GUARDING = {"Add", "Clip", "Max", "Sum", "Where"}
_ARITHMETIC = {"Add", "Mul", "Neg", "Sub"}
_PASS_THROUGH = {*DATA_MOVEMENT_KERNELS, "Cast"}
_WIDE_TYPES = (TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
_TINY = FP16_MIN_ACCURATE / 2
_SINGULAR_AT_ZERO = {"Div", "Log", "Pow", "Reciprocal", "Sqrt"}


class Ranges:
    """Propagates huge constants, such as a mask's -3.4e38, until an op such as Softmax brings them back into range.

    A tiny constant, such as an epsilon, is propagated up to the op whose input it keeps away from zero. Call `visit` on
    the nodes in topological order.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.constants = Constants(analysis)
        self._magnitudes: dict[Tensor, float] = {}
        self._inverses: set[Tensor] = set()
        """The inverses of values that an epsilon keeps from zero. They are huge only where what they scale is tiny."""
        self._in_other_types: dict[Tensor, float] = {}
        """The magnitudes of integer and double tensors beyond float16, which matter once they are cast to float."""

    def __len__(self) -> int:
        """How many tensors are known to be out of range."""
        return len(self._magnitudes)

    def out_of_range(self, tensor: Tensor) -> float | None:
        """Return the approximate magnitude of a tensor if it is too large or too small for float16, and else None."""
        found = self.constants.range_of(tensor)
        if found is None:
            return self._magnitudes.get(tensor)
        return found.peak if found.is_huge or found.is_tiny else None

    def has_out_of_range_input(self, node: Node) -> bool:
        """Whether the magnitude of some input prevents a node from running in float16."""
        if node.op in ("Shape", "Size"):
            return False
        positions = (position for position, tensor in enumerate(node.inputs) if self.out_of_range(tensor) is not None)
        return not all(self.constants.is_harmless(node, position) for position in positions)

    def inherit(self, tensor: Tensor, sources: list[Tensor]) -> None:
        """Mark a tensor as out of range if it may take the value of one of `sources` that is."""
        if huge := [size for source in sources if (size := self.out_of_range(source) or 0) > FP16_MAX]:
            self._magnitudes[tensor] = max(huge)
        elif guarded := [self._magnitudes[source] for source in sources if source in self._magnitudes]:
            self._magnitudes[tensor] = min(guarded)

    def visit(self, node: Node) -> None:
        """Estimate the magnitude of a node's outputs, and record it if it is out of range."""
        size = self._magnitude(node)
        if size is not None and (size > FP16_MAX or 0 < size < FP16_MIN_ACCURATE):
            infos = ((tensor, self._analysis[tensor]) for tensor in node.outputs)
            self._magnitudes |= {t: size for t, info in infos if info.dtype == TensorProto.FLOAT or info.container}
        if node.outputs and self._analysis[node.outputs[0]].dtype in _WIDE_TYPES:
            combines = node.op in _ARITHMETIC | {"Concat", "Where"}
            data = node.inputs if combines else node.inputs[:1] if node.op in _PASS_THROUGH else []
            if (peak := max(map(self._non_float32_peak, data), default=0)) > FP16_MAX:
                self._in_other_types[node.outputs[0]] = peak

    def _non_float32_peak(self, tensor: Tensor) -> float:
        value = self._analysis[tensor].value
        if value is None or value.dtype.kind not in "iuf":
            return self._in_other_types.get(tensor, 0)
        return float(np.abs(np.asarray(value, float)).max(initial=0))

    def _magnitude(self, node: Node) -> float | None:
        if node.op == "ConstantOfShape" and (fill := node.attribute("value")) and fill.data_type == TensorProto.FLOAT:
            return magnitude_range(self._analysis.index.weights, fill).peak
        if node.op == "Pad" and node.attribute("value"):
            return float(abs(node.attribute("value")))
        if node.op in ("Cast", "CastLike") and (info := self._analysis[node.inputs[0]]).dtype != TensorProto.FLOAT:
            if any(len(symbols) > 1 for size in info.elements or () for symbols in terms_of(size)):
                return _COUNT_OF_ELEMENTS
            return self._non_float32_peak(node.inputs[0])
        if (inverse := self._guarded_inverse(node)) > FP16_MAX:
            self._inverses.add(node.outputs[0])
            return inverse
        if not self._inverses.isdisjoint(node.inputs):
            if node.op == "Mul" and not any(self._analysis[tensor].constant for tensor in node.inputs):
                return None
            self._inverses.update(node.outputs)
        if smallest := self.constants.tiny_divisor(node):
            return 1 / smallest if node.op == "Div" else None
        if any(map(self._is_clipped_near_integer, node.outputs + node.inputs if node.op == "Sub" else node.outputs)):
            return _TINY
        return None if node.op in _BOUNDED or not self.has_out_of_range_input(node) else self._propagated(node)

    def _guarded_inverse(self, node: Node) -> float:
        """Return the peak of `1 / x`, in any spelling, if an epsilon is all that keeps `x` from zero. Otherwise 0."""
        if node.op == "Reciprocal":
            numerator, power, x = 1.0, -1.0, node.inputs[0]
        elif node.op == "Div":
            numerator, power, x = self._number(node.inputs[0]), -1.0, node.inputs[1]
        elif node.op == "Pow":
            numerator, power, x = 1.0, self._number(node.inputs[1]), node.inputs[0]
        else:
            return 0
        while power < 0 and (producer := x.producer) is not None and not self._analysis[x].constant:
            if producer.op in _GUARDING:
                epsilon = min((number for t in producer.inputs if (number := self._number(t)) > 0), default=1.0)
                return abs(numerator) * math.exp(min(power * math.log(epsilon), 700)) if epsilon < 1 else 0
            if producer.op not in {*_PASS_THROUGH, "Sqrt"}:
                break
            power, x = power / (2 if producer.op == "Sqrt" else 1), producer.inputs[0]
        return 0

    def _number(self, tensor: Tensor) -> float:
        """Return the value of a constant with one element, or 0 for any other tensor."""
        value = self._analysis[tensor].scalar
        return 0.0 if value is None else float(value)

    def _propagated(self, node: Node) -> float | None:
        """Estimate the output magnitude of a node with an out-of-range input. None means an ordinary magnitude."""
        inputs = enumerate(node.inputs)
        sizes = [None if self.constants.is_harmless(node, i) else self.out_of_range(tensor) for i, tensor in inputs]
        known = [size for size in sizes if size is not None]
        if node.op == "Sqrt":
            return math.sqrt(known[0])
        if node.op == "Div" and 0 < (sizes[1] or 1) < 1 and any(r.op == "Log" for r in node.outputs[0].readers):
            return 1 / known[-1]  # the odds in a logit do reach this
        if node.op in ("Mul", "Div"):
            first, second = (size or self._peak_or_one(tensor) for size, tensor in zip(sizes, node.inputs, strict=True))
            # A value that is multiplied by a tiny factor, or divided by a huge one, is presumably huge itself.
            is_guarded = node.op == "Div" and second < 1 and not self._analysis[node.inputs[1]].constant
            return None if is_guarded else max(first * second if node.op == "Mul" else first / second, 1)
        if max(known) > FP16_MAX:
            return max(known)
        all_tiny = all(size is not None for size in sizes[:1]) and node.op not in _GUARDING | {"Sub", "Concat"}
        # A value that an epsilon only keeps from zero has an ordinary magnitude, so it matters only up to a division.
        is_tiny = all_tiny and (node.op in _PASS_THROUGH or self._analysis[node.inputs[0]].constant)
        is_guard = (all_tiny or node.op in _GUARDING) and _reaches(node, _SINGULAR_AT_ZERO)
        return min(known) if is_tiny or is_guard else None

    def _is_clipped_near_integer(self, tensor: Tensor) -> bool:
        """Whether a tensor is clipped to just short of an integer and then goes into a Sub, as in `1 - 0.99999`."""
        producer = tensor.producer
        return producer is not None and self.constants.has_near_integer_bound(producer) and _reaches(producer, {"Sub"})

    def _peak_or_one(self, tensor: Tensor) -> float:
        """Return the peak magnitude of a constant, or 1 for any other tensor."""
        found = self.constants.range_of(tensor)
        return (found.peak if found else 0) or 1.0


def _reaches(node: Node, ops: set[str]) -> bool:
    """Whether one of `ops` consumes the node's output, directly or through data movement ops and Casts."""
    reached = [node.outputs[0]]
    for tensor in reached:
        if any(reader.op in ops for reader in tensor.readers):
            return True
        onward = [reader.outputs[0] for reader in tensor.readers if reader.op in _PASS_THROUGH]
        if tensor.is_output and tensor.scope.owner is not None:
            onward += filter(None, tensor.scope.owner.outputs)
        reached += (other for other in onward if other not in reached)
    return False
