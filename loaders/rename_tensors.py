"""`RenameTensors`: change the names of tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class RenameTensors(Transform):
    """Rename tensors, wherever they are defined or read. A check pairs by name, so rename after `Verify`."""

    names: Mapping[str, str]
    """Old name to new name. All change at once, so two can be swapped."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        graph.rename_tensors(self.names)


rename_tensors = immediate(RenameTensors)
