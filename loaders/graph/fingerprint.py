"""The content hash of a model."""

from __future__ import annotations

import hashlib

from onnxchain.loaders.graph import protos, serializing
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.graph.weights import absent_error


def fingerprint(graph: Graph) -> str:
    """The SHA-256 of the model as one file would hold it. Every weight counts, and no path or time does."""
    skeleton = graph.skeleton()
    for tensor, _ in protos.all_tensors(skeleton):
        if graph.weights.is_absent(tensor):
            raise absent_error(tensor)
    digest = hashlib.sha256()
    for part in serializing.stream(serializing.serialize(skeleton, graph.weights)):
        digest.update(part)
    return digest.hexdigest()
