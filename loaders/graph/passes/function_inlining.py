"""A model's local functions."""

from __future__ import annotations

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import inline_calls


def inline_functions(graph: Graph) -> None:
    """Replace each call by the function's body, for a step that has to treat each call by itself."""
    if count := len(graph.header.functions):
        graph.adopt(inline_calls(graph.skeleton()))
        graph.notes.append(f"inlined {count} local function{'s' * (count > 1)}")
