"""An open model with its content hash, as passed between the cache and the code that runs configs."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.graph import Graph


@dataclass(frozen=True)
class LoadedModel:
    """A graph and, if the cache is in use, its digest."""

    graph: Graph
    digest: str | None = None
    """The hash of the model's content, which identifies it in cache keys."""
