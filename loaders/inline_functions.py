"""`InlineFunctions`: replace the calls of local functions by their bodies."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, passes


@dataclass(frozen=True)
class InlineFunctions(CheckedTransform):
    """Replace each call of a local function by its body. A function with another opset is converted to the model's."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        if not graph.header.functions:
            graph.notes.append("found no local functions")
        passes.inline_functions(graph)


inline_functions = immediate(InlineFunctions)
