"""`GsFromOnnx`: convert a model to an onnx-graphsurgeon graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from onnxchain.loaders.base import Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io import to_surgeon


@dataclass(frozen=True)
class GsFromOnnx(Loader[Any]):
    """Convert a model to an onnx-graphsurgeon `gs.Graph` for manual editing. This loads all weights into memory."""

    continues_model: ClassVar[bool] = True

    model: ModelSource
    """The model to convert."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Any:
        return to_surgeon(upstream.graph(self.model))


gs_from_onnx = immediate(GsFromOnnx)
