"""Unrolling short Loops."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits, op_traits, splice_nodes
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder

_MAX_TRIPS = 8  # each trip adds a copy of the body
_MAX_NODES = 64  # of all copies together, so that the model stays small


def unroll_loops(analysis: Analysis) -> int:
    """Unroll the short Loops that have a constant length, and return how many. The analysis is then out of date."""
    loops = [node for node in analysis.index.nodes() if node.op == "Loop" and len(node.subgraphs) == 1]
    short = {loop: trips for loop in loops if (trips := _trip_count(analysis, loop))}
    for loop, trips in short.items():
        _unroll(loop, trips)
    return len(short)


def _trip_count(analysis: Analysis, loop: Node) -> int | None:
    """Return how often a Loop runs, if that is certain and the Loop is worth unrolling."""
    body = loop.subgraphs[0]
    if len(body.inputs) != len(loop.inputs) or len(body.outputs) != len(loop.outputs) + 1 or len(loop.inputs) < 2:
        return None
    trips, goes_on = analysis[loop.inputs[0]].scalar, body.outputs[0]
    while identity := goes_on.made_by("Identity"):
        goes_on = identity.inputs[0]
    starts = not loop.inputs[1] or analysis[loop.inputs[1]].scalar is True
    if not (isinstance(trips, int) and starts and (goes_on is body.inputs[1] or analysis[goes_on].scalar is True)):
        return None
    # Backends stack a scanned output even if its shape changes, which a Concat does not.
    carried = zip(body.inputs[2:], loop.inputs[2:], strict=True)
    keeps_shapes = all(analysis[a].shape == analysis[b].shape is not None for a, b in carried)
    if any(analysis[t].static_shape is None for t in body.outputs[len(loop.inputs) - 1 :]) and not keeps_shapes:
        return None
    has_containers = any(analysis[tensor].container for tensor in loop.outputs)
    is_plain = not any(node.subgraphs or node.op in op_traits.RANDOM or node.op == "Dropout" for node in body.nodes)
    is_plain &= not any(tensor.sparse or tensor.is_input for tensor in body.stored) and not has_containers
    return trips if is_plain and 0 < trips <= _MAX_TRIPS and trips * len(body.nodes) <= _MAX_NODES else None


def _unroll(loop: Node, trips: int) -> None:
    body, new = loop.subgraphs[0], NodeBuilder(loop.scope, loop.outputs[0].name or "loop")
    stored = {tensor.name: tensor.initializer for tensor in body.stored if tensor.initializer}
    weights = {name: edits.add_constant(loop.scope, name, protos.clone(value)) for name, value in stored.items()}
    state = loop.inputs[2:]
    scanned: list[list[Tensor]] = []
    nodes = [node.proto for node in body.sorted_nodes()]
    for trip in range(trips):
        counters = [new.constant(np.full(_shape(body, 0), trip)), new.constant(np.full(_shape(body, 1), True), bool)]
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
