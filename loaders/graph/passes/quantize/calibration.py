"""Measuring what quantization needs to know about a model's activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.integer_nodes import MOVING, activations, result_of
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers
from onnxchain.loaders.graph.passes.quantize.qdq import Calibration
from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme
from onnxchain.loaders.graph.passes.quantize.smoothing import find_groups, smooth
from onnxchain.loaders.graph.passes.quantize.statistics import Channels, Hessian, Histogram, Method
from onnxchain.loaders.graph.passes.quantize.views import Range, View, fit_ranges, has_stored_bias
from onnxchain.loaders.graph.passes.quantize.weight_store import QuantizedWeights

_MAX_ROWS_AT_ONCE = 1 << 23
"""Layers with one input are rounded together, up to this many weights."""
_LAST_RATIO, _INNER_RATIO = 8, 64
"""A channel that is so many times smaller than another is rescaled. Within a model that costs time at each layer."""
_LIVE_DEVIATION = 0.1
"""A channel that varies less makes no difference to an activation function."""
_MOST_CLIPPED = 0.2
"""The share of a range by which an input of a Concat may exceed it, and still get it."""
_EVERYWHERE = -math.inf, math.inf
_SILU_FLOOR = -9.5
"""Below this, SiLU is less than 0.001 from zero."""
_HEADROOM = 2
"""A small channel, or a tensor of 16 bits, may be this much louder on other data."""


@dataclass(frozen=True)
class Watcher:
    """A consumer of one tensor's values. In a subgraph, `update` gets them flattened."""

    name: str
    update: Callable[[Array], None]
    nbytes: int = 0
    """The memory that it needs until `finish` is called."""
    finish: Callable[[], None] = lambda: None
    """Called once it has seen all feeds."""
    reader: str | None = None
    """An output of the node that reads the tensor. If that is in a subgraph, values count only when that runs."""


@dataclass(frozen=True)
class Covered:
    """The keys of the nodes that static quantization covers, and the views between them."""

    keys: Collection[str]
    views: dict[str, View]


Observe = Callable[[Graph, Sequence[Watcher]], None]
"""Runs a graph on the calibration feeds, and shows each watcher its tensor."""


def compensate_weights(graph: Graph, observe: Observe, schemes: Mapping[str, Scheme], quantizer: Quantizer) -> None:
    """Round the weights that have fewer than 8 bits so that their errors cancel on the real inputs of their layers."""
    grids = {key: scheme.grid for key, scheme in schemes.items() if scheme.grid.bits < 8}
    if watchers := _compensators(graph, grids, quantizer.weights):
        observe(graph, watchers)


def _compensators(graph: Graph, grids: Mapping[str, Grid], weights: QuantizedWeights) -> list[Watcher]:
    by_input: dict[tuple[str, object, Grid, tuple[int, ...]], list[Layer]] = {}
    done: set[object] = set()
    for key, layer in find_layers(graph).items():
        node = layer.node
        is_dense = node.attribute("group", 1) == max(node.attribute("dilations", [1])) == 1
        is_visible = layer.kind == "matrix" or (layer.kind == "conv" and node.scope.owner is None)
        if (
            key in grids
            and is_dense
            and not node.attribute("transA")
            and is_visible
            and (layer.weight, node.scope) not in done
        ):
            kernel = tuple(layer.stored.dims[2:])
            by_input.setdefault((node.inputs[0].name, node.scope, grids[key], kernel), []).append(layer)
            done.add((layer.weight, node.scope))
    counts: dict[object, int] = {}

    def finish(hessian: Hessian, layers: list[Layer], grid: Grid) -> None:
        blocks = hessian.estimate()
        # Of the branches that share a weight, the one that has seen the most rows decides.
        layers = [layer for layer in layers if hessian.count > counts.get(layer.weight, 0)]
        counts.update({layer.weight: hessian.count for layer in layers})
        fit_together = sum(layer.size for layer in layers) <= _MAX_ROWS_AT_ONCE
        for group in [layers] if layers and fit_together else ([layer] for layer in layers):
            weights.compensate(group, grid, blocks)

    watchers = []
    for (name, _, grid, kernel), layers in by_input.items():
        hessian = Hessian(layers[0].shape[1], kernel)
        when_done = functools.partial(finish, hessian, layers, grid)
        watchers.append(Watcher(name, hessian.update, hessian.nbytes, when_done, layers[0].key))
    return watchers


