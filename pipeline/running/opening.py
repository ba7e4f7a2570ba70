"""Opening a model that the user named by its path."""

from __future__ import annotations

from onnxchain.errors import InputError, OnnxchainError
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.passes.checker import require_sound


def open_source(evaluation: Evaluation, source: object, name: object) -> Graph:
    """One of an evaluation's targets. If it is no usable model, the error names the file and no step."""
    try:
        graph = evaluation.graph(source)
    except OnnxchainError as error:
        error.step = None
        raise
    try:
        require_sound(graph)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return graph
