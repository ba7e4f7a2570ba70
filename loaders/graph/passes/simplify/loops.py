"""Unrolling short Loops."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import RANDOM_OPS, Node, Scope, Tensor, edits, splice_nodes
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder

_MAX_TRIPS, _MAX_NODES = 8, 64


def unroll_loops(analysis: Analysis) -> int:
    """Unroll the short Loops that have a constant length, and return how many. The analysis is then out of date."""
    loops = [node for node in analysis.index.nodes() if node.op == "Loop" and len(node.subgraphs) == 1]
    short = {loop: trips for loop in loops if (trips := _trip_count(analysis, loop))}
    for loop, trips in short.items():
        _unroll(loop, trips)
    return len(short)


def _trip_count(analysis: Analysis, loop: Node) -> int | None:
    """Return how often a Loop runs, if that is certain and the Loop is worth unrolling."""

    def constant(tensor: Tensor) -> object:
        info = analysis[tensor]
        return info.value.item() if info.constant and info.value is not None and info.value.size == 1 else None

    body = loop.subgraphs[0]
    if len(body.inputs) != len(loop.inputs) or len(body.outputs) != len(loop.outputs) + 1 or len(loop.inputs) < 2:
        return None
    trips, goes_on = constant(loop.inputs[0]), body.outputs[0]
    while goes_on.producer is not None and goes_on.producer.op == "Identity":
        goes_on = goes_on.producer.inputs[0]
    starts = not loop.inputs[1] or constant(loop.inputs[1]) is True
    if not (isinstance(trips, int) and starts and (goes_on is body.inputs[1] or constant(goes_on) is True)):
        return None
    # Backends stack a scanned output even if its shape changes, which a Concat does not.
    keeps_shapes = all(
        analysis[a].shape == analysis[b].shape is not None
        for a, b in zip(body.inputs[2:], loop.inputs[2:], strict=True)
    )
    if any(analysis[t].static_shape is None for t in body.outputs[len(loop.inputs) - 1 :]) and not keeps_shapes:
        return None
    has_containers = any(analysis[tensor].container for tensor in loop.outputs)
    is_plain = not any(node.subgraphs or node.op in RANDOM_OPS or node.op == "Dropout" for node in body.nodes)
    is_plain &= not any(tensor.sparse or tensor.is_input for tensor in body.stored) and not has_containers
    return trips if is_plain and 0 < trips <= _MAX_TRIPS and trips * len(body.nodes) <= _MAX_NODES else None


def _unroll(loop: Node, trips: int) -> None:
    body, new = loop.subgraphs[0], NodeBuilder(loop.scope, loop.outputs[0].name or "loop")
    weights = {
        t.name: edits.add_constant(loop.scope, t.name, protos.clone(t.initializer))
        for t in body.stored
        if t.initializer
    }
    state, scanned = loop.inputs[2:], list[list[Tensor]]()
    nodes = [node.proto for node in body.sorted_nodes()]
    for trip in range(trips):
        counters = [
            new.constant(np.reshape(value, _shape(body, i)), kind)
            for i, (value, kind) in enumerate([(trip, np.int64), (True, bool)])
        ]
        bound = weights | {tensor.name: value for tensor, value in zip(body.inputs, counters + state, strict=True)}
        tensors = splice_nodes(loop.scope, nodes, bound, f"{loop.name or 'loop'}/{trip}/")
        results = [tensors[tensor.name] if tensor.scope is body else tensor for tensor in body.outputs[1:]]
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append([new.op("Unsqueeze", tensor, axes=[0]) for tensor in rest])
    stacked = [new.op("Concat", *rows, axis=0) for rows in zip(*scanned, strict=True)]
    new.replace(loop, *(new.op("Identity", tensor) for tensor in state), *stacked)


def _shape(body: Scope, position: int) -> tuple[int, ...]:
    """Return the shape of the counter or the condition, which some exporters declare as a list of one."""
    return (1,) * len(protos.declared_shape(body.input_ports[position].info) or ())
