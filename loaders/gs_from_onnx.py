"""Steps to and from onnx-graphsurgeon."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from onnxchain.loaders.base import Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io import to_surgeon


@dataclass(frozen=True)
class GsFromOnnx(Loader[Any]):
    """Make a `gs.Graph` for surgery of your own. It holds all weights in memory."""

    continues_model: ClassVar[bool] = True

    model: ModelSource
    """The model."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Any:
        return to_surgeon(upstream.graph(self.model))


gs_from_onnx = immediate(GsFromOnnx)
