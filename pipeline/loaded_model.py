"""A model as the cache and the execution pass it around."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import model_inputs
from onnxchain.runners.inputs.sizes import dimension_names


@dataclass(frozen=True)
class LoadedModel:
    graph: Graph
    digest: str | None = None
    """The hash by which the cache knows the model's content."""


def input_names(graph: Graph) -> frozenset[str]:
    """The names of the inputs and of their dimensions."""
    inputs = model_inputs(graph)
    return frozenset({*inputs, *dimension_names(spec.shape for spec in inputs.values())})
