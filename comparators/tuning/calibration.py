"""Measuring what quantization needs to know about a model's activations."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from onnxchain.comparators.tuning.observation import Watcher, observe
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import (
    Calibration,
    Channels,
    Grid,
    Hessian,
    Histogram,
    Layer,
    QuantizedWeights,
    Quantizer,
    Static,
)
from onnxchain.runners.inputs.spool import Spool

_MAX_ROWS_AT_ONCE = 1 << 23
"""Layers with one input are rounded together, up to this many weights."""


def compensate_weights(graph: Graph, feeds: Spool, grids: Mapping[str, Grid], weights: QuantizedWeights) -> None:
    """Round the weights that have fewer than 8 bits so that their errors cancel on the real inputs of their layers."""
    if watchers := _compensators(graph, {key: grid for key, grid in grids.items() if grid.bits < 8}, weights):
        observe(graph, feeds, watchers)


def _compensators(graph: Graph, grids: Mapping[str, Grid], weights: QuantizedWeights) -> list[Watcher]:
    by_input: dict[tuple[str, object, Grid, tuple[int, ...]], list[Layer]] = {}
    done: set[object] = set()
    for key, layer in passes.find_layers(graph).items():
        node = layer.node
        is_plain = node.attribute("group", 1) == max(node.attribute("dilations", [1])) == 1 and not node.attribute(
            "transA"
        )
        is_visible = layer.kind == "matrix" or (layer.kind == "conv" and node.scope.owner is None)
        if key in grids and is_plain and is_visible and (layer.weight, node.scope) not in done:
            by_input.setdefault((node.inputs[0].name, node.scope, grids[key], tuple(layer.stored.dims[2:])), []).append(
                layer
            )
            done.add((layer.weight, node.scope))
    counts: dict[object, int] = {}

    def finish(hessian: Hessian, layers: list[Layer], grid: Grid) -> None:
        blocks = hessian.estimate()
        # Of the branches that share a weight, the one that has seen the most rows decides.
        layers = [layer for layer in layers if hessian.count > counts.get(layer.weight, 0)]
        counts.update({layer.weight: hessian.count for layer in layers})
        fit_together = sum(layer.shape[0] * layer.shape[1] for layer in layers) <= _MAX_ROWS_AT_ONCE
        for group in [layers] if layers and fit_together else ([layer] for layer in layers):
            weights.compensate(group, grid, blocks)

    watchers = []
    for (name, _, grid, kernel), layers in by_input.items():
        hessian = Hessian(layers[0].shape[1], kernel)
        watchers.append(
            Watcher(
                name, hessian.update, hessian.nbytes, functools.partial(finish, hessian, layers, grid), layers[0].key
            )
        )
    return watchers


def calibrate(
    graph: Graph, feeds: Spool, schemes: Mapping[str, Static], method: passes.Method, target: str
) -> Quantizer:
    """Prepare the static quantization of some nodes: smooth the graph, find the ranges and round the weights."""
    keys = list(schemes)
    layers = passes.find_layers(graph)
    chosen = [layer for key, layer in layers.items() if key in keys]
    channels: dict[str, Channels] = {}
    watchers = []
    axes = {layer.node.inputs[0]: _channel_axis(layer) for layer in chosen}
    groups = passes.find_groups({layer.node: layer for layer in layers.values()}, chosen)
    axes |= {
        tensor: 1
        for group in groups
        if group.producers and group.tensors[0].scope.owner is None
        for tensor in group.tensors
    }
    for tensor in dict.fromkeys(passes.activations(_nodes(graph, keys), target)):
        axis = axes.get(tensor) if tensor.scope.owner is None else None
        channels[tensor.name] = Channels(axis)
        watchers.append(Watcher(tensor.name, channels[tensor.name].update))
    observe(graph, feeds, watchers)
    for group in groups:
        if all(tensor.scope.owner is None and axes.get(tensor) is not None for tensor in group.tensors):
            passes.smooth(group, channels)
    names = [t.name for t in dict.fromkeys(passes.activations(_nodes(graph, keys), target)) if channels[t.name].count]
    histograms = {name: Histogram(float(channels[name].low.min()), float(channels[name].high.max())) for name in names}
    quantizer = Quantizer(target, QuantizedWeights(graph.weights))
    watchers = [Watcher(name, histogram.update) for name, histogram in histograms.items() if method != "minmax"]
    watchers += _compensators(graph, {key: scheme.grid for key, scheme in schemes.items()}, quantizer.weights)
    if watchers:
        observe(graph, feeds, watchers)
    multiplied = {layer.node.inputs[0].name for layer in chosen if layer.kind == "matrix"}
    ranges = {
        name: each.best_range(method, target == "tensorrt", name in multiplied) for name, each in histograms.items()
    }
    quantizer.calibration = Calibration(ranges, {n: channels[n].mean for n in names if channels[n].axis is not None})
    return quantizer


def _nodes(graph: Graph, keys: Collection[str]) -> list[Node]:
    return [node for node in graph.index.main.running_order() if node.outputs and node.outputs[0].name in keys]


def _channel_axis(layer: Layer) -> int | None:
    return 1 if layer.kind == "conv" else None if layer.node.attribute("transA") else -1
