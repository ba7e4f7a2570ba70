"""`Compose`: join two models into one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxchain.loaders.base import ModelSource, Transform, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import Wiring, append_model, plan_wiring


@dataclass(frozen=True)
class Compose(Transform):
    """Feed this model's outputs to another model's inputs, and return the two as one.

    Outputs and inputs that are not connected stay. An input that both models have under one name is shared, unless the
    other model tells its length apart from that of what it is fed. A size that the other model fixes stays fixed. The
    model with the lower opset is converted to the higher one.
    """

    other: ModelSource
    """The model that comes second."""
    connect: Mapping[str, str | Sequence[str]] | None = None
    """A mapping from this model's outputs to one or several inputs of `other`. By default, equal names are
    connected, or else the only output to the only input. An empty mapping puts the two models side by side."""
    prefix: str | None = None
    """Text to put before the names of `other`'s tensors and nodes. Without it, only inner names that clash change."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model, self.other)

    def load(self, upstream: Upstream) -> Graph:
        graph, other = upstream.graph(self.model), upstream.graph(self.other)
        for each in graph, other:
            each.validate()
        append_model(graph, other, self.wiring(graph, other))
        graph.notes += other.notes
        return graph

    def wiring(self, graph: Graph, other: Graph) -> Wiring:
        return plan_wiring(graph, other, self.connect, self.prefix or "")


compose = immediate(Compose)
