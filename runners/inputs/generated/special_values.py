"""The values that a model treats specially: the categories of its encoders, and constants that it compares with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, op_traits
from onnxchain.runners.inputs.generated.value_sources import find_source

Categories = dict[tuple[str, int | None], list[Any]]
"""The categories of each input, or of one column of it."""

_CATEGORY_ATTRIBUTES = {
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "keys_tensor", "classes_strings"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_MAX_THRESHOLD = 1e4
"""A comparison with a larger number guards against overflow, and values beyond it are no valid input."""


@dataclass(frozen=True)
class Threshold:
    """A value of an input at which a comparison changes its result."""

    input: str
    column: int | None
    value: float
    is_exact: bool
    """Whether the comparison tests for equality."""
    is_reduced: bool
    """Whether the maximum, minimum or mean of the input is compared, and not each value."""


def find_categories(analysis: Analysis) -> Categories:
    """Return the keys of the encoders and vocabularies that read each input, and the strings it is compared with."""
    found: Categories = {}
    for node in analysis.index.nodes():
        for position, values in _categories_of(analysis, node):
            source = find_source(analysis, node.inputs[position])
            if source is not None and (source.scale, source.offset, source.is_reduced) == (1, 0, False):
                known = found.get((source.input, source.column), [])
                found[source.input, source.column] = list(dict.fromkeys([*known, *values]))
    return found


def find_thresholds(analysis: Analysis) -> list[Threshold]:
    """Return the thresholds of all comparisons and Clips between an input's values and a small constant."""
    found = []
    for node in analysis.index.nodes():
        operands = [(0, 1), (0, 2)] if node.op == "Clip" else [(0, 1), (1, 0)]
        if node.op not in (*op_traits.COMPARISONS, "Clip"):
            continue
        for data, limit in (pair for pair in operands if max(pair) < len(node.inputs)):
            info = analysis[node.inputs[limit]]
            if not info.constant or info.value is None or info.value.dtype.kind in "Ob":
                continue
            is_per_column = info.value.size > 1 and info.value.size == info.value.shape[-1]
            for column, number in enumerate(info.value.ravel().astype(float)):
                source = find_source(analysis, node.inputs[data], column if is_per_column else None)
                if source is not None and abs(value := source.input_value(number)) <= _MAX_THRESHOLD * (
                    100 if info.value.dtype.kind in "iu" else 1
                ):
                    found.append(Threshold(source.input, source.column, value, node.op == "Equal", source.is_reduced))
    return list(dict.fromkeys(found))


def _categories_of(analysis: Analysis, node: Node) -> Iterator[tuple[int, list[Any]]]:
    """Yield (input position, categories) if the node looks its input up among some keys."""
    if node.op == "Equal":
        for position, tensor in enumerate(node.inputs):
            if (value := analysis[tensor].value) is not None and analysis[tensor].constant and value.dtype.kind == "O":
                yield 1 - position, value.ravel().tolist()
    elif node.op_type in _CATEGORY_ATTRIBUTES and node.domain in ("", "ai.onnx.ml"):
        takes_text = analysis[node.inputs[0]].dtype == TensorProto.STRING
        for name in (name for name in _CATEGORY_ATTRIBUTES[node.op_type] if name in node.attrs):
            keys = node.attrs[name]
            keys = keys.ravel().tolist() if isinstance(keys, np.ndarray) else keys
            if values := [key for key in keys if isinstance(key, str) == takes_text and key == key]:
                yield 0, values
