"""Which outputs are class scores, going by their names, their shapes and the nodes that compute them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.values import as_table
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.ir import Node, stored_value

_SCORES_NAME = re.compile(r"logit|prob|softmax", re.IGNORECASE)
_MAYBE_SCORES_NAME = re.compile(r"score|class|pred", re.IGNORECASE)
_FEATURES_NAME = re.compile(r"embed|hidden|feat|pool|box|state|latent|attention|present|^attn", re.IGNORECASE)
_KEEPS_MEANING = {"Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze"}
_HEADS = {"Gemm", "MatMul", "GlobalAveragePool", "MatMulNBits", "FusedGemm", "QGemm", "MatMulInteger"}


@dataclass(frozen=True)
class ClassScores:
    """How an output holds class scores."""

    axis: int = -1
    is_certain: bool = True
    """False for the last layer of a model that could as well be a regression."""


def could_be_scores(value: Any) -> bool:
    """Return whether a value has the form of class scores: floats, with two or more along the last axis."""
    is_tensor = isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and value.ndim > 0
    return (is_tensor and value.shape[-1] > 1) or as_table(value) is not None


def is_named_like_features(name: str) -> bool:
    return bool(_FEATURES_NAME.search(name)) and not _SCORES_NAME.search(name)


def class_scores(graph: Graph, name: str, value: Any, outputs: Collection[str]) -> ClassScores | None:
    """Return how an output holds class scores, or None if nothing says that it does. `value` is from one run."""
    if not could_be_scores(value) or is_named_like_features(name):
        return None
    if isinstance(value, list):
        return ClassScores()
    node = _last_layer(graph, name)
    if node is not None and node.op in ("Softmax", "LogSoftmax"):
        axis = node.attribute("axis", -1) if graph.opsets.get("", 0) >= 13 and node.outputs[0].name == name else -1
        return ClassScores(axis % value.ndim - value.ndim)
    if node is not None and node.op == "Sigmoid":
        return None
    if _SCORES_NAME.search(name) or (node is not None and node.op_type.endswith("Classifier")):
        return ClassScores(-3 if value.ndim == 4 else -1) if value.ndim != 4 or value.shape[1] > 1 else None
    has_boxes = any("box" in other.lower() for other in outputs)
    is_head = node is not None and node.op_type in _HEADS
    if value.ndim == 2 and not has_boxes and (is_head or _MAYBE_SCORES_NAME.search(name)):
        return ClassScores(is_certain=False)
    return None


def _last_layer(graph: Graph, name: str) -> Node | None:
    """Return the node that computes a tensor, looking past a bias and past ops that only change its form."""
    tensor = graph.index.main.tensors.get(name)
    node = tensor.producer if tensor is not None else None
    while node is not None and node.inputs:
        computed = [source for source in node.inputs if source and stored_value(source) is None]
        if node.op not in _KEEPS_MEANING and not (node.op == "Add" and len(computed) == 1):
            break
        node = computed[0].producer if computed else None
    return node
