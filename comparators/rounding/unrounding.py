"""Rewriting a quantized graph so that it neither rounds nor clips its activations. Its weights keep their values.

Beside each integer activation, the graph gets a tensor with the real values that it stands for. An op that is not known
here goes on reading the integers, so a little rounding may remain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.comparators.rounding.disturbance import Disturbance
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, edits, eliminate_dead_code, op_traits, stored_value
from onnxchain.loaders.graph.passes import NodeBuilder

_MOVING = op_traits.SELECTIONS | {"DepthToSpace", "MaxPool", "Resize", "SpaceToDepth"}
_QLINEAR = {
    "Conv": 2,
    "MatMul": 2,
    "Add": 2,
    "Mul": 2,
    "AveragePool": 1,
    "GlobalAveragePool": 1,
    "LeakyRelu": 1,
    "Sigmoid": 1,
    "Softmax": 1,
}
"""The ops that have a form `QLinearNAME`, each with its number of quantized operands."""
_OWN_ATTRIBUTES = ("channels_last", "opset")
_SMALL_WEIGHT = 1 << 16
"""Up to this many values, a weight is disturbed smoothly. Whole steps would miss the few values that matter."""


@dataclass(frozen=True)
class _Real:
    """The real values of an integer tensor. Without a scale, they are the integers themselves."""

    value: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None


class Unrounder:
    """Rewrites one graph."""

    def __init__(self, graph: Graph, disturbance: Disturbance | None) -> None:
        self._graph, self._disturbance = graph, disturbance
        self._real: dict[Tensor, _Real] = {}
        self._after_layers: set[Tensor] = set()

    def run(self) -> None:
        for node in list(self._graph.index.main.running_order()):
            if op_traits.layer_kind(node.op_type) or not self._after_layers.isdisjoint(node.inputs):
                self._after_layers.update(filter(None, node.outputs))
            is_quantized = node.op_type == "DequantizeLinear" or op_traits.is_quantized(node.op_type)
            if is_quantized or not self._real.keys().isdisjoint(node.inputs):
                self._node, self._new = node, NodeBuilder(node.scope, "unrounded")
                self._visit(node, [*(tensor or None for tensor in node.inputs), *[None] * 9])
        eliminate_dead_code(self._graph.index.main)

    def _visit(self, node: Node, given: list[Any]) -> None:
        op, result, new = node.op_type, node.outputs[0], self._new
        attributes = {name: value for name, value in node.attrs.items() if name not in _OWN_ATTRIBUTES}
        if node.attribute("channels_last"):
            return
        if op == "QuantizeLinear":
            self._quantize(given[0], given[1], given[2])
        elif op == "DynamicQuantizeLinear":
            self._quantize(given[0], *node.outputs[1:])
        elif op == "DequantizeLinear":
            if self._is_same(given[0], given[1], given[2]) or self._is_spelt_out(given[0], given[1]):
                new.replace(node, new.op("Identity", self._dequantized(given[:3], node.attribute("axis", 1))))
        elif op in ("MatMulInteger", "ConvInteger"):
            operands = self._centred(given[0], given[2]), self._centred(given[1], given[3], 0 if op[0] == "C" else -1)
            self._real[result] = _Real(new.op(op.removesuffix("Integer"), *operands, **attributes))
        elif op == "QGemm":
            operands = self._dequantized(given[:3]), self._dequantized(given[3:6], 1 - node.attribute("transB", 0))
            value = new.op("Gemm", *operands, self._bias(given[6], given[1], given[4]), **attributes)
            self._quantize(value, given[7], given[8]) if given[7] else new.replace(node, value)
        elif op == "QLinearConcat":
            parts = (self._dequantized(given[start : start + 3]) for start in range(2, len(node.inputs), 3))
            self._quantize(new.op("Concat", *parts, **attributes), given[0], given[1])
        elif count := op.startswith("QLinear") and _QLINEAR.get(plain := op.removeprefix("QLinear")):
            real = [self._dequantized(given[3 * i : 3 * i + 3], 0 if plain == "Conv" else -1) for i in range(count)]
            value = new.op(plain, *real, self._bias(given[8], given[1], given[4]), **attributes)
            self._quantize(value, given[3 * count], given[3 * count + 1])
        elif op == "MatMulNBits":
            edits.set_attribute(node, "accuracy_level", node.attribute("accuracy_level") if self._rounds else None)
        elif given[0] in self._real and node.op in _MOVING and len(node.outputs) == 1:
            moved = new.op(op, self._real[given[0]].value, *node.inputs[1:], **attributes)
            self._real[result] = replace(self._real[given[0]], value=moved)
        elif node.op == "Pad" and (source := self._real.get(given[0])) and self._are_equal(source.zero, given[2]):
            self._real[result] = replace(source, value=new.op(op, source.value, given[1], None, given[3], **attributes))
        elif node.op == "Clip" and (source := self._real.get(given[0])) and source.scale:
            limits = (limit and self._dequantized([limit, source.scale, source.zero]) for limit in given[1:3])
            self._real[result] = replace(source, value=new.op(op, source.value, *limits))
        elif node.op == "Cast" and node.attribute("to") == TensorProto.FLOAT:
            new.replace(node, new.op("Identity", self._centred(given[0], None)))

    @property
    def _rounds(self) -> bool:
        return self._disturbance is not None and self._disturbance.of_activations

    def _quantize(self, value: Tensor, scale: Tensor, zero: Tensor | None) -> None:
        """Keep only a limit that is a whole number and follows a layer, since that stands for a Relu or a Clip."""
        step, point = self._scalar(scale), self._scalar(zero) if zero else np.uint8(0)
        if self._disturbance and self._rounds and (step is not None or scale.producer is self._node):
            value = self._disturbance.dithered(self._new, value, scale)
        follows_layer = self._node.outputs[0] in self._after_layers
        if follows_layer and step is not None and point is not None and point.dtype.kind in "iu":
            codes = np.iinfo(point.dtype)
            for op, code in ("Max", codes.min), ("Min", codes.max):
                limit = (code - int(point)) * float(step)
                if math.isclose(limit, round(limit), rel_tol=1e-5):
                    value = self._new.op(op, value, self._new.constant(limit, np.float32))
        self._real[self._node.outputs[0]] = _Real(value, scale, zero)

    def _is_same(self, tensor: Tensor, scale: Tensor, zero: Tensor | None) -> bool:
        """Return whether a tensor has real values, and was quantized with this scale and zero point."""
        real = self._real.get(tensor)
        return real is not None and all(map(self._are_equal, (real.scale, real.zero), (scale, zero)))

    def _is_spelt_out(self, tensor: Tensor, scale: Tensor) -> bool:
        """Return whether a DequantizeLinear is worth turning into arithmetic, which a backend folds for a weight."""
        if tensor in self._real:
            return self._scalar(scale) is not None
        stored = stored_value(tensor)
        is_plain = stored is not None and stored.data_type in (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32)
        return is_plain and not self._node.attribute("block_size")

    def _dequantized(self, operands: Sequence[Any], axis: int = -1) -> Tensor:
        tensor, scale, zero = operands
        if self._is_same(tensor, scale, zero):
            return self._real[tensor].value
        return self._new.op("Mul", self._centred(tensor, zero, axis), self._along(scale, tensor, axis))

    def _centred(self, tensor: Tensor, zero: Tensor | None, axis: int = -1) -> Tensor:
        """Return the integers less their zero point, as floats."""
        new, real, stored = self._new, self._real.get(tensor), stored_value(tensor)
        if real is not None:
            codes = new.op("Div", real.value, real.scale) if real.scale else real.value
            if self._are_equal(real.zero, zero):
                return codes
            codes = new.op("Add", codes, self._as_floats(real.zero)) if real.zero else codes
        else:
            codes = self._as_floats(tensor)
            is_small = stored is not None and math.prod(stored.dims) <= _SMALL_WEIGHT and self._node.op != "Clip"
            if is_small and self._disturbance and (noise := self._disturbance.within_a_step(tensor)) is not None:
                codes = new.op("Add", codes, new.constant(noise, np.float32))
        return new.op("Sub", codes, self._along(self._as_floats(zero), tensor, axis, zero)) if zero else codes

    def _bias(self, bias: Tensor | None, first: Tensor, second: Tensor) -> Tensor | None:
        return bias and self._new.op("Mul", self._centred(bias, None), self._new.op("Mul", first, second))

    def _along(self, values: Tensor, data: Tensor, axis: int, like: Tensor | None = None) -> Tensor:
        """Shape a scale or a zero point so that it broadcasts along an axis of a weight."""
        weight = stored_value(data)
        if weight is None or not weight.dims or self._scalar(like or values) is not None:
            return values
        trailing = len(weight.dims) - 1 - min(axis, len(weight.dims) - 1) % len(weight.dims)
        return self._new.op("Reshape", values, self._new.constant([-1] + [1] * trailing)) if trailing else values

    def _as_floats(self, tensor: Tensor) -> Tensor:
        return self._new.op("Cast", tensor, to=TensorProto.FLOAT)

    def _scalar(self, tensor: Tensor) -> Any:
        stored = stored_value(tensor)
        return None if stored is None or math.prod(stored.dims) != 1 else self._graph.weights.read(stored).flat[0]

    def _are_equal(self, first: Tensor | None, second: Tensor | None) -> bool:
        if first is second:
            return True
        a, b = self._values(first), self._values(second)
        return a is not None and b is not None and np.array_equal(a, b)

    def _values(self, tensor: Tensor | None) -> Array | None:
        """Return a stored tensor's values in a row. A zero point that is left out is 0."""
        if tensor is None:
            return np.zeros(1)
        return None if (stored := stored_value(tensor)) is None else self._graph.weights.read(stored).ravel()
