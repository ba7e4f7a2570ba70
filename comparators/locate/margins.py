"""The margin of a decision: how far the reference's scores were from making the candidate's choice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, op_traits

_STEPS = ("Cast", "Ceil", "Floor", "Round", "Sign")
DECISIONS = op_traits.DECISIONS | set(_STEPS)
"""Ops whose result can jump when their input moves a little."""


def margin(node: Node, inputs: Sequence[Any], expected: Array, actual: Array) -> float | None:
    """Return the widest gap that the candidate's choices have crossed, or None if that cannot be measured.

    `node` and `inputs` are the reference's, and `expected` and `actual` are the two sides' values of its last output.
    """
    if node.op == "NonMaxSuppression":
        return _suppression_margin(node, inputs, expected, actual)
    if expected.shape != actual.shape or not (differs := expected != actual).any():
        return None
    scores = inputs[0].astype(float)
    if node.op in ("ArgMax", "ArgMin", "Hardmax", "TopK"):
        axis = node.attribute("axis", 0 if node.op.startswith("Arg") else -1)
        chosen = [x.argmax(axis) if node.op == "Hardmax" else x for x in (expected, actual)]
        indices = [x if x.ndim == scores.ndim else np.expand_dims(x, axis) for x in chosen]
        a, b = (np.take_along_axis(scores, x, axis) for x in indices)
        return float(np.abs(a - b).max())
    if node.op == "Sign" or (node.op == "Cast" and expected.dtype == bool):
        gaps = scores
    elif node.op in _STEPS:
        # The far edge of the step that the candidate took, so that a jump of several steps has a wide margin.
        edge = np.floor(scores) + 0.5 if node.op == "Round" else np.round(scores)
        gaps = np.abs(scores - edge) + np.abs(expected.astype(float) - actual) - 1
    else:
        gaps = scores - inputs[1]
    return float(np.abs(np.broadcast_to(gaps, differs.shape)[differs]).max())


def _suppression_margin(node: Node, inputs: Sequence[Any], expected: Array, actual: Array) -> float | None:
    """Return the margin of the first box that differs: to the other side's score, or to one of the two thresholds."""
    rows = [list(map(tuple, selected.tolist())) for selected in (expected, actual)]
    first = next((i for i, (a, b) in enumerate(zip(*rows, strict=False)) if a != b), min(map(len, rows)))
    disputed = [row[first] for row in rows if first < len(row)]
    scores = [float(inputs[1][row]) for row in disputed]
    gaps = [abs(scores[0] - scores[1])] if len(scores) == 2 else []
    gaps += (abs(score - limit.item()) for score in scores for limit in inputs[4:5] if limit is not None)
    boxes = inputs[0].astype(float).reshape(*inputs[0].shape[:2], 2, 2)
    if node.attribute("center_point_box"):
        boxes = boxes[:, :, :1] + boxes[:, :, 1:] * [[-0.5], [0.5]]
    low, high = boxes.min(2), boxes.max(2)
    areas = (high - low).prod(-1)
    for batch, label, box in disputed if len(inputs) > 3 and inputs[3] is not None else ():
        kept = [row[2] for row in rows[0][:first] if row[:2] == (batch, label)]
        sides = np.minimum(high[batch, kept], high[batch, box]) - np.maximum(low[batch, kept], low[batch, box])
        shared = sides.clip(0).prod(-1)
        gaps += np.abs(shared / (areas[batch, kept] + areas[batch, box] - shared + 1e-30) - inputs[3].item()).tolist()
    return min(gaps, default=None)
