"""Steps that change names and descriptions, and nothing that is computed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnx import helper

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import editing
from onnxchain.loaders.graph.errors import InputError, nearest
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.graph.validation import require_sound


@dataclass(frozen=True)
class RenameTensors(Transform):
    """Rename tensors, wherever they are defined or read. A check pairs by name, so rename after `Verify`."""

    names: Mapping[str, str]
    """Old name to new name. All change at once, so two can be swapped."""

    def transform(self, graph: Graph) -> None:
        require_sound(graph)
        by_name: dict[str, list[Tensor]] = {}
        for scope in graph.index.main.walk():
            for tensor in filter(lambda tensor: tensor.is_defined, scope.tensors.values()):
                by_name.setdefault(tensor.name, []).append(tensor)
        taken = set(by_name).difference(self.names)
        for old, new in self.names.items():
            if old not in by_name:
                raise InputError(f"unknown tensor {old!r}.{nearest(old, by_name)}")
            if not new or new in taken:
                raise InputError(f"cannot rename {old!r} to {new!r}: that name is {'taken' if new else 'empty'}.")
            taken.add(new)
        graph.index.names.update(taken)
        for tensor in (tensor for old in self.names for tensor in by_name[old]):
            editing.rename(tensor, graph.index.fresh_name("renaming"))
        for old, new in self.names.items():
            for tensor in by_name[old]:
                editing.rename(tensor, new)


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


rename_tensors = immediate(RenameTensors)
set_metadata = immediate(SetMetadata)
