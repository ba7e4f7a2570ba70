"""A model's local functions."""

from __future__ import annotations

from onnx import inliner

from onnxchain.loaders.graph.errors import StepError, one_line
from onnxchain.loaders.graph.model import Graph


def inline_functions(graph: Graph) -> None:
    """Replace each call by the function's body, for a step that has to treat each call by itself."""
    if count := len(graph.header.functions):
        try:
            graph.adopt(inliner.inline_local_functions(graph.skeleton()))
        except Exception as error:
            raise StepError(f"cannot inline the model's local functions: {one_line(error)}") from error
        if graph.header.functions:
            raise StepError(f"cannot inline the function {graph.header.functions[0].name!r}: it has another opset.")
        graph.notes.append(f"inlined {count} local function{'s' * (count > 1)}")
