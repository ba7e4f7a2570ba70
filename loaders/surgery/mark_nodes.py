"""Finding, selecting and removing the `Mark` nodes of an exported model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import AttributeProto, NodeProto

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean, listed
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import Node, Tensor, attributes, edits
from onnxchain.loaders.graph.weights import WeightStore

OP_TYPE = "Mark"
DOMAINS = ("mmcv", "mmdeploy")

_SELECTOR = re.compile(r"(?P<func>.+?)(?:\[(?P<call>\d+)\])?:(?P<side>input|output)")


def attribute_to_dict(attrs: Iterable[AttributeProto]) -> dict[str, Any]:
    """Convert a node's attributes to a dict of Python values, with strings decoded."""
    values = {attribute.name: attributes.decode(attribute, WeightStore()) for attribute in attrs}
    if values.keys() >= {"func", "func_id", "type", "dtype"}:
        values.setdefault("shape", [])  # the exporters cannot write the empty shape of a scalar's mark
    return values


@dataclass(frozen=True)
class Mark:
    """A `Mark` node and its attributes.

    `func` is the marked function, and `call` is the index of the call to it. `side` is `input` or `output`, and
    `position` is the tensor's index on that side.
    """

    node: Node
    func: str
    call: int
    side: str
    position: int
    name: str
    dtype: int
    shape: list[int] | None


def find_marks(graph: Graph) -> list[Mark]:
    """Return all marks in a graph, including those in its subgraphs."""
    marks = []
    for node in (node for node in graph.nodes() if _is_mark(node.proto)):
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            raise InputError(f"{node} must have one input and one output.")
        values = attribute_to_dict(node.proto.attribute)
        defaults = {"func": "", "func_id": 0, "type": "", "id": 0, "name": "", "dtype": 0, "shape": None}
        marks.append(Mark(node, *(values.get(key, default) for key, default in defaults.items())))
    return marks


def select(marks: Sequence[Mark], selectors: str | Sequence[str], notes: list[str]) -> list[Mark]:
    """Return the marks that match selectors such as `add:input` and `add[1]:output`, in order."""
    chosen: dict[Node, Mark] = {}
    for selector in as_list(selectors):
        parts = _SELECTOR.fullmatch(selector.strip())
        if not parts:
            raise InputError(f"cannot read the mark {selector!r}. Write NAME:input, NAME:output or NAME[1]:input.")
        func, call, side = parts["func"], int(parts["call"] or 0), parts["side"]
        if not marks:
            raise InputError("the model has no Mark nodes. Put @mark on a function, and export the model again.")
        if not (calls := sorted({mark.call for mark in marks if mark.func == func})):
            raise InputError(f"unknown mark {func!r}.{did_you_mean(func, (mark.func for mark in marks))}")
        found = [mark for mark in marks if (mark.func, mark.call, mark.side) == (func, call, side)]
        if not found:
            present = dict.fromkeys(f"{func}[{mark.call}]:{mark.side}" for mark in marks if mark.func == func)
            raise InputError(f"the model has no mark {selector!r}. It has {listed(present)}.")
        if any(mark.node.scope.owner is not None for mark in found):
            raise InputError(f"the mark {selector!r} lies inside a subgraph, where the model cannot be cut.")
        if parts["call"] is None and len(calls) > 1:
            notes.append(f"took the first of {len(calls)} calls for {selector!r}; {func}[1]:{side} is the second")
        chosen |= {mark.node: mark for mark in sorted(found, key=lambda mark: mark.position)}
    return list(chosen.values())


def strip_marks(graph: Graph, marks: Iterable[Mark], kept: Iterable[Mark] = ()) -> dict[Node, Tensor]:
    """Remove the marks from a graph, and replace those in `kept` with Identity nodes.

    Return a mapping from each `Mark` node to the tensor that holds its value afterwards.
    """
    results: dict[Node, Tensor] = {}
    moved: dict[Tensor, Tensor] = {}
    kept_nodes = {mark.node for mark in kept}
    for node in (mark.node for mark in marks):
        source, result = node.inputs[0], node.outputs[0]
        results[node] = result
        edits.remove_node(node)
        if node in kept_nodes:
            edits.add_node(node.scope, "Identity", [source], [result])
        elif result:
            edits.alias(result, source)
            if not result.is_defined:
                moved[result] = source
            elif not source.is_defined:
                moved[source] = result
    for node, tensor in results.items():
        while tensor in moved:
            tensor = moved[tensor]
        results[node] = tensor
    _remove_from_functions(graph)
    _remove_unused_domains(graph)
    return results


def _remove_from_functions(graph: Graph) -> None:
    """Turn the marks in the model's local functions into Identity nodes."""
    for function in graph.header.functions:
        found = [proto for proto in protos.walk_nodes(function.node) if _is_mark(proto)]
        for proto in found:
            proto.op_type, proto.domain = "Identity", ""
            proto.ClearField("attribute")
        if found and not any(entry.domain in ("", "ai.onnx") for entry in function.opset_import):
            function.opset_import.add(domain="", version=graph.opsets.get("", 1))


def _remove_unused_domains(graph: Graph) -> None:
    functions = graph.header.functions
    used = {node.domain for node in graph.nodes()}
    used |= {proto.domain for function in functions for proto in protos.walk_nodes(function.node)}
    for imports in (graph.header.opset_import, *(function.opset_import for function in functions)):
        for position in reversed(range(len(imports))):
            if imports[position].domain in DOMAINS and imports[position].domain not in used:
                del imports[position]


def _is_mark(proto: NodeProto) -> bool:
    return proto.op_type == OP_TYPE and proto.domain in DOMAINS
