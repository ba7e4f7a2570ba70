"""Unfold a model along one run: inline its local functions and the If branches that ran, to trace each node."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, helper

from onnxchain.comparators.locate.failing_case import FailingCase
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import inline_branches, inline_functions
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace

_KEY = "onnxchain.place"


@dataclass(frozen=True)
class Place:
    """Where a node was before unfolding, and what it and its outputs were called there."""

    path: list[str]
    node: str
    outputs: list[str]


def place_of(node: Node) -> Place:
    recorded = next((entry.value for entry in node.proto.metadata_props if entry.key == _KEY), None)
    return Place(*json.loads(recorded)) if recorded else Place([], node.name, [tensor.name for tensor in node.outputs])


def original_name(tensor: Tensor) -> str:
    """Return the name that a node's output had before unfolding."""
    node = tensor.producer
    names = place_of(node).outputs if node else []
    return names[node.outputs.index(tensor)] if node and len(names) == len(node.outputs) else tensor.name


def unfold(case: FailingCase, memory: int) -> FailingCase:
    """Return the case with its models unfolded, or the case itself if they have no If and no local function.

    An If whose condition differs between the sides stays, since the fault then lies before it.
    """
    sides = {"candidate": (case.candidate, case.candidate_feed)}
    if case.reference.traceable:
        sides["reference"] = case.reference.traceable, case.feed
    if not any(side.graph.header.functions or _ifs(side.graph) for side, _ in sides.values()):
        return case
    sides = {role: (replace(side, graph=_inlined(side.graph, case.seed)), feed) for role, (side, feed) in sides.items()}
    while True:
        taken = [_taken_branches(side, feed, case.seed, memory) for side, feed in sides.values()]
        if len(taken) == 2 and len(taken[0]) == len(taken[1]):
            for ours, theirs in list(zip(*taken, strict=True)):
                if taken[0][ours] != taken[1][theirs]:
                    del taken[0][ours], taken[1][theirs]
        if not any(taken):
            return replace(case, **{role: side for role, (side, _) in sides.items()})  # type: ignore[arg-type]
        for (side, _), branches in zip(sides.values(), taken, strict=True):
            inline_branches(side.graph.index, branches)


def unfolded(side: ModelSide, feed: Feed, memory: int) -> ModelSide:
    """Return one side with its local functions inlined, and each If replaced by the branch that `feed` takes."""
    if side.graph.header.functions or _ifs(side.graph):
        side = replace(side, graph=_inlined(side.graph, 0))
        while branches := _taken_branches(side, feed, 0, memory):
            inline_branches(side.graph.index, branches)
    return side


def _ifs(graph: Graph) -> list[Node]:
    return [node for node in graph.index.main.nodes if node.op == "If"]


def _taken_branches(side: ModelSide, feed: Feed, seed: int, memory: int) -> dict[Node, str]:
    """Run the nodes before each If of the main graph, and return the branch that it takes."""
    if not _ifs(side.graph):
        return {}
    values = Trace(cutter := SubmodelExtractor(side, feed, seed), memory)
    conditions = {node: node.inputs[0] for node in cutter.nodes if node.op == "If"}
    if nodes := cutter.behind(conditions.values(), ()):
        values.compute(nodes, wanted=set(conditions.values()))
    return {node: "then_branch" if np.all(values[tensor]) else "else_branch" for node, tensor in conditions.items()}


def _inlined(graph: Graph, seed: int) -> Graph:
    """Return a copy without local functions, in which each node records its place."""
    model = seeded(graph, seed).skeleton()
    functions = {(f.domain, f.name, f.overload): protos.clone(f) for f in model.functions}
    del model.functions[:]
    _record_places(model.graph.node, [], model, functions)
    result = Graph(model, graph.weights)
    inline_functions(result)
    return result


def _record_places(
    nodes: Iterable[NodeProto], path: list[str], model: ModelProto, functions: dict[tuple[str, str, str], FunctionProto]
) -> None:
    """Record the place of each node. Each call gets a copy of its function, since the path goes through the call."""
    for node in nodes:
        if is_new := all(entry.key != _KEY for entry in node.metadata_props):
            node.metadata_props.add(key=_KEY, value=json.dumps([path, node.name, list(node.output)]))
        holder = f"{node.op_type} {node.name or next(iter(node.output), '')!r}"
        for attribute, body in protos.subgraphs(node):
            # A loop's body is searched as a model of its own, so its paths start there.
            inner = [*path, f"{attribute} of {holder}"] if node.op_type == "If" else []
            _record_places(body.node, inner, model, functions)
            for position, output in enumerate(body.output if node.op_type == "If" and is_new else ()):
                # The If's output takes over the Identity's, so that the branch's own tensor keeps its name.
                body.node.append(helper.make_node("Identity", [output.name], [f"{output.name}/returned_{position}"]))
                output.name = body.node[-1].output[0]
        if (key := (node.domain, node.op_type, node.overload)) in functions:
            own = model.functions.add()
            own.CopyFrom(functions[key])
            own.name = node.op_type = f"{own.name}_{len(model.functions)}"
            others = {other: function for other, function in functions.items() if other != key}
            _record_places(own.node, [*path, f"function {holder}"], model, others)
