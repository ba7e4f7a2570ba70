"""The verdict and the error metrics of one output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """The result for one output over all feeds. Each metric is the worst of any feed, or None if it does not apply."""

    verdict: Verdict
    rel_l2: float | None = None
    worst_row: float | None = None
    """The relative L2 error of the worst row."""
    max_abs: float | None = None
    cosine: float | None = None
    tolerance: Tolerance | None = None
    """The tolerance that was applied. None for an output that must match exactly."""
    reason: str | None = None
    """Why the output did not pass."""
    feed: int | None = None
    """The index of the first feed on which the output did not pass."""
    histogram: Mapping[str, int] = field(default_factory=dict)
    """The number of float values in each bin of absolute error, over all feeds. A key is the bin's upper bound, such as
    `1e-3`. A NaN in place of a number counts under `inf`."""
    warnings: tuple[str, ...] = ()
