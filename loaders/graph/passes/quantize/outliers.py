"""Taking the few loud channels of a layer's input out of its quantized product (after LLM.int8).

A backend rounds the input of a layer with quantized weights by blocks, so one loud channel ruins its whole block. Its
weights' errors are amplified too. Such channels are set to zero there, and go through a small float MatMul instead.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Tensor, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.calibration import Observe, Watcher
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers
from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme

_MAX_CHANNELS = 8
_CHANNEL_SHARE = 1 / 32
"""Of a narrow layer, fewer channels are taken out, since they stay in floats."""
_LOUD = 30
"""A loud channel has this many times the energy of the median one."""
_MIN_GAIN = 4
"""The loud channels must hold so many times the energy of all others."""
_LAYER_SHARE = 1 / 32
"""The further nodes take time, so only this share of the layers gets them, or a few."""
_MIN_LAYERS = 2


class _Energy:
    """The share of each channel in the energy of a row, summed over the rows. No single token can dominate it."""

    def __init__(self, width: int) -> None:
        self.shares = np.zeros(width)

    def update(self, value: Array) -> None:
        squares = np.square(value.reshape(-1, len(self.shares)), dtype=float)
        self.shares += (squares / (squares.sum(1, keepdims=True) + 1e-30)).sum(0)

    def loud_channels(self) -> tuple[Array, float]:
        """Return the loud channels, and how many times the energy of the others they hold."""
        count = min(_MAX_CHANNELS, max(int(len(self.shares) * _CHANNEL_SHARE), 1))
        loudest = np.argsort(-self.shares, kind="stable")[:count]
        loud = np.sort(loudest[self.shares[loudest] > _LOUD * np.median(self.shares)])
        return loud, float(self.shares[loud].sum() / (self.shares.sum() - self.shares[loud].sum() + 1e-30))


def separate_outliers(
    graph: Graph, observe: Observe, schemes: Mapping[str, Scheme], quantizer: Quantizer
) -> dict[str, Scheme]:
    """Give the layers with the loudest channels a float product for those. Return the schemes, by their new keys.

    The quantizer learns the energy of the other channels.
    """
    by_input: dict[Tensor, list[Layer]] = {}
    for key, layer in find_layers(graph).items():
        if key in schemes and layer.kind == "matrix" and not layer.node.attribute("transA"):
            by_input.setdefault(layer.node.inputs[0], []).append(layer)
    energies = {x: _Energy(layers[0].shape[1]) for x, layers in by_input.items()}
    if energies:
        observe(graph, [Watcher(x.name, each.update, reader=by_input[x][0].key) for x, each in energies.items()])
    found = {x: each.loud_channels() for x, each in energies.items()}
    room, result = max(int(len(schemes) * _LAYER_SHARE), _MIN_LAYERS), dict(schemes)
    for x in sorted(found, key=lambda x: -found[x][1]):
        if found[x][1] >= _MIN_GAIN and room > 0:
            room -= len(by_input[x])
            energies[x].shares[found[x][0]] = 0
            for layer in by_input[x]:
                scheme = result.pop(layer.key)
                _separate(layer, found[x][0])
                result[layer.key] = scheme
        if energies[x].shares.any():
            quantizer.weights.energies |= {layer.weight.name: energies[x].shares for layer in by_input[x]}
    return result


def _separate(layer: Layer, channels: Array) -> None:
    node, x, result = layer.node, layer.node.inputs[0], layer.node.outputs[0]
    new, is_quiet = NodeBuilder(node.scope, f"{layer.key}_outliers"), np.ones(layer.shape[1])
    is_quiet[channels] = 0
    rows = np.concatenate([slab[:, channels] for slab in layer.slabs()]).T * node.attribute("alpha", 1)
    loud = new.op("MatMul", new.op("Gather", x, new.constant(channels), axis=-1), new.constant(rows, layer.dtype))
    edits.set_input(node, 0, new.op("Mul", x, new.constant(is_quiet, layer.dtype)))
    edits.set_output(node, 0, edits.new_tensor(node.scope, f"{result.name}_quiet"))
    edits.add_node(node.scope, "Add", [node.outputs[0], loud], [result])
