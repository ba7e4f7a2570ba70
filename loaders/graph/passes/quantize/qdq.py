"""Static quantization: QuantizeLinear and DequantizeLinear around layers, placed so that the target fuses them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits, remove_unused_initializers, stored_value
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.integer_nodes import (
    MOVING,
    data_inputs,
    needs_quantized_result,
    result_of,
    results_of,
)
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, WriteContext
from onnxchain.loaders.graph.passes.quantize.views import Encoding, Range, View
from onnxchain.loaders.graph.passes.quantize.weight_only import write_dequantized

_MAX_BIAS = 2**30
"""Half of what int32 holds, which leaves room for the sums that a bias is added to."""
_IMAGE_CHANNELS = 3
_MIN_RANGE = 1e-10
"""A tensor of zeros needs a scale above 0 too."""


@dataclass
class Calibration:
    """What is known about the activations of a graph, by tensor name."""

    ranges: dict[str, Range] = field(default_factory=dict)
    means: dict[str, Array] = field(default_factory=dict)
    """The mean of each channel, for the inputs of layers."""
    factors: dict[str, Array] = field(default_factory=dict)
    """For some results of convolutions, what each channel is divided by while it is in integers."""
    views: Mapping[str, View] = field(default_factory=dict)


@dataclass(frozen=True)
class Static(Scheme):
    """The scheme of a node that is quantized with calibrated ranges. All nodes of a graph share one."""

    calibration: Calibration = field(compare=False)

    @classmethod
    def write(cls, context: WriteContext, nodes: Mapping[Node, Self]) -> None:
        _StaticWriter(next(iter(nodes.values())), context).write(nodes, context.layers)


class _StaticWriter:
    """Writes the QDQ form of some nodes of one graph."""

    def __init__(self, scheme: Static, context: WriteContext) -> None:
        self._calibration, self._scaled = scheme.calibration, dict[Tensor, Array]()
        self._target, self._weights, self._constants = context.target, context.weights, context.constants
        self._replaced: list[Tensor] = []
        self._padded: dict[Node, int] = {}
        """The layers whose input gets another channel, each with its rank."""
        self._encodings: dict[Tensor, Encoding] = {}
        self._views: dict[Tensor, tuple[View, Tensor]] = {}
        """The views whose source is in integers, each with that source."""
        self._quantized: dict[tuple[Tensor, Scope], list[Tensor]] = {}

    def write(self, nodes: Mapping[Node, Static], layers: Mapping[Node, Layer]) -> None:
        """Quantize nodes, which come in running order. Those that are `layers` get quantized weights too."""
        results = {t: None for node in nodes if needs_quantized_result(node, self._target) for t in results_of(node)}
        self._derive_encodings(nodes, results)
        for node, scheme in nodes.items():
            if node in layers:
                self._write_weights(layers[node], scheme.grid)
        readers = {tensor: [reader for reader in tensor.readers if reader not in nodes] for tensor in results}
        for node in nodes:
            for position, tensor in enumerate(list(data_inputs(node))):
                is_residual = node.op == "Add" and tensor is self._main_branch(node, layers)
                if self._target.quantizes_results or not is_residual:
                    edits.set_input(node, position, self._rounded(tensor, node))
        for tensor, others in readers.items():
            for reader in others:
                edits.redirect(tensor, self._rounded(tensor, reader), [reader])
            if tensor.is_output:
                self._round_output(tensor)
        remove_unused_initializers(self._replaced)
        if self._target.quantizes_results:
            _shield_float_layers(nodes)

    @staticmethod
    def _main_branch(add: Node, layers: Mapping[Node, Layer]) -> Tensor | None:
        return next((tensor for tensor in add.inputs if tensor.producer in layers and len(tensor.readers) == 1), None)

    def _derive_encodings(self, nodes: Collection[Node], results: Collection[Tensor]) -> None:
        """Find the tensors whose encoding follows from that of another."""
        for node in (node for node in next(iter(nodes)).scope.index.main.running_order() if node.outputs):
            if node in nodes and node.op in MOVING:
                self._encodings |= dict.fromkeys(node.outputs, self._encoding(node.inputs[0]))
            elif view := self._calibration.views.get((result := node.outputs[0]).name):
                source = next(tensor for tensor in node.inputs if tensor.name == view.source)
                if (source in results or source in self._views) and (own := view.encoding(self._encoding(source))):
                    self._encodings[result], self._views[result] = own, (view, source)

    def _encoding(self, tensor: Tensor) -> Encoding:
        if tensor in self._encodings:
            return self._encodings[tensor]
        low, high = self._calibration.ranges[tensor.name]
        codes = np.iinfo(self._target.activation_type)
        steps = codes.max - codes.min
        if self._target.symmetric_activations:
            middle = codes.max - steps // 2
            return Encoding(np.float32(max(-low, high, _MIN_RANGE) / (steps // 2)), np.array(middle, codes.dtype))
        scale = np.float32(max(high - low, _MIN_RANGE) / steps)
        return Encoding(scale, np.array(codes.min + np.clip(np.rint(-low / scale), 0, steps), codes.dtype))

    def _integers(self, tensor: Tensor, scope: Scope) -> list[Tensor]:
        """Return a tensor's integers, its scale and its zero point."""
        # A subgraph quantizes for itself, since a backend fuses only within one graph.
        if (key := (tensor, scope)) not in self._quantized:
            new, own = NodeBuilder(scope, tensor.name), self._encoding(tensor)
            given = [new.constant(own.scale, np.float32), new.constant(own.zero, own.zero.dtype)]
            if tensor in self._views:
                view, source = self._views[tensor]
                codes = view.integers(new, self._integers(source, scope)[0], own)
            else:
                codes = new.op("QuantizeLinear", tensor, *given)
            self._quantized[key] = [codes, *given]
        return self._quantized[key]

    def _rounded(self, tensor: Tensor, reader: Node) -> Tensor:
        """Return a tensor after a round trip through integers. Backends want a DequantizeLinear for each consumer."""
        new, (codes, *given) = NodeBuilder(reader.scope, tensor.name), self._integers(tensor, reader.scope)
        if reader in self._padded:
            rank = self._padded[reader]
            codes = new.op("Pad", codes, new.constant([0] * rank + [0, 1] + [0] * (rank - 2)), given[1])
        result = new.op("DequantizeLinear", codes, *given)
        factors = self._scaled.get(tensor)
        return result if factors is None else new.op("Mul", result, new.constant(factors, np.float32))

    def _pad_channels(self, layer: Layer, grid: Grid) -> None:
        """Give an image a fourth channel, with weights of zero. ONNX Runtime's direct kernel takes four at a time."""
        node, dims = layer.node, list(layer.stored.dims)
        is_image = node.op == "Conv" and node.attribute("group", 1) == 1 and dims[1] == _IMAGE_CHANNELS
        if is_image and dims[0] % 4 == 0 and node.inputs[0] not in self._scaled and (reader := node.inputs[1].producer):
            codes = node.scope.index.weights.read(self._weights.signed(layer, grid, False))
            codes = np.concatenate([codes, 0 * codes[:, :1]], 1)
            self._replaced.append(reader.inputs[0])
            edits.set_input(reader, 0, self._constants.add(layer, grid, "codes_padded", codes))
            self._padded[node] = len(dims)

    def _round_output(self, tensor: Tensor) -> None:
        producer, inner = tensor.producer, edits.new_tensor(tensor.scope, f"{tensor.name}_unrounded")
        assert producer is not None
        rounded = self._rounded(tensor, producer)
        edits.set_output(producer, producer.outputs.index(tensor), inner)
        edits.redirect(tensor, inner)
        edits.alias(tensor, rounded)

    def _write_weights(self, layer: Layer, grid: Grid) -> None:
        node, source, key = layer.node, self._encoding(layer.node.inputs[0]), layer.key
        # A Gemm with a float bias stays in floats, and ONNX Runtime makes a Gemm of a MatMul and an Add.
        holder, position = _bias_of(layer)
        if holder is None and node.op == "MatMul" and any(reader.op == "Add" for reader in node.outputs[0].readers):
            holder, position = _add_zero_bias(layer), 1
        given = holder.inputs[position] if holder and position < len(holder.inputs) else None
        stored, store = stored_value(given) if given else None, node.scope.index.weights
        bias = np.zeros(layer.shape[0]) + (0 if stored is None else store.read(stored).ravel())
        # The bias of a channel with tiny weights would overflow int32. Leaving it in floats does not help, since
        # ONNX Runtime then quantizes it by itself.
        needed = 4 * np.abs(bias) / (float(source.scale) * _MAX_BIAS)
        if self._target.bias_type == "int32" and np.any(needed > self._weights.rounded(layer, grid).scales[:, 0]):
            grid = replace(grid, min_scale=float(needed.max()))
        by_columns = node.op == "MatMul" or (node.op == "Gemm" and layer.is_transposed)
        write_dequantized(layer, grid, self._weights, self._constants, by_columns=by_columns)
        if self._target.edits_integers:
            self._pad_channels(layer, grid)
        rounded = self._weights.rounded(layer, grid)
        new, factors = NodeBuilder(node.scope, f"{key}_bias"), self._calibration.factors.get(result_of(node).name)
        if factors is not None and (dequantize := node.inputs[1].producer):
            self._replaced.append(dequantize.inputs[1])
            edits.set_input(dequantize, 1, new.constant(rounded.scales[:, 0] / factors, np.float32))
            self._scaled[result_of(node)] = factors.reshape(-1, *[1] * (len(layer.stored.dims) - 2))
        if holder is None:
            return
        if source.offset:
            bias += source.offset * rounded.values(layer.shape[1]).sum(1)
        if (mean := self._calibration.means.get(node.inputs[0].name)) is not None:
            bias += _mean_effect(layer, layer.rows() - rounded.values(layer.shape[1]), mean)
        divisors = np.float32(1) if factors is None else factors
        bias, scales = bias / divisors, rounded.scales[:, 0] / divisors * source.scale
        with np.errstate(all="ignore"):
            codes = np.rint(bias / scales)
        if self._target.bias_type == "float" or not np.all(np.abs(codes) < _MAX_BIAS):
            value = new.constant(bias, np.float32)
        else:
            parts = new.constant(codes, np.int32), new.constant(scales, np.float32), new.constant(0 * codes, np.int32)
            value = new.op("DequantizeLinear", *parts, axis=0)
        edits.set_node_inputs(holder, [*holder.inputs[:position], value, *holder.inputs[position + 1 :]])


