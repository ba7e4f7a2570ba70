"""Steps to and from onnx-graphsurgeon."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from onnxchain.loaders.base import Loader, ModelSource, Transform, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io.graphsurgeon import to_surgeon


@dataclass(frozen=True)
class GsFromOnnx(Loader[Any]):
    """Make a `gs.Graph` for surgery of your own. It holds all weights in memory."""

    _continues: ClassVar[bool] = True

    model: ModelSource
    """The model."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Any:
        return to_surgeon(upstream.graph(self.model))


@dataclass(frozen=True)
class OnnxFromGs(Transform):
    """Make a model from a `gs.Graph`.

    If `GsFromOnnx` made the graph, the model gets back what onnx-graphsurgeon drops: metadata, doc strings, the IR
    version and inputs that have a default.
    """

    def transform(self, graph: Graph) -> None:
        """Every step takes a `gs.Graph` in this way, so there is nothing more to do."""


gs_from_onnx = immediate(GsFromOnnx)
onnx_from_gs = immediate(OnnxFromGs)
