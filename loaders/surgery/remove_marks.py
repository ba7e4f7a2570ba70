"""`RemoveMarks`: remove the `Mark` nodes of an exported model."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.surgery.mark_nodes import find_marks, strip_marks


@dataclass(frozen=True)
class RemoveMarks(CheckedTransform):
    """Remove the `Mark` nodes that `@mark` added during a PyTorch export, so that the model can run."""

    def transform(self, graph: Graph) -> None:
        marks = find_marks(graph)
        strip_marks(graph, marks)
        graph.notes.append(f"removed {len(marks)} marks")


remove_marks = immediate(RemoveMarks)
