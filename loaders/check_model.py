"""The step that refuses an invalid model."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.errors import InputError
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import checker_error, type_conflict


@dataclass(frozen=True)
class CheckModel(Transform):
    """Hand a model on only if it keeps to the standard, as ONNX's checker sees it. It works at any size."""

    full_check: bool | None = None
    """False does not check that types and shapes fit together."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        if complaint := checker_error(graph) or (self.full_check is not False and type_conflict(graph)):
            raise InputError(f"the model is not valid: {complaint}")


check_model = immediate(CheckModel)
