"""How big a model is."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.model import Graph


@dataclass(frozen=True)
class Size:
    nodes: int
    """With those of subgraphs and functions."""
    bytes: int
    """With external data. It is off by a few dozen bytes for each weight."""


def measure(graph: Graph) -> Size:
    model = graph.snapshot()
    weights = filter(None, (graph.weights.find(tensor) for tensor, _ in protos.all_tensors(model)))
    nodes = sum(1 for _ in protos.all_nodes(model))
    return Size(nodes, model.ByteSize() + sum(weight.span.length for weight in weights))
