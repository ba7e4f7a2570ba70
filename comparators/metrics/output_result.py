"""The verdict and the error metrics of one output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxchain.comparators.metrics.distance import ERROR_BINS
from onnxchain.comparators.metrics.tolerance import TASK_LIMITS, Tolerance
from onnxchain.comparators.verdict import Verdict, worst


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """The result for one output over all feeds. A figure is None if it does not apply.

    The errors up to `worst_column` are the worst of any feed. The task metrics, from `top1` on, are over all feeds
    together, and `Tolerance` describes them.
    """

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
    step: int | None = None
    """If state is fed back, the number of runs on that feed before the one that did not pass."""
    worst_feed: int | None = None
    """The index of the feed with the largest error, if that is not `feed` or a limit over all feeds does not hold."""
    worst_column: float | None = None
    """The relative L2 error of the worst column."""
    top1: float | None = None
    kl: float | None = None
    mean_cosine: float | None = None
    agree: float | None = None
    psnr: float | None = None
    accuracy_drop: float | None = None
    perplexity_ratio: float | None = None
    matched: float | None = None
    """For detections, the share that found a partner on the other side."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """The figures of the user's own metrics, by name."""
    basis: Mapping[str, str] = field(default_factory=dict)
    """What backs each task metric or figure, such as `95 of 96 rows`."""
    differing: float | None = None
    """For integers, booleans and strings, the share of the values that differ, on the worst feed."""


_WORST = {"rel_l2": max, "worst_row": max, "worst_column": max, "max_abs": max, "differing": max, "cosine": min}
TASK_FIGURES = (*TASK_LIMITS, "matched")


def merge(results: Iterable[OutputResult]) -> OutputResult:
    """Combine results into one, with the worst verdict, the first reason for it, and the worst of each error."""
    results = list(results)
    verdict = worst(result.verdict for result in results)
    first = next((result for result in results if result.verdict is verdict), OutputResult(verdict=verdict))

    def given(name: str) -> list[Any]:
        return [value for result in results if (value := getattr(result, name)) is not None]

    figures: dict[str, Any] = {name: pick(given(name), default=None) for name, pick in _WORST.items()}
    figures |= {name: next(iter(given(name)), None) for name in ("tolerance", *TASK_FIGURES)}
    counts = sum((Counter(result.histogram) for result in results), Counter[str]())
    return replace(
        first,
        histogram={bound: counts[bound] for bound in ERROR_BINS if counts[bound]},
        warnings=tuple(dict.fromkeys(warning for result in results for warning in result.warnings)),
        figures={name: value for result in results for name, value in result.figures.items()},
        basis={name: text for result in results for name, text in result.basis.items()},
        **figures,
    )


def task_figures(result: OutputResult) -> dict[str, float]:
    """Return the task metrics that a result has, followed by the figures of the user's own metrics."""
    return {name: value for name in TASK_FIGURES if (value := getattr(result, name)) is not None} | dict(result.figures)