def calibrate(
    graph: Graph, observe: Observe, covered: Covered, grid: Grid, method: Method, quantizer: Quantizer
) -> Calibration:
    """Prepare the static quantization of some nodes: smooth the graph, find the ranges and round the weights."""
    target, layers, keys = quantizer.target, find_layers(graph), covered.keys
    chosen = [layer for key, layer in layers.items() if key in keys]
    groups = find_groups({layer.node: layer for layer in layers.values()}, chosen)
    axes = {layer.node.inputs[0]: _channel_axis(layer) for layer in chosen}
    axes |= {tensor: 1 for group in groups if group.producers for tensor in group.tensors}
    has_exits = target.quantizes_results and target.activation_bits == 8
    exits = _exits(graph, chosen, {*keys, *covered.views}) if has_exits else {}
    axes |= dict.fromkeys(exits, 1)
    axes = {tensor: axis for tensor, axis in axes.items() if tensor.scope.owner is None}  # others arrive flattened
    channels = {tensor.name: Channels(axes.get(tensor)) for tensor in activations(nodes_of(graph, keys), target)}
    observe(graph, [Watcher(name, each.update) for name, each in channels.items()])
    for group in groups:
        if all(axes.get(tensor) is not None for tensor in group.tensors):
            smooth(group, channels)
    seen = {t.name: channels[t.name] for t in activations(nodes_of(graph, keys), target) if channels[t.name].count}
    factors = {
        tensor.name: found
        for tensor, is_last in exits.items()
        if tensor.name in seen and (found := _channel_factors(seen[tensor.name], is_last)) is not None
    }
    for name, own in factors.items():
        seen[name].divide(own)
    live = {t.name: _live_range(t) for t in activations(nodes_of(graph, keys), target) if t.name not in factors}
    histograms = {
        name: Histogram(*map(float, np.clip([each.low.min(), each.high.max()], *live.get(name, _EVERYWHERE))))
        for name, each in seen.items()
    }

    def update(name: str, value: Array) -> None:
        histograms[name].update(np.moveaxis(value, 1, -1) / factors[name] if name in factors else value)

    observed = graph.copy()
    parts = _live_parts(observed, histograms.keys() - factors.keys())
    watchers = [Watcher(parts.get(n, n), functools.partial(update, n)) for n in histograms if method != "minmax"]
    if watchers := watchers + _compensators(graph, dict.fromkeys(keys, grid), quantizer.weights):
        observe(observed, watchers)
    multiplied = {layer.node.inputs[0].name for layer in chosen if layer.kind == "matrix"}
    ranges = {
        n: each.best_range(method, target.symmetric_activations, n in multiplied) for n, each in histograms.items()
    }
    if target.activation_bits == 16 and method == "mse":  # clipping gains nothing, and there is room for other data
        ranges = {
            n: (_HEADROOM * float(each.low.min()), _HEADROOM * float(each.high.max())) for n, each in seen.items()
        }
        clipped = (t.name for t in activations(nodes_of(graph, keys), target) if t.made_by("Clip") and t.name in seen)
        ranges |= {n: (float(seen[n].low.min()), float(seen[n].high.max())) for n in clipped}
    _share_ranges(ranges, nodes_of(graph, keys), covered)
    fit_ranges(ranges, covered.views)
    means = {name: each.mean for name, each in seen.items() if each.axis is not None}
    return Calibration(ranges, means, factors, covered.views)


def _share_ranges(ranges: dict[str, Range], nodes: Sequence[Node], covered: Covered) -> None:
    """Give the inputs of a Concat its range, where that costs less than a bit. It then only has to copy them."""
    shared: set[str] = set()
    for node in (node for node in reversed(nodes) if node.op == "Concat" and node.outputs[0].name in ranges):
        whole = ranges[node.outputs[0].name]
        for tensor in node.inputs:
            while (step := tensor.made_by(*MOVING)) and (
                tensor.name in covered.views or step.outputs[0].name in covered.keys
            ):
                tensor = step.inputs[0]
            if tensor.name in ranges and tensor.name not in shared and _can_take(tensor, ranges[tensor.name], whole):
                ranges[tensor.name] = whole
                shared.add(tensor.name)