def _shield_float_layers(quantized: Collection[Node]) -> None:
    """Put a copy between a DequantizeLinear and a layer that is to stay in floats.

    Otherwise ONNX Runtime rounds that layer's weights as it loads the model, with one scale for all channels.
    """
    for node in list(next(iter(quantized)).scope.index.nodes()):
        if node not in quantized and node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            source = node.inputs[0]
            while step := source.made_by(*MOVING, "Identity", "Slice"):
                source = step.inputs[0]
            if source.made_by("DequantizeLinear"):
                edits.set_input(node, 0, NodeBuilder(node.scope, source.name).op("Sum", node.inputs[0]))


def _bias_of(layer: Layer) -> tuple[Node | None, int]:
    """Return the node that adds a layer's constant bias, or could add one, and the position of that input."""
    node, result = layer.node, layer.node.outputs[0]

    def is_bias(tensor: Tensor) -> bool:
        stored = stored_value(tensor)
        dims = [] if stored is None else list(stored.dims)
        return dims == [layer.shape[0]] or (node.op == "Gemm" and dims == [1, layer.shape[0]])

    if node.op != "MatMul":
        is_plain = node.attribute("alpha", 1) == node.attribute("beta", 1) == 1
        return node if is_plain and (len(node.inputs) < 3 or not node.inputs[2] or is_bias(node.inputs[2])) else None, 2
    for add in result.readers if len(result.readers) == 1 and not result.is_output else ():
        position = int(add.inputs[0] is result)
        if add.op == "Add" and add.scope is node.scope and is_bias(add.inputs[position]):
            return add, position
    return None, 0


def _add_zero_bias(layer: Layer) -> Node:
    """Put an Add after a MatMul, so that a backend does not take a residual connection for the bias."""
    node, result = layer.node, layer.node.outputs[0]
    product = edits.new_tensor(node.scope, f"{result.name}_product")
    edits.set_output(node, 0, product)
    return edits.add_node(node.scope, "Add", [product, node.scope.index.omitted], [result])


def _mean_effect(layer: Layer, rows: Array, mean: Array) -> Array:
    """Return what some rows of weights give on average, for inputs whose channels have the given means."""
    groups = layer.node.attribute("group", 1)
    by_channel = rows.reshape(groups, len(rows) // groups, len(mean) // groups, -1).sum(-1)
    return np.asarray(np.einsum("gnc,gc->gn", by_channel, mean.reshape(groups, -1)).ravel())
