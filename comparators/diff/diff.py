"""The `diff` function, which lists all differences between two models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

from onnx import FunctionProto, GraphProto, ModelProto, ValueInfoProto

from onnxchain.comparators.diff.alignment import Alignment
from onnxchain.comparators.diff.changes import Change, Differ
from onnxchain.comparators.diff.quantization import is_quantized_form, summarize
from onnxchain.comparators.diff.quantizers import bypass_quantization
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.ir import Index, Port, build_index


def diff(old: ModelSource, new: ModelSource, *, summary: bool = False) -> list[Change]:
    """List the changes from one model to another. The list is empty if the models are the same.

    Nothing is run, and weights are streamed. These are ignored: the order of nodes, where and how a weight is stored,
    `value_info`, doc strings and the model's producer. With `summary`, a few changes of the kind `quantization` stand
    for all that quantizing a float model has done.
    """
    evaluation = Evaluation([old, new])
    before, after = evaluation.graph(old), evaluation.graph(new)
    before.validate()
    after.validate()
    quantized = after.copy() if summary and is_quantized_form(before, after) else None
    original = before.copy() if quantized else before
    if quantized:
        bypass_quantization(before, after)
    a, b = before.index.main, after.index.main
    differ = Differ(Alignment())
    changes = [
        *_entries("model", _header(before), _header(after)),
        *_ports("input", *([port for port in scope.input_ports if port.tensor.is_fed] for scope in (a, b))),
        *_ports("output", a.output_ports, b.output_ports),
        *differ.scopes(a, b),
        *_functions(before, after),
        *differ.renamings(),
    ]
    return list(summarize(original, quantized, changes)) if quantized else changes


def _entries(
    kind: Literal["model", "input", "output"], old: Mapping[str, str], new: Mapping[str, str]
) -> Iterator[Change]:
    """Yield the entries that were added, removed or changed between two mappings of name to description."""
    for name in {**old, **new}:
        subject = f"the {name}" if kind == "model" else f"the {kind} {name!r}"
        if name not in old:
            yield Change(kind, "added", name, f"{subject} is new: {new[name]}")
        elif name not in new:
            yield Change(kind, "removed", name, f"{subject} is gone")
        elif old[name] != new[name]:
            yield Change(kind, "changed", name, f"{subject} is {new[name]}, was {old[name]}")


def _header(graph: Graph) -> dict[str, str]:
    return {
        "IR version": str(graph.header.ir_version),
        **{f"opset of {domain or 'ai.onnx'}": str(version) for domain, version in graph.opsets.items()},
        **{f"metadata entry {entry.key!r}": repr(entry.value) for entry in graph.header.metadata_props},
    }


def _ports(kind: Literal["input", "output"], old: list[Port], new: list[Port]) -> Iterator[Change]:
    before, after = ({p.tensor.name: _port_text(p, kind == "input") for p in ports} for ports in (old, new))
    yield from _entries(kind, before, after)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield Change(kind, "changed", "", f"the {kind}s are in another order")


def _port_text(port: Port, is_input: bool) -> str:
    kind, shape = port.info.type, ""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
        shape = dtypes.shape_text(protos.declared_shape(ValueInfoProto(type=kind)))
    return protos.type_text(port.info) + shape + (" with a default" if is_input and port.tensor.is_stored else "")


def _functions(old: Graph, new: Graph) -> Iterator[Change]:
    before, after = ({_function_name(f): f for f in graph.header.functions} for graph in (old, new))
    signatures = ({f"function {name}": _signature(f) for name, f in each.items()} for each in (before, after))
    yield from _entries("model", *signatures)
    for name in (name for name in after if name in before):
        bodies = _body(old, before[name]).main, _body(new, after[name]).main
        for change in Differ(Alignment()).scopes(*bodies):
            yield Change(change.kind, change.action, change.name, f"in the function {name}, {change.detail}")


def _function_name(function: FunctionProto) -> str:
    return "::".join(filter(None, (function.domain, function.name, function.overload)))


def _signature(function: FunctionProto) -> str:
    defaults = (" ".join(str(attribute).split()) for attribute in function.attribute_proto)
    opsets = sorted(f"{entry.domain or 'ai.onnx'} {entry.version}" for entry in function.opset_import)
    attributes, inputs = ", ".join([*function.attribute, *defaults]), ", ".join(function.input)
    return f"<{attributes}> ({inputs}) => ({', '.join(function.output)}) on {', '.join(opsets)}"


def _body(graph: Graph, function: FunctionProto) -> Index:
    """Index a function's body as a graph, so that it can be compared like one."""
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (function.input, function.output))
    body = GraphProto(node=function.node, input=inputs, output=outputs)
    for node in protos.walk_nodes(body.node):
        if node.op_type == "Constant" and any(attribute.ref_attr_name for attribute in node.attribute):
            node.domain = function.domain  # its value comes from the caller, so it must not count as a weight
    return build_index(ModelProto(ir_version=8, opset_import=function.opset_import, graph=body), graph.weights)