def _can_take(tensor: Tensor, own: Range, other: Range) -> bool:
    """Return whether another range loses little of a tensor, and still stands for the Relu or Clip that makes it."""
    if tensor.made_by("Clip") or (tensor.made_by("Relu") and other[0] != 0):
        return False
    width, beyond = other[1] - other[0], max(other[0] - own[0], own[1] - other[1])
    return beyond < _MOST_CLIPPED * width and width < 2 * (own[1] - own[0])


def _live_parts(graph: Graph, names: Collection[str]) -> dict[str, str]:
    """Add the part that counts of each term of a sum before a Relu, and return the names of those parts.

    Below minus the other term, a value could as well be that.
    """
    parts = {}
    for node in [node for node in graph.index.main.nodes if node.op == "Add" and result_of(node).made_by("Relu")]:
        for term, other in node.inputs, node.inputs[::-1]:
            if term.name in names and len(term.readers) == 1 and not term.is_output and not term.made_by("Relu"):
                new = NodeBuilder(node.scope, term.name)
                parts[term.name] = new.op("Max", term, new.op("Neg", new.op("Relu", other))).name
    return parts


def _live_range(tensor: Tensor) -> Range:
    """Return the range beyond which a value makes no difference, if only an activation function reads it."""
    gate = next((node for node in tensor.readers if node.op in ("HardSigmoid", "HardSwish", "Sigmoid")), None)
    if gate is None or tensor.is_output or gate.attribute("alpha", 1) <= 0:
        return _EVERYWHERE
    alpha, beta = gate.attribute("alpha", 0.2), gate.attribute("beta", 0.5)
    ramp = min(-beta / alpha, 0), max((1 - beta) / alpha, 0)
    low = {"HardSigmoid": ramp[0], "HardSwish": -3.0, "Sigmoid": _SILU_FLOOR}[gate.op]
    if not (others := [node for node in tensor.readers if node is not gate]):
        return {"HardSigmoid": ramp, "HardSwish": (low, math.inf), "Sigmoid": _EVERYWHERE}[gate.op]
    is_gated = all(node.op == "Mul" and set(node.inputs) == {tensor, gate.outputs[0]} for node in others)
    return (low, math.inf) if is_gated and len(gate.outputs[0].readers) == len(others) else _EVERYWHERE


def _exits(graph: Graph, layers: Collection[Layer], keys: Collection[str]) -> dict[Tensor, bool]:
    """Return the results of convolutions that only float nodes read, each with whether no layer follows."""
    before_layers: set[Tensor] = set()
    for node in reversed(list(graph.index.main.running_order())):
        if op_traits.layer_kind(node.op_type) in ("conv", "matrix") or not before_layers.isdisjoint(node.outputs):
            before_layers.update(node.inputs)
    results = (result_of(layer.node) for layer in layers if _has_own_scales(layer))
    return {
        tensor: tensor not in before_layers
        for tensor in results
        if not tensor.made_by("Clip") and not any(t.name in keys for reader in tensor.readers for t in reader.outputs)
    }


def _has_own_scales(layer: Layer) -> bool:
    return layer.node.scope.owner is None and has_stored_bias(layer.node)


def _channel_factors(channels: Channels, is_last: bool) -> Array | None:
    """Return a divisor for each channel that gives all the same size, if one range would wipe out a small one."""
    peaks = np.maximum(channels.high, -channels.low)
    deviations = np.sqrt(np.maximum(channels.mean_square - channels.mean**2, 0))
    is_live = deviations > (0 if is_last else _LIVE_DEVIATION)
    if not (is_live & (peaks * (_LAST_RATIO if is_last else _INNER_RATIO) < peaks.max())).any():
        return None
    return np.asarray(np.maximum(_HEADROOM * peaks / peaks.max(), 1e-4).clip(max=1), np.float32)


def nodes_of(graph: Graph, keys: Collection[str]) -> list[Node]:
    return [node for node in graph.index.main.running_order() if node.outputs and node.outputs[0].name in keys]


def _channel_axis(layer: Layer) -> int | None:
    return 1 if layer.kind == "conv" else None if layer.node.attribute("transA") else -1
