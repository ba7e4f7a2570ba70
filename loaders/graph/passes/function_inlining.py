"""Inlining of a model's local functions."""

from __future__ import annotations

from onnxchain.errors import StepError, counted
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import inline_calls
from onnxchain.loaders.graph.passes.function_editing import function_bodies, takes_attributes
from onnxchain.loaders.graph.passes.opsets.conversion import changes_form, convert_graph


def inline_functions(graph: Graph) -> None:
    """Replace each call to a local function with its body, for steps that must treat each call separately."""
    if not (count := len(graph.header.functions)):
        return
    versions = [e.version for function in graph.header.functions for e in function.opset_import if not e.domain]
    opset = graph.opsets.get("") or max(versions, default=0)
    for body in function_bodies(graph) if set(versions) - {opset} else ():
        own = body.opsets.get("", opset)
        for node in filter(takes_attributes, body.nodes()):
            if node.domain.endswith(":") and changes_form(node.op_type, own, opset):
                raise StepError(
                    f"cannot inline the function {body.header.graph.name!r}: its {node} has opset {own}, and takes "
                    f"attributes from the caller, so it cannot be converted to the model's opset {opset}."
                )
        convert_graph(body, opset)
    graph.adopt(inline_calls(graph.skeleton()))
    graph.notes.append(f"inlined {counted(count, 'local function')}")
