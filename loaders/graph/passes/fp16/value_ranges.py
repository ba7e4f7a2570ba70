"""The tensors whose values float16 cannot hold, as far as the constants show."""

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
"""Ops whose result is of ordinary size even if a mask or a huge scale goes in."""
_COUNT_OF_ELEMENTS = 1e6
"""What a product of dynamic sizes is taken to reach."""
_GUARDING = {"Add", "Clip", "Max", "Sum", "Where"}
_ARITHMETIC = {"Add", "Mul", "Neg", "Sub"}
_PASSING = {*DATA_MOVEMENT_KERNELS, "Cast"}
_WIDE_TYPES = (TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
_TINY = FP16_MIN_ACCURATE / 2
_SINGULAR_AT_ZERO = {"Div", "Log", "Pow", "Reciprocal", "Sqrt"}


class Ranges:
    """Follows huge constants, such as a mask's -3.4e38, until an op such as Softmax brings them back into range.

    A tiny one, such as an epsilon, is followed to the op that it keeps away from zero. Give it nodes in running order.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.constants = Constants(analysis)
        self._magnitudes: dict[Tensor, float] = {}
        self._in_other_types: dict[Tensor, float] = {}
        """The huge magnitudes of integers and doubles, which count once they are cast."""

    def __len__(self) -> int:
        """How many tensors are known to be out of range."""
        return len(self._magnitudes)

    def outlier(self, tensor: Tensor) -> float | None:
        """Roughly the magnitude that a tensor reaches, if float16 cannot hold that."""
        found = self.constants.extent(tensor)
        if found is None:
            return self._magnitudes.get(tensor)
        return found.peak if found.is_huge or found.is_tiny else None

    def offender(self, node: Node) -> Tensor | None:
        """An input that keeps a node from working in float16."""
        if node.op in ("Shape", "Size"):
            return None
        for position, tensor in enumerate(node.inputs):
            if self.outlier(tensor) is not None and not self.constants.is_idle(node, position):
                return tensor
        return None

    def inherit(self, tensor: Tensor, sources: list[Tensor]) -> None:
        """Note that a tensor may be any of some others."""
        if huge := [size for source in sources if (size := self.outlier(source) or 0) > FP16_MAX]:
            self._magnitudes[tensor] = max(huge)
        elif guarded := [self._magnitudes[source] for source in sources if source in self._magnitudes]:
            self._magnitudes[tensor] = min(guarded)

    def visit(self, node: Node) -> None:
        size = self._magnitude(node)
        if size is not None and (size > FP16_MAX or 0 < size < FP16_MIN_ACCURATE):
            facts = ((tensor, self._analysis[tensor]) for tensor in node.outputs)
            self._magnitudes |= {t: size for t, fact in facts if fact.dtype == TensorProto.FLOAT or fact.container}
        if node.outputs and self._analysis[node.outputs[0]].dtype in _WIDE_TYPES:
            data = node.inputs if node.op in _ARITHMETIC | {"Concat", "Where"} else node.inputs[: node.op in _PASSING]
            if (peak := max(map(self._other_peak, data), default=0)) > FP16_MAX:
                self._in_other_types[node.outputs[0]] = peak

    def _other_peak(self, tensor: Tensor) -> float:
        value = self._analysis[tensor].value
        if value is None or value.dtype.kind not in "iuf":
            return self._in_other_types.get(tensor, 0)
        return float(np.abs(np.asarray(value, float)).max(initial=0))

    def _magnitude(self, node: Node) -> float | None:
        if node.op == "ConstantOfShape" and (fill := node.attribute("value")) and fill.data_type == TensorProto.FLOAT:
            return magnitude_range(self._analysis.index.weights, fill).peak
        if node.op == "Pad" and node.attribute("value"):
            return float(abs(node.attribute("value")))
        if node.op in ("Cast", "CastLike") and (fact := self._analysis[node.inputs[0]]).dtype != TensorProto.FLOAT:
            if any(len(symbols) > 1 for size in fact.elements or () for symbols in terms_of(size)):
                return _COUNT_OF_ELEMENTS
            return self._other_peak(node.inputs[0])
        if least := self.constants.least_divisor(node):
            return 1 / least if node.op == "Div" else None
        if any(map(self._is_finely_limited, node.outputs + node.inputs * (node.op == "Sub"))):
            return _TINY
        return None if node.op in _BOUNDED or self.offender(node) is None else self._passed_on(node)

    def _passed_on(self, node: Node) -> float | None:
        """What becomes of the inputs that are out of range."""
        sizes = [self.outlier(t) if not self.constants.is_idle(node, i) else None for i, t in enumerate(node.inputs)]
        known = [size for size in sizes if size is not None]
        if node.op == "Sqrt":
            return math.sqrt(known[0])
        if node.op == "Div" and 0 < (sizes[1] or 1) < 1 and any(r.op == "Log" for r in node.outputs[0].readers):
            return 1 / known[-1]  # the odds in a logit do reach this
        if node.op in ("Mul", "Div"):
            first, second = (size or self._ordinary(tensor) for size, tensor in zip(sizes, node.inputs, strict=True))
            # What a tiny factor or a huge divisor is applied to is presumably huge.
            is_guarded = node.op == "Div" and second < 1 and not self._analysis[node.inputs[1]].constant
            return None if is_guarded else max(first * second if node.op == "Mul" else first / second, 1)
        if max(known) > FP16_MAX:
            return max(known)
        all_tiny = all(size is not None for size in sizes[:1]) and node.op not in _GUARDING | {"Sub", "Concat"}
        # What is only kept from being zero is of ordinary size, so it matters no further than to a division.
        is_tiny = all_tiny and (node.op in _PASSING or self._analysis[node.inputs[0]].constant)
        is_guard = (all_tiny or node.op in _GUARDING) and _reaches(node, _SINGULAR_AT_ZERO)
        return min(known) if is_tiny or is_guard else None

    def _is_finely_limited(self, tensor: Tensor) -> bool:
        """Whether a tensor stays just short of a number that it is then subtracted from."""
        maker = tensor.producer
        return maker is not None and self.constants.has_fine_limit(maker) and _reaches(maker, {"Sub"})

    def _ordinary(self, tensor: Tensor) -> float:
        found = self.constants.extent(tensor)
        return (found.peak if found else 0) or 1.0


def _reaches(node: Node, ops: set[str]) -> bool:
    """Whether one of the ops gets the node's result, perhaps after it was moved about."""
    reached = [node.outputs[0]]
    for tensor in reached:
        if any(reader.op in ops for reader in tensor.readers):
            return True
        onward = [reader.outputs[0] for reader in tensor.readers if reader.op in _PASSING]
        if tensor.is_output and tensor.scope.owner is not None:
            onward += filter(None, tensor.scope.owner.outputs)
        reached += (other for other in onward if other not in reached)
    return False
