"""`InferShapes`: run shape inference, and record the result in the model."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from onnxchain.errors import StepError, listed
from onnxchain.loaders.base import CheckedTransform, FilePath, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, declare_all
from onnxchain.loaders.graph.io import open_external_data
from onnxchain.loaders.graph.passes import inline_invalid_branches, type_conflict
from onnxchain.loaders.sources import open_model


@dataclass(frozen=True)
class InferShapes(CheckedTransform):
    """Infer the type and shape of every tensor, and record them in the model.

    Dynamic dimensions get symbolic expressions such as `2*batch`. Inference works on models above 2 GB, in subgraphs,
    and through ONNX Runtime's contrib ops. Declared shapes that are out of date are corrected.
    """

    error_ok: bool | None = None
    """If False, fail when the model's types or shapes are inconsistent."""
    external_data_dir: FilePath | None = None
    """The folder that holds the model's external data, if that data has not been opened yet."""
    save_to_disk_threshold_bytes: int | None = None
    """Has no effect: the weights stay on disk during inference."""
    allow_onnxruntime: bool | None = None
    """If False, do not use ONNX Runtime to infer the outputs of its contrib ops."""

    def load(self, upstream: Upstream) -> Graph:
        folder = Path(self.external_data_dir).expanduser() if self.external_data_dir else None
        source = upstream.peek(self.model)
        is_path = isinstance(source, str | os.PathLike)
        graph = open_model(source, folder) if is_path and folder else upstream.graph(self.model)  # type: ignore[arg-type]
        if folder:
            open_external_data(graph, folder)
        self._apply(graph)
        return graph

    def transform(self, graph: Graph) -> None:
        graph.validate()
        assumptions = replace(TRUST_DECLARATIONS, ask_runtime=self.allow_onnxruntime is not False)
        unknown = declare_all(Analysis(graph.index, assumptions))
        if inline_invalid_branches(graph):
            unknown = declare_all(Analysis(graph.index, assumptions))
        if self.error_ok is False and (conflict := type_conflict(graph)):
            raise StepError(f"the model's types or shapes do not fit together: {conflict}")
        if unknown:
            names = listed((tensor.name for tensor in unknown), 3)
            graph.notes.append(f"found no shape for {names}, starting at {unknown[0].producer}")


infer_shapes = immediate(InferShapes)
