"""`SetMetadata`: set a model's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, protos


@dataclass(frozen=True)
class SetMetadata(Transform):
    """Set a model's metadata. Fields that are not given keep their values."""

    metadata: Mapping[str, str | None] | None = None
    """Entries to set in `metadata_props`. A value of None removes the entry."""
    doc_string: str | None = None
    """The model's description."""
    producer_name: str | None = None
    """The name of the tool that produced the model."""
    producer_version: str | None = None
    """The version of the tool that produced the model."""
    model_version: int | None = None
    """The version number of the model itself."""
    domain: str | None = None
    """The model's namespace, such as `com.example`."""

    def transform(self, graph: Graph) -> None:
        model = graph.header
        for field in ("doc_string", "producer_name", "producer_version", "model_version", "domain"):
            if (value := getattr(self, field)) is not None:
                setattr(model, field, value)
        if self.metadata:
            protos.update_metadata(model, self.metadata)


set_metadata = immediate(SetMetadata)
