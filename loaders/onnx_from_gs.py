"""`OnnxFromGs`: convert an onnx-graphsurgeon graph to a model."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class OnnxFromGs(Transform):
    """Convert an onnx-graphsurgeon `gs.Graph` to an ONNX model.

    If the graph came from `GsFromOnnx`, this step restores what onnx-graphsurgeon drops: metadata, doc strings, the IR
    version and inputs that have a default value.
    """

    def transform(self, graph: Graph) -> None:
        """Do nothing: every `Transform` already converts a `gs.Graph` when it takes its input."""


onnx_from_gs = immediate(OnnxFromGs)
