"""`CheckModel`: validate a model with the ONNX checker."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.errors import InputError
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import checker_error, type_conflict


@dataclass(frozen=True)
class CheckModel(Transform):
    """Validate a model with the ONNX checker, and pass it on unchanged. Models above 2 GB are supported."""

    full_check: bool | None = None
    """If False, skip the check that types and shapes are consistent."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        if problem := checker_error(graph) or (self.full_check is not False and type_conflict(graph)):
            raise InputError(f"the model is not valid: {problem}")


check_model = immediate(CheckModel)
