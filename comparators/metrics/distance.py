"""Error metrics between two float arrays: relative L2, absolute error, cosine similarity and a histogram."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

_CHUNK = 1 << 20
_SHORT_ROW = 16
_MIN_FILL = 2.0**13  # the smallest mask value in common use is -10000, plus a logit
_FILL_RATIO = 1e3
_MASK_GAP = 5
"""Masked logits exceed all other values in magnitude by at least this many powers of two."""
ERROR_BINS = ("0", *(f"1e{power}" for power in range(-9, 4)), "inf")
"""The upper bound of each bin of the error histogram."""


@dataclass(frozen=True)
class Distance:
    """The error metrics between two matrices."""

    rel_l2: float
    worst_row: float
    row: int
    """The index of the row with the largest relative L2 error."""
    max_abs: float
    cosine: float


def distance(reference: Array, candidate: Array, typical: float = 0.0) -> Distance:
    """Compute the error metrics between two non-empty matrices of finite floats.

    If the reference's values are smaller than the `typical` ones of other feeds, errors are relative to those.
    """
    filled = _fills(reference)
    if filled is None:
        return _distance(reference, candidate, typical)
    # A fill value such as the -1e9 that masks logits would swamp every other error, so measure it separately.
    rest = distance(np.where(filled, 0, reference), np.where(filled, 0, candidate))
    of_fills = _distance(reference[filled][:, None], candidate[filled][:, None])
    worst = {key: max(getattr(rest, key), getattr(of_fills, key)) for key in ("rel_l2", "worst_row", "max_abs")}
    return replace(rest, **worst, cosine=min(rest.cosine, of_fills.cosine))


def error_histogram(reference: Array, candidate: Array) -> Counter[str]:
    """Count the absolute errors between two flat float arrays that fall in each of the `ERROR_BINS`."""
    counts: Counter[str] = Counter()
    for start in range(0, reference.size, _CHUNK):
        a, b = reference[start : start + _CHUNK], candidate[start : start + _CHUNK]
        with np.errstate(all="ignore"):
            gap = np.abs(a - b)
        if not np.isfinite(gap.max()):
            gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
        below = 0
        for bound in ERROR_BINS:
            if below < gap.size and (within := int(np.count_nonzero(gap <= float(bound)))) > below:
                counts[bound] += within - below
                below = within
    return counts


def _fills(reference: Array) -> Array | None:
    """Return a boolean mask of the fill values, which dwarf all other values, or None if there are none.

    Negative fill values may vary, since attention masks are summed and added to logits. Positive ones must all be
    equal: large values that vary are real peaks of the data.
    """
    peak = max(float(reference.min()), float(reference.max()), key=abs)
    if abs(peak) < _MIN_FILL:
        return None
    if peak < 0:
        blocks = (reference[rows, columns] for rows, columns in _blocks(*reference.shape))
        powers = sorted({int(power) for block in blocks for power in np.unique(np.frexp(block[block != 0])[1])})
        least = max(
            (2.0 ** (high - 1) for low, high in itertools.pairwise(powers) if high - low >= _MASK_GAP), default=0
        )
        return np.asarray(reference <= -least) if least >= _MIN_FILL and reference.max() < least else None
    others = float(np.abs(reference, where=reference != peak, out=np.zeros_like(reference)).max())
    return np.asarray(reference == peak) if 0 < others < peak / _FILL_RATIO else None


def _distance(reference: Array, candidate: Array, typical: float = 0.0) -> Distance:
    # Scale the values, so that their squares neither overflow nor underflow in float64.
    scale = max(abs(float(bound)) for array in (reference, candidate) for bound in (array.min(), array.max())) or 1.0
    sums = np.zeros((4, len(reference)))
    max_abs = 0.0
    for rows, columns in _blocks(*reference.shape):
        a, b = (array[rows, columns].astype(np.float64) / scale for array in (reference, candidate))
        gap = a - b
        sums[:, rows] += [np.einsum("ij,ij->i", x, y) for x, y in ((gap, gap), (a, a), (b, b), (a, b))]
        max_abs = max(max_abs, float(np.abs(gap).max()) * scale)
    error, size, other_size, dot = map(float, sums.sum(axis=1))
    if not error:
        return Distance(0.0, 0.0, 0, max_abs, 1.0)
    if size < (least := (typical / scale) ** 2 * reference.size):
        by_row = np.sqrt(sums[0] / np.maximum(sums[1], least / len(reference)))
        return Distance(
            (error / least) ** 0.5, float(by_row.max()), int(by_row.argmax()), max_abs, max(1 - error / least / 2, -1)
        )
    if not size:
        return Distance(np.inf, np.inf, int(sums[0].argmax()), max_abs, 0.0)
    by_row = np.sqrt(sums[0]) / np.maximum(np.sqrt(sums[1]), _row_floor(sums[1], reference.shape[1]))
    cosine = min(dot / size**0.5 / other_size**0.5, 1.0) if other_size else 0.0
    return Distance((error / size) ** 0.5, float(by_row.max()), int(by_row.argmax()), max_abs, cosine)


def _row_floor(squares: Array, width: int) -> float:
    """Return the smallest norm that a row's error is divided by.

    Rounding errors scale with the output as a whole, so a correct row that happens to be near zero would otherwise
    fail. The shorter the rows, the more often that happens.
    """
    typical = float(np.sqrt(np.median(squares[squares > 0])))
    return typical if width < _SHORT_ROW else typical / 10


def _blocks(height: int, width: int) -> Iterator[tuple[slice, slice]]:
    rows = max(_CHUNK // width, 1)
    for top in range(0, height, rows):
        for left in range(0, width, _CHUNK):
            yield slice(top, top + rows), slice(left, left + _CHUNK)


def ordinary_places(reference: Array, keep: Array | None) -> Array | None:
    """Return where an output has values that count: no padding, NaN or fill of masked logits. None means everywhere."""
    values = reference.astype(np.float32, copy=False)
    if keep is None and np.abs(values).max(initial=0) < _MIN_FILL:
        return None
    valid = np.isfinite(values)
    if values.size and (fills := _fills(np.where(valid, values, 0).reshape(1, -1))) is not None:
        valid = valid & ~fills.reshape(values.shape)
    return np.asarray(valid if keep is None else valid & keep.reshape(keep.shape + (1,) * (values.ndim - keep.ndim)))


def quick_error(reference: Any, candidate: Any, keep: Array | None) -> float:
    """Return the relative L2 error of two tensors, which is good enough to order feeds by. It is 0 for other values."""
    if not (isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray)) or reference.dtype.kind in "Oc":
        return 0.0
    if reference.shape != candidate.shape or candidate.dtype.kind in "Oc":
        return np.inf
    valid = ordinary_places(reference, keep)
    a, b = ((x if valid is None else x[valid]).astype(np.float32, copy=False) for x in (reference, candidate))
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm((a - b).ravel()) / (np.linalg.norm(a.ravel()) or 1))
    return np.inf if np.isnan(error) else error
