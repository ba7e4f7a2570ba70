"""Inlining a model's local functions, with ONNX's inliner."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, inliner

from onnxchain.errors import StepError, one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.schemas import find_schema


def inline_calls(model: ModelProto) -> ModelProto:
    """The model with each call of a local function replaced by its body. The given message is used up."""
    _rename_overloads(model)
    for function in model.functions:
        _share_opsets(function, model)
    # ONNX's inliner ignores the defaults of attributes. Which of them apply shows only once a call is in the graph.
    while left := len(model.functions):
        _spell_out_defaults(model)
        try:
            model = inliner.inline_selected_functions(model, _outermost(model))
        except Exception as error:
            raise StepError(f"cannot inline the model's local functions: {one_line(error)}") from error
        if len(model.functions) == left:
            name = next(iter(_outermost(model)), ("", model.functions[0].name))[1]
            raise StepError(f"cannot inline the function {name!r}: it has another opset, or calls itself.")
    return model


def _rename_overloads(model: ModelProto) -> None:
    """The inliner selects functions by their names alone."""
    for function in (function for function in model.functions if function.overload):
        function.name, function.overload = f"{function.name}:{function.overload}", ""
    for node in (node for node in protos.all_nodes(model) if node.overload):
        node.op_type, node.overload = f"{node.op_type}:{node.overload}", ""


def _share_opsets(function: FunctionProto, model: ModelProto) -> None:
    """The model gets the domains that it lacks, and the function the model's versions where they mean the same."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        if entry.domain not in versions:
            model.opset_import.append(entry)
            continue
        ops = {node.op_type for node in protos.walk_nodes(function.node) if node.domain == entry.domain}
        pairs = ([find_schema(op, v, entry.domain) for v in (entry.version, versions[entry.domain])] for op in ops)
        if all(own and other and own.since_version == other.since_version for own, other in pairs):
            entry.version = versions[entry.domain]


def _spell_out_defaults(model: ModelProto) -> None:
    defaults = {(f.domain, f.name): f.attribute_proto for f in model.functions}
    for node in list(protos.walk_nodes(model.graph.node)):
        given = {attribute.name for attribute in node.attribute}
        missing = [a for a in defaults.get((node.domain, node.op_type), ()) if a.name not in given]
        node.attribute.extend(missing)


def _outermost(model: ModelProto) -> list[tuple[str, str]]:
    """The functions that no function calls."""
    called = {(node.domain, node.op_type) for f in model.functions for node in protos.walk_nodes(f.node)}
    return [(f.domain, f.name) for f in model.functions if (f.domain, f.name) not in called]
