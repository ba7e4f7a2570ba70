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
    usage: float | None = None
    """The largest share of a limit that the error takes up. It grows in proportion to the error."""
    cost: float | None = None
    """A smooth measure of the error, by the first metric that has one. Searches rank layers by it."""
    overlap: float | None = None
    explained: float | None = None
    """How much of `rel_l2` rounding explains, if that was measured."""
    is_rounding: bool = False
    """Whether rounding explains all of the error, so that no node is at fault."""
    same_text: float | None = None
    wer: float | None = None
    cer: float | None = None


_WORST = dict.fromkeys(["rel_l2", "worst_row", "worst_column", "max_abs", "differing", "usage"], max) | {"cosine": min}


def merge(results: Iterable[OutputResult]) -> OutputResult:
    """Combine results into one, with the worst verdict, the first reason for it, and the worst of each error."""
    results = list(results)
    verdict = worst(result.verdict for result in results)
    first = next((result for result in results if result.verdict is verdict), OutputResult(verdict=verdict))

    def given(name: str) -> list[Any]:
        return [value for result in [first, *results] if (value := getattr(result, name)) is not None]

    figures: dict[str, Any] = {name: pick(given(name), default=None) for name, pick in _WORST.items()}
    figures |= {name: next(iter(given(name)), None) for name in ("tolerance", "explained", *TASK_LIMITS)}
    figures["cost"] = next((result.cost for result in results if result.cost is not None), None)
    counts = sum((Counter(result.histogram) for result in results), Counter[str]())
    return replace(
        first,
        histogram={bound: counts[bound] for bound in ERROR_BINS if counts[bound]},
        warnings=tuple(dict.fromkeys(warning for result in results for warning in result.warnings)),
        figures={name: value for result in results for name, value in result.figures.items()},
        basis={name: text for result in [*results, first] for name, text in result.basis.items()},
        **figures,
    )


def task_figures(result: OutputResult) -> dict[str, float]:
    """Return the task metrics that a result has, followed by the figures of the user's own metrics."""
    return {name: value for name in TASK_LIMITS if (value := getattr(result, name)) is not None} | dict(result.figures)
