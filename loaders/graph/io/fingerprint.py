"""The content hash of a model."""

from __future__ import annotations

import hashlib

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io import serialization


def graph_fingerprint(graph: Graph) -> str:
    """Return the SHA-256 of the model serialized as one file. It covers every weight, but no path or timestamp."""
    skeleton = graph.skeleton()
    graph.weights.require_present(skeleton)
    digest = hashlib.sha256()
    for part in serialization.iter_bytes(serialization.serialize(skeleton, graph.weights)):
        digest.update(part)
    return digest.hexdigest()
