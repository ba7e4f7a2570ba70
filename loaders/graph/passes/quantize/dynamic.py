"""Dynamic quantization: 8-bit weights, and activations that are quantized as the model runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits, stored_value
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.layers import Layer, tied_weights
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, WriteContext
from onnxchain.loaders.graph.target import Target

FUSED_OPS = {"LSTM": "com.microsoft::DynamicQuantizeLSTM", "com.microsoft::Attention": "com.microsoft::QAttention"}
"""Ops that ONNX Runtime has a quantized form of."""
INTEGER_OPSET = 11
"""The first with DynamicQuantizeLinear, and with all that goes around an integer op."""


@dataclass(frozen=True)
class Dynamic(Scheme):
    """The scheme of a dynamically quantized layer."""

    is_unsigned: bool = False

    def least_opset(self, layer: Layer, target: Target) -> int:
        return INTEGER_OPSET

    @classmethod
    def write(cls, context: WriteContext, nodes: Mapping[Node, Self]) -> None:
        writer, tied = DynamicWriter(context), tied_weights(context.layers.values())
        for node, scheme in nodes.items():
            if (layer := context.layers.get(node)) is None:
                writer.write_fused(node, scheme)
            else:
                writer.write(layer, scheme, layer.weight in tied and not layer.is_transposed)


class DynamicWriter:
    """Writes the dynamic form of the layers of one graph."""

    def __init__(self, context: WriteContext) -> None:
        self._weights, self._constants = context.weights, context.constants
        self._activations: dict[tuple[Tensor, Scope], list[Tensor]] = {}

    def write(self, layer: Layer, scheme: Dynamic, is_tied: bool) -> None:
        """An embedding that `is_tied` to a head is stored once, by rows."""
        grid, node, add = scheme.grid, layer.node, self._constants.add
        by_columns = layer.kind == "matrix" and not is_tied
        stored = self._weights.signed(layer, grid, by_columns)
        # ConvInteger takes unsigned weights in all versions of ONNX Runtime.
        is_unsigned = layer.kind == "conv" or scheme.is_unsigned
        value = self._read(layer, stored).view(np.uint8) ^ np.uint8(128) if is_unsigned else stored
        codes = add(layer, grid, "codes_columns" if by_columns else "codes", value)
        factors = self._read(layer, self._weights.packed(layer, grid).scales).astype(np.float32)[:, 0]
        trailing = len(layer.stored.dims) - 2 if layer.kind == "conv" else 0
        factors = np.array(factors[0]) if grid.per_tensor else factors.reshape(-1, *[1] * trailing)
        scales = add(layer, grid, "scales", factors)

        def multiply(new: NodeBuilder, x: Tensor) -> Tensor:
            x, scale, point = self._quantized(new, x, layer.dtype)
            zero = add(layer, grid, "zero", np.array(128, np.uint8) if is_unsigned else np.array(0, np.int8))
            weight = new.op("Transpose", codes, perm=[1, 0]) if is_tied else codes
            op_type, options = ("ConvInteger", node.attrs) if layer.kind == "conv" else ("MatMulInteger", {})
            sums = new.op("Cast", new.op(op_type, x, weight, point, zero, **options), to=TensorProto.FLOAT)
            return _as_type(new, new.op("Mul", sums, new.op("Mul", scale, scales)), layer.dtype)

        new = NodeBuilder(node.scope, layer.key)
        if layer.kind == "matrix":
            replace_product(layer, multiply)
        elif layer.kind == "conv":
            result = multiply(new, node.inputs[0])
            if len(node.inputs) > 2 and node.inputs[2]:
                result = new.op("Add", result, new.op("Reshape", node.inputs[2], new.constant([-1] + [1] * trailing)))
            new.replace(node, result)
        else:
            rows = new.op("Cast", new.op("Gather", codes, node.inputs[1]), to=TensorProto.FLOAT)
            rows = new.op("Sub", rows, new.constant(128, np.float32)) if is_unsigned else rows
            own = (
                scales if grid.per_tensor else new.op("Unsqueeze", new.op("Gather", scales, node.inputs[1]), axes=[-1])
            )
            new.replace(node, _as_type(new, new.op("Mul", rows, own), layer.dtype))

    def write_fused(self, node: Node, scheme: Dynamic) -> None:
        """Quantize one of the `FUSED_OPS`. It is left alone if its weights or options have no quantized form."""
        stored = [stored_value(node.inputs[position]) for position in ((1, 2) if node.op == "LSTM" else (1,))]
        is_float = all(each is not None and each.data_type == TensorProto.FLOAT for each in stored)
        if not is_float or node.attribute("layout"):
            return
        new, parts = NodeBuilder(node.scope, next(t.name for t in node.outputs if t)), []
        for value in (node.scope.index.weights.read(each) for each in stored if each is not None):
            value = value.swapaxes(1, 2) if node.op == "LSTM" else value
            peaks = np.abs(value).max((-2, -1) if scheme.grid.per_tensor else -2, keepdims=True)
            scales = np.maximum(peaks, 1e-30) / (scheme.grid.middle - 1)
            shape = scales.shape[:-2] if scheme.grid.per_tensor else (*scales.shape[:-2], scales.shape[-1])
            codes, zeros = new.constant(np.rint(value / scales), np.int8), np.zeros(shape)
            parts.append([codes, new.constant(scales.reshape(shape), np.float32), new.constant(zeros, np.int8)])
        given: list[Tensor | None] = [*node.inputs, *[None] * 8]
        if node.op == "LSTM":
            inputs = [given[0], parts[0][0], parts[1][0], *given[3:8], *parts[0][1:], *parts[1][1:]]
        elif (
            any(given[5:])
            or not given[2]
            or not set(node.attrs) <= {"num_heads", "unidirectional", "scale", "mask_filter_value"}
        ):
            return
        else:
            x, scale, point = self._quantized(new, node.inputs[0], np.dtype(np.float32))
            inputs = [x, parts[0][0], given[2], scale, parts[0][1], given[3], point, parts[0][2], given[4]]
        attributes = {name: value for name, value in node.attrs.items() if name != "layout"}
        edits.remove_node(node)
        domain, op_type = FUSED_OPS[node.op].split("::")
        new.node(op_type, inputs, node.outputs, domain, **attributes).name = node.name

    @staticmethod
    def _read(layer: Layer, tensor: TensorProto) -> Array:
        return layer.weight.scope.index.weights.read(tensor)

    def _quantized(self, new: NodeBuilder, x: Tensor, dtype: np.dtype[np.floating]) -> list[Tensor]:
        """Return an activation in 8 bits, its scale and its zero point. Layers with the same input share them."""
        if (key := (x, new.scope)) not in self._activations:
            wide = x if dtype == np.float32 else new.op("Cast", x, to=TensorProto.FLOAT)
            results = [edits.new_tensor(new.scope, f"{x.name}_{role}") for role in ("quantized", "scale", "zero_point")]
            self._activations[key] = new.node("DynamicQuantizeLinear", [wide], results).outputs
        return self._activations[key]


def _as_type(new: NodeBuilder, tensor: Tensor, dtype: np.dtype[np.floating]) -> Tensor:
    return tensor if dtype == np.float32 else new.op("Cast", tensor, to=dtypes.from_numpy(dtype))


def replace_product(layer: Layer, multiply: Callable[[NodeBuilder, Tensor], Tensor]) -> None:
    """Replace a MatMul or a Gemm with the nodes that `multiply` adds for its input, and with its bias."""
    node, new = layer.node, NodeBuilder(layer.node.scope, layer.key)
    result = multiply(new, new.op("Transpose", node.inputs[0]) if node.attribute("transA") else node.inputs[0])

    def scaled(tensor: Tensor, name: str) -> Tensor:
        factor = node.attribute(name, 1.0)
        return tensor if factor == 1 else new.op("Mul", tensor, new.constant(factor, layer.dtype))

    result = scaled(result, "alpha")
    if node.op == "Gemm" and len(node.inputs) > 2 and node.inputs[2]:
        result = new.op("Add", result, scaled(node.inputs[2], "beta"))
    new.replace(node, result)
