"""Inlining of a model's local functions."""

from __future__ import annotations

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import inline_calls


def inline_functions(graph: Graph) -> None:
    """Replace each call to a local function with its body, for steps that must treat each call separately."""
    if count := len(graph.header.functions):
        graph.adopt(inline_calls(graph.skeleton()))
        graph.notes.append(f"inlined {count} local function{'s' * (count > 1)}")
