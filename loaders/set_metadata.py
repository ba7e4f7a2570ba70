"""Steps that change names and descriptions, and nothing that is computed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnx import helper

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class SetMetadata(Transform):
    """Set what a model says about itself. What is not given stays."""

    metadata: Mapping[str, str | None] | None = None
    """Entries of `metadata_props`. None removes one."""
    doc_string: str | None = None
    """The model's description."""
    producer_name: str | None = None
    """The tool that made it."""
    producer_version: str | None = None
    """That tool's version."""
    model_version: int | None = None
    """The model's own version."""
    domain: str | None = None
    """Its namespace, such as `com.example`."""

    def transform(self, graph: Graph) -> None:
        model = graph.header
        for field in ("doc_string", "producer_name", "producer_version", "model_version", "domain"):
            if (value := getattr(self, field)) is not None:
                setattr(model, field, value)
        if self.metadata:
            entries = {**{entry.key: entry.value for entry in model.metadata_props}, **self.metadata}
            helper.set_model_props(model, {key: str(value) for key, value in entries.items() if value is not None})


set_metadata = immediate(SetMetadata)
