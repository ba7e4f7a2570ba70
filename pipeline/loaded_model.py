"""An open model with its content hash, as passed between the cache and the code that runs configs."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import dimension_names, model_inputs


@dataclass(frozen=True)
class LoadedModel:
    """A graph and, if the cache is in use, its digest."""

    graph: Graph
    digest: str | None = None
    """The hash of the model's content, which identifies it in cache keys."""


def input_names(graph: Graph) -> frozenset[str]:
    """Return the names of a model's inputs and of their dynamic dimensions."""
    inputs = model_inputs(graph)
    return frozenset({*inputs, *dimension_names(spec.shape for spec in inputs.values())})
