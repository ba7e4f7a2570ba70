"""The content hash of a model."""

from __future__ import annotations

import hashlib

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io import serialization


def graph_fingerprint(graph: Graph) -> str:
    """The SHA-256 of the model as one file would hold it. Every weight counts, and no path or time does."""
    skeleton = graph.skeleton()
    graph.weights.require_present(skeleton)
    digest = hashlib.sha256()
    for part in serialization.iter_bytes(serialization.serialize(skeleton, graph.weights)):
        digest.update(part)
    return digest.hexdigest()
