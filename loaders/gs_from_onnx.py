"""`GsFromOnnx`: convert a model to an onnx-graphsurgeon graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxchain.loaders.base import ModelLoader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io import to_surgeon


@dataclass(frozen=True)
class GsFromOnnx(ModelLoader[Any]):
    """Convert a model to an onnx-graphsurgeon `gs.Graph` for manual editing. This loads all weights into memory."""

    model: ModelSource
    """The model to convert."""

    def load(self, upstream: Upstream) -> Any:
        return to_surgeon(upstream.graph(self.model))


gs_from_onnx = immediate(GsFromOnnx)
