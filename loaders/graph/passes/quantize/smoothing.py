"""Moving outliers from activations into weights, which have a scale for each channel (after SmoothQuant).

Each channel of an activation is divided by a factor, and the weights that read it are multiplied by the same. Between
convolutions the division goes into the weights before it, and so costs nothing. Before a MatMul it is a Mul.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, edits, remove_unused_initializers, stored_value
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.statistics import Channels

_KEEPS_FACTORS = {"Add", "AveragePool", "GlobalAveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
_POWERS = (0.25, 0.4, 0.5, 0.6, 0.75, 1.0)
_MIN_GAIN_FOR_A_NODE = 0.7
_QUIET_PEAK = 0.05
"""A channel counts as at least this share of the largest, since it may be louder on other data."""


@dataclass
class Group:
    """Tensors whose channels can only be rescaled together, with the layers that make them and that read them."""

    tensors: dict[Tensor, None]
    producers: list[Layer] = field(default_factory=list)
    consumers: list[Layer] = field(default_factory=list)


def find_groups(layers: Mapping[Node, Layer], chosen: Collection[Layer]) -> list[Group]:
    """Return the groups around the inputs of the `chosen` layers. One without producers needs a Mul."""
    groups, seen, by_input = [], set[Tensor](), dict[Tensor, list[Layer]]()
    for layer in chosen:
        by_input.setdefault(layer.node.inputs[0], []).append(layer)
    for layer in (layer for layer in chosen if layer.node.inputs[0] not in seen):
        x = layer.node.inputs[0]
        if layer.kind == "conv":
            if _grow(group := Group({x: None}), layers):
                groups.append(group)
            seen.update(group.tensors)
        elif layer.kind == "matrix":
            readers = [each for each in by_input[x] if each.node.scope is layer.node.scope]
            seen.add(x)
            if all(each.kind == "matrix" and _is_rescalable(each) for each in readers):
                groups.append(Group({x: None}, [], readers))
    return groups


def _grow(group: Group, layers: Mapping[Node, Layer]) -> bool:
    """Extend a group of one tensor up to the convolutions around it. Return whether it ends in those alone."""
    pending = list(group.tensors)
    for tensor in pending:
        if tensor.is_output or tensor.producer is None:
            return False
        for node in (tensor.producer, *tensor.readers):
            layer, is_reader = layers.get(node), node is not tensor.producer
            is_flat = node.op == "Flatten" and node.attribute("axis", 1) == 1 and _is_pooled(node.inputs[0])
            if node.scope is not pending[0].scope:
                return False
            if is_flat or (node.op in _KEEPS_FACTORS and len(node.outputs) == 1):
                new = [other for other in dict.fromkeys(node.inputs + node.outputs) if other not in group.tensors]
                group.tensors |= dict.fromkeys(new)
                pending += new
            elif layer is None or not _is_rescalable(layer):
                return False
            elif is_reader and tensor not in node.inputs[1:] and (layer.kind == "conv" or _is_flat(tensor)):
                group.consumers.append(layer)
            elif not is_reader and layer.kind == "conv" and all(stored_value(t) for t in node.inputs[2:] if t):
                group.producers.append(layer)
            else:
                return False
    return len({layer.shape[0] for layer in group.producers}) == 1


def _is_pooled(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.op == "GlobalAveragePool"


def _is_flat(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.op == "Flatten"


def _is_rescalable(layer: Layer) -> bool:
    is_own = layer.weight is layer.node.inputs[1] and len(layer.weight.readers) == 1 and not layer.weight.is_input
    return is_own and not layer.weight.is_output and not layer.node.attribute("transA") and layer.dtype == np.float32


def smooth(group: Group, channels: dict[str, Channels]) -> bool:
    """Rescale a group if that lowers its expected error, and update `channels`. Return whether it has."""
    inputs = [channels.get(layer.node.inputs[0].name) for layer in group.consumers]
    if not inputs or any(each is None or not each.count for each in inputs):
        return False
    known = [each for each in inputs if each is not None]
    weights = [_by_input_channel(layer, len(known[0].high)) for layer in group.consumers]
    peaks = np.max(
        [np.maximum(each.high, -each.low) / max(each.high.max(), -each.low.min(), 1e-30) for each in known], 0
    )
    sizes = np.max(
        [np.abs(w / np.maximum(np.abs(w).max((2, 3), keepdims=True), 1e-30)).max((1, 3)).ravel() for w in weights], 0
    )
    peaks, sizes = np.maximum(peaks, _QUIET_PEAK), np.maximum(sizes, 1e-2)
    options = [
        np.ones_like(peaks),
        *(peaks**power / sizes ** (1 - power) for power in _POWERS),
        *(peaks**power for power in _POWERS[:-1]),
    ]
    errors = [sum(_expected_error(w, x, factors) for w, x in zip(weights, known, strict=True)) for factors in options]
    if min(errors) >= errors[0] * (1 if group.producers else _MIN_GAIN_FOR_A_NODE):
        return False
    factors = options[int(np.argmin(errors))].astype(np.float32)
    factors /= np.exp(np.log(factors).mean())
    for layer in group.consumers:
        by_channel = _by_input_channel(layer, len(factors))
        _set_rows(layer, by_channel * factors.reshape(len(by_channel), 1, -1, 1))
    for layer in group.producers:
        _set_rows(layer, _current(layer).rows() / factors[:, None])
        for bias in filter(None, layer.node.inputs[2:]):
            new = NodeBuilder(layer.node.scope, bias.name)
            edits.set_input(layer.node, 2, new.constant(bias.get_tensor_value(as_list=False) / factors, np.float32))
            remove_unused_initializers([bias])
    names = [tensor.name for tensor in group.tensors]
    if not group.producers:
        new = NodeBuilder(group.consumers[0].node.scope, names[0])
        scaled = new.op("Mul", next(iter(group.tensors)), new.constant(1 / factors, np.float32))
        for layer in group.consumers:
            edits.set_input(layer.node, 0, scaled)
        channels[scaled.name], names = copy.deepcopy(known[0]), [scaled.name]
    for name in set(names).intersection(channels):
        channels[name].divide(factors)
    return True


def _current(layer: Layer) -> Layer:
    """Return a layer with its weight as it is now, since a neighbouring group may have changed that."""
    return replace(layer, stored=stored_value(layer.weight) or layer.stored)


def _by_input_channel(layer: Layer, count: int) -> Array:
    """Return a weight with the axes [group, output, input channel, kernel]."""
    groups = layer.node.attribute("group", 1)
    return _current(layer).rows().reshape(groups, layer.shape[0] // groups, count // groups, -1)


def _set_rows(layer: Layer, values: Array) -> None:
    rows = values.reshape(layer.shape)
    stored = rows.T if layer.is_transposed else rows.reshape(layer.stored.dims)
    edits.set_constant(layer.weight, layer.weight.scope.index.weights.make_tensor(stored))


def _expected_error(weight: Array, x: Channels, factors: Array) -> float:
    """Return the squared error of a layer's output from rounding its input and weight, relative to that output."""
    by_group = factors.reshape(len(weight), 1, -1).astype(np.float32)
    squares, peaks = np.einsum("gnck,gnck->gnc", weight, weight), np.abs(weight).max(3)
    energy = x.mean_square.reshape(len(weight), 1, -1)
    step = ((x.high / factors).max() - (x.low / factors).min()) / 255
    from_input = step**2 * (squares * by_group**2).sum()
    from_weight = (((peaks * by_group).max(2) / 127) ** 2 * (energy / by_group**2).sum(2)).sum() * weight.shape[3]
    return float((from_input + from_weight) / max((squares * energy).sum(), 1e-30))
