"""`RenameTensors`: change the names of tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class RenameTensors(Transform):
    """Rename tensors, updating their producers and all their consumers.

    `Verify` follows the new names. Any other check matches the tensors of two models by name.
    """

    names: Mapping[str, str]
    """A mapping from old names to new names. All are applied at once, so two names can be swapped."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        graph.rename_tensors(self.names)


rename_tensors = immediate(RenameTensors)
