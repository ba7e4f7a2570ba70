"""How far apart two arrays of finite floats are."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

_CHUNK = 1 << 20
_SHORT_ROW = 16
_MIN_FILL = 2.0**13  # the mildest mask in use is -10000, with a logit added
_FILL_RATIO = 1e3
_MASK_GAP = 5
"""The powers of two by which masked logits exceed the others."""
ERROR_BINS = ("0", *(f"1e{power}" for power in range(-9, 4)), "inf")
"""The upper bound of each."""


@dataclass(frozen=True)
class Distance:
    rel_l2: float
    worst_row: float
    row: int
    """The place of the worst row."""
    max_abs: float
    cosine: float


def distance(reference: Array, candidate: Array) -> Distance:
    """The distance between two matrices with at least one element."""
    filled = _fills(reference)
    if filled is None:
        return _distance(reference, candidate)
    # Beside a fill value such as -1e9, which masks logits, every other error would vanish.
    rest = distance(np.where(filled, 0, reference), np.where(filled, 0, candidate))
    apart = _distance(reference[filled][:, None], candidate[filled][:, None])
    return Distance(
        max(rest.rel_l2, apart.rel_l2),
        max(rest.worst_row, apart.worst_row),
        rest.row,
        max(rest.max_abs, apart.max_abs),
        min(rest.cosine, apart.cosine),
    )


def error_histogram(reference: Array, candidate: Array) -> Counter[str]:
    """How many absolute errors between two flat arrays of floats fall in each of the `ERROR_BINS`."""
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
    """The places of the largest values, if they dwarf all others.

    Negative ones may differ, since masks are added up and added to logits. Others that differ are peaks of the data.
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


def _distance(reference: Array, candidate: Array) -> Distance:
    # Scaled, so that the squares of doubles neither overflow nor vanish.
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
    if not size:
        return Distance(np.inf, np.inf, int(sums[0].argmax()), max_abs, 0.0)
    by_row = np.sqrt(sums[0]) / np.maximum(np.sqrt(sums[1]), _row_floor(sums[1], reference.shape[1]))
    cosine = min(dot / size**0.5 / other_size**0.5, 1.0) if other_size else 0.0
    return Distance((error / size) ** 0.5, float(by_row.max()), int(by_row.argmax()), max_abs, cosine)


def _row_floor(squares: Array, width: int) -> float:
    """The least norm that a row's error is measured against.

    Rounding errors follow the size of the output as a whole, so a row that is near zero by chance would fail for
    no fault. The shorter the rows, the more often that happens.
    """
    typical = float(np.sqrt(np.median(squares[squares > 0])))
    return typical if width < _SHORT_ROW else typical / 10


def _blocks(height: int, width: int) -> Iterator[tuple[slice, slice]]:
    rows = max(_CHUNK // width, 1)
    for top in range(0, height, rows):
        for left in range(0, width, _CHUNK):
            yield slice(top, top + rows), slice(left, left + _CHUNK)
