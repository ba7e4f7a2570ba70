"""`Compose`: join two models into one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxchain.errors import InputError, did_you_mean, listed
from onnxchain.loaders.base import ModelSource, Transform, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import append_model


@dataclass(frozen=True)
class Compose(Transform):
    """Feed this model's outputs to another model's inputs, and return the two as one.

    Outputs and inputs that are not connected stay. An input that both models have under one name is shared. The model
    with the lower opset is converted to the higher one.
    """

    other: ModelSource
    """The model that comes second."""
    connect: Mapping[str, str] | None = None
    """A mapping from this model's outputs to the inputs of `other`. By default, equal names are connected, or else the
    only output to the only input."""
    prefix: str | None = None
    """Text to put before the names of `other`'s tensors and nodes. Without it, only inner names that clash change."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model, self.other)

    def load(self, upstream: Upstream) -> Graph:
        graph, other = upstream.graph(self.model), upstream.graph(self.other)
        for each in graph, other:
            each.validate()
        append_model(graph, other, self._connections(graph, other), self.prefix or "")
        graph.notes += other.notes
        return graph

    def _connections(self, graph: Graph, other: Graph) -> Mapping[str, str]:
        outputs = [tensor.name for tensor in graph.index.main.outputs]
        inputs = [tensor.name for tensor in other.index.main.inputs if tensor.is_fed]
        required = [tensor.name for tensor in other.index.main.inputs if not tensor.is_stored]
        connect = self.connect or {name: name for name in outputs if name in inputs}
        if not connect and len(outputs) == len(required) == 1:
            connect = {outputs[0]: required[0]}
        if not connect:
            raise InputError(
                f"give connect, to lead some of the outputs {listed(outputs)} to the inputs {listed(required)}."
            )
        for output, name in connect.items():
            if output not in outputs:
                raise InputError(f"the first model has no output {output!r}.{did_you_mean(output, outputs)}")
            if name not in inputs:
                raise InputError(f"the other model has no input {name!r}.{did_you_mean(name, inputs)}")
        if len(set(connect.values())) < len(connect):
            raise InputError("connect leads two outputs to one input.")
        return connect


compose = immediate(Compose)
