"""The error of each column against its own size, so that large columns, such as boxes, cannot hide small ones."""

from __future__ import annotations

import math

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

MIN_ROWS = 8
"""A column with fewer values may be small by chance."""
_WIDE = 16
"""So many columns are features of one kind. Fewer may each have a unit of their own."""
_LOST = 0.5
"""A column with this relative error says little about the reference's, whatever has caused that."""
_SIZABLE = 0.1
"""Values of this size can be scores or logits, however large the other columns are."""


def worst_column(reference: Array, candidate: Array, limit: float) -> tuple[float, str] | None:
    """Return the largest relative L2 error of a column and where it is, or None if the columns are too short.

    Columns run along the last axis, and for three or more axes also along the second, where images have channels.
    `limit` is the allowed error of the whole output, which says how small a column can be and still mean something.
    """
    found = []
    for axis in dict.fromkeys([reference.ndim - 1, 1]) if reference.ndim > 1 else ():
        width = reference.shape[axis]
        if width > 1 and reference.size >= width * MIN_ROWS:
            shape = math.prod(reference.shape[:axis]), width, -1
            errors = _column_errors(reference.reshape(shape), candidate.reshape(shape), limit)
            where = f"column {errors.argmax()}" if axis == reference.ndim - 1 else f"channel {errors.argmax()}"
            found.append((float(errors.max()), where))
    return max(found, default=None)


def _column_errors(a: Array, b: Array, limit: float) -> Array:
    with np.errstate(all="ignore"):
        size, other, error = (np.sqrt(np.einsum("ijk,ijk->j", x, x, dtype=float) / x[:, 0].size) for x in (a, b, a - b))
        top = float(size.max())
        # A column of both signs may be small because larger terms cancel, and then it carries their rounding errors.
        # Scores, which are positive throughout, are as exact as their own size, down to where the precision ends.
        signed_floor = float(np.median(size)) if size.size >= _WIDE else top / 50
        is_lost = (error > _LOST * size) & (size > _SIZABLE * min(top, 1)) & (size.size < _WIDE)
        floor = np.where((a.min(axis=(0, 2)) > 0) | is_lost, 0, signed_floor)
        floor = np.maximum(floor, max(max(limit / 50, 1e-4) * min(top, 1), top * 1e-7))
        return np.asarray(np.nan_to_num(error / np.maximum(np.maximum(size, other), floor), posinf=0))
