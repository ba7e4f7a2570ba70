"""Inlining a model's local functions, with ONNX's inliner."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, inliner

from onnxchain.errors import StepError, one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.schemas import find_schema


def inline_calls(model: ModelProto) -> ModelProto:
    """Return the model with each call of a local function replaced by its body. Do not use `model` afterwards."""
    _rename_overloads(model)
    for function in model.functions:
        _align_opsets(function, model)
    # ONNX's inliner ignores the defaults of attributes, so they are added to each call first. Which defaults a nested
    # call needs is known only once its caller is inlined, so each round inlines one level.
    while remaining := len(model.functions):
        _add_default_attributes(model)
        try:
            model = inliner.inline_selected_functions(model, _outermost_functions(model))
        except Exception as error:
            raise StepError(f"cannot inline the model's local functions: {one_line(error)}") from error
        if len(model.functions) == remaining:
            name = next(iter(_outermost_functions(model)), ("", model.functions[0].name))[1]
            raise StepError(f"cannot inline the function {name!r}: it has another opset, or calls itself.")
    return model


def _rename_overloads(model: ModelProto) -> None:
    """Give each overload a name of its own, because the inliner selects functions by name alone."""
    for function in (function for function in model.functions if function.overload):
        function.name, function.overload = f"{function.name}:{function.overload}", ""
    for node in (node for node in protos.all_nodes(model) if node.overload):
        node.op_type, node.overload = f"{node.op_type}:{node.overload}", ""


def _align_opsets(function: FunctionProto, model: ModelProto) -> None:
    """Import the function's domains into the model, and use the model's opset versions where no op changes by it."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        if entry.domain not in versions:
            model.opset_import.append(entry)
            continue
        ops = {node.op_type for node in protos.walk_nodes(function.node) if node.domain == entry.domain}
        pairs = ([find_schema(op, v, entry.domain) for v in (entry.version, versions[entry.domain])] for op in ops)
        if all(own and other and own.since_version == other.since_version for own, other in pairs):
            entry.version = versions[entry.domain]


def _add_default_attributes(model: ModelProto) -> None:
    """Add to each function call in the graph the default values of the attributes that it omits."""
    defaults = {(f.domain, f.name): f.attribute_proto for f in model.functions}
    for node in list(protos.walk_nodes(model.graph.node)):
        given = {attribute.name for attribute in node.attribute}
        missing = [a for a in defaults.get((node.domain, node.op_type), ()) if a.name not in given]
        node.attribute.extend(missing)


def _outermost_functions(model: ModelProto) -> list[tuple[str, str]]:
    """Return the domain and name of each function that no function calls."""
    called = {(node.domain, node.op_type) for f in model.functions for node in protos.walk_nodes(f.node)}
    return [(f.domain, f.name) for f in model.functions if (f.domain, f.name) not in called]
