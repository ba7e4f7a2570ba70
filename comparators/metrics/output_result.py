"""The verdict and the error figures of one output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """One output over all feeds. Each figure is the worst that any feed gave, and None where there is none."""

    verdict: Verdict
    rel_l2: float | None = None
    worst_row: float | None = None
    """The relative L2 error of the worst row."""
    max_abs: float | None = None
    cosine: float | None = None
    tolerance: Tolerance | None = None
    """None for an output that has to be exact."""
    reason: str | None = None
    """Why it did not pass."""
    feed: int | None = None
    """The number of the first feed on which it did not, from 0."""
    histogram: Mapping[str, int] = field(default_factory=dict)
    """How many float values are off by up to each power of ten, over all feeds. NaN for a number counts as `inf`."""
    warnings: tuple[str, ...] = ()
