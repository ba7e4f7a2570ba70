"""`OnnxFromGs`: convert an onnx-graphsurgeon graph to a model."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class OnnxFromGs(Transform):
    """Make a model from a `gs.Graph`.

    If `GsFromOnnx` made the graph, the model gets back what onnx-graphsurgeon drops: metadata, doc strings, the IR
    version and inputs that have a default.
    """

    def transform(self, graph: Graph) -> None:
        """Every step takes a `gs.Graph` in this way, so there is nothing more to do."""


onnx_from_gs = immediate(OnnxFromGs)
