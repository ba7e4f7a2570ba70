"""Metrics over all feeds together, for embeddings, labels, images and audio."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.values import as_native, as_table, kind_of
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError
from onnxchain.loaders.graph.dtypes import Array

FIGURE_WORDS = {
    "top1": "the top-1 agreement",
    "kl": "the mean KL divergence",
    "mean_cosine": "the mean cosine",
    "agree": "the share of equal values",
    "psnr": "the PSNR",
    "accuracy_drop": "the drop in accuracy",
    "perplexity_ratio": "the perplexity ratio",
    "matched": "the share of matched detections",
}
MINIMUMS = frozenset({"top1", "mean_cosine", "agree", "psnr", "matched"})
"""The metrics whose limit is a minimum."""


def judged_figure(name: str, value: float | None, basis: str, limit: float | None, slack: float = 0.0) -> OutputResult:
    """Return the result for one task metric. It passes without a limit, or if `slack` makes up for what it lacks."""
    if value is None:
        nothing = OutputResult(
            verdict=Verdict.INCONCLUSIVE, reason=f"no feed gave anything to measure {FIGURE_WORDS[name]} on"
        )
        return OutputResult(verdict=Verdict.PASS) if limit is None else nothing
    slack += 1e-12
    holds = limit is None or (value + slack >= limit if name in MINIMUMS else value - slack <= limit)
    side = "below" if name in MINIMUMS else "above"
    reason = None if holds else f"{FIGURE_WORDS[name]} is {value:.4g} ({basis}), {side} {limit:g}"
    figure: dict[str, Any] = {name: float(value)}
    return OutputResult(
        verdict=Verdict.PASS if holds else Verdict.MISMATCH, reason=reason, basis={name: basis}, **figure
    )


def share_slack(hits: float, total: float) -> float:
    """Return how far the true share may lie above a measured one, at 99% confidence (Wilson's interval)."""
    z2, share = 2.33**2, hits / total
    centre, spread = share + z2 / (2 * total), math.sqrt(z2 * (share * (1 - share) / total + z2 / (4 * total**2)))
    return (centre + spread) / (1 + z2 / total) - share


def comparable_arrays(observation: Observation) -> tuple[Array, Array] | None:
    """Return both values as arrays, without masked positions. None if their forms differ, as `Closeness` reports."""
    a, b = observation.reference, observation.candidate
    if (table := as_table(a)) is not None:
        a, b = table, as_table(b, list(a[0]))
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return None
    if a.shape != b.shape or kind_of(a.dtype) != kind_of(b.dtype):
        return None
    keep = observation.keep
    return (as_native(a), as_native(b)) if keep is None else (as_native(a[keep]), as_native(b[keep]))


def true_classes(observation: Observation, shape: tuple[int, ...]) -> Array:
    """Return the labels for predictions of some shape, without masked positions."""
    labels, keep = np.asarray(observation.labels), observation.keep
    if keep is not None and labels.shape[: keep.ndim] == keep.shape:
        labels = labels[keep]
    if labels.size != math.prod(shape):
        raise InputError(
            f"feed {observation.number} has labels of the shape {list(labels.shape)}, "
            f"for predictions of the shape {list(shape)}. Give one class for each prediction."
        )
    return as_native(labels).reshape(shape)


class MeanCosine(Metric):
    """The cosine similarity of each row along the last axis, averaged."""

    def __init__(self, limit: float) -> None:
        self._limit, self._sum, self._rows = limit, 0.0, 0

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and pair[0].size:
            a, b = (np.nan_to_num(np.atleast_2d(x), posinf=0, neginf=0) for x in pair)
            dot, size, other = (np.einsum("...i,...i", x, y, dtype=float) for x, y in ((a, b), (a, a), (b, b)))
            counts = (size > 0) | (other > 0)  # padding that is zero on both sides has no direction
            self._sum += float((dot / np.maximum(np.sqrt(size * other), 1e-300)).sum())
            self._rows += int(counts.sum())

    def result(self) -> OutputResult:
        mean = min(self._sum / self._rows, 1.0) if self._rows else None
        return judged_figure("mean_cosine", mean, f"{self._rows:,} rows", self._limit)


class Agreement(Metric):
    """The share of equal values."""

    def __init__(self, limit: float) -> None:
        self._limit, self._equal, self._total = limit, 0, 0

    def update(self, observation: Observation) -> None:
        if pair := comparable_arrays(observation):
            self._equal += int(np.count_nonzero(pair[0] == pair[1]))
            self._total += pair[0].size

    def result(self) -> OutputResult:
        share = self._equal / self._total if self._total else None
        return judged_figure("agree", share, f"{self._equal:,} of {self._total:,} values", self._limit)


class Psnr(Metric):
    """The peak signal-to-noise ratio. The peak is 255 for 8-bit integers, and otherwise the reference's range."""

    def __init__(self, limit: float) -> None:
        self._limit, self._squares, self._total = limit, 0.0, 0
        self._low, self._high = math.inf, -math.inf

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and pair[0].size:
            a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in pair)
            low, high = (0, 255) if pair[0].dtype.kind in "iu" and pair[0].itemsize == 1 else (a.min(), a.max())
            self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
            self._squares += float(np.square(a - b).sum())
            self._total += a.size

    def result(self) -> OutputResult:
        peak = self._high - self._low
        with np.errstate(divide="ignore"):
            decibels = 10 * np.log10(peak**2 * self._total / self._squares) if self._squares else math.inf
        basis = f"{self._total:,} values with a range of {peak:.3g}"
        return judged_figure("psnr", decibels if self._total else None, basis, self._limit)


class AccuracyDrop(Metric):
    """The reference's accuracy on the labels less the candidate's, for labels or for class scores along an axis."""

    def __init__(self, limit: float | None, axis: int | None) -> None:
        self._limit, self._axis = limit, axis
        self._right, self._total = [0, 0], 0

    def update(self, observation: Observation) -> None:
        if observation.labels is None or not (pair := comparable_arrays(observation)) or not pair[0].size:
            return
        predictions = [x if self._axis is None else np.argmax(x, self._axis) for x in pair]
        if isinstance(observation.reference, list):  # maps, whose keys are the classes
            predictions = [as_native(np.array(list(observation.reference[0])))[index] for index in predictions]
        try:
            labels = true_classes(observation, np.shape(predictions[0]))
        except InputError:
            if self._limit is None:  # the labels are for another output
                return
            raise
        self._right = [n + int(np.count_nonzero(p == labels)) for n, p in zip(self._right, predictions, strict=True)]
        self._total += labels.size

    def result(self) -> OutputResult:
        (before, after), total = self._right, self._total
        basis = f"{after:,} of {total:,} right, against {before:,} for the reference"
        result = judged_figure("accuracy_drop", (before - after) / total if total else None, basis, self._limit)
        if result.verdict is Verdict.PASS and total and not before and self._limit is not None:
            return replace(result, verdict=Verdict.INCONCLUSIVE, reason="the reference gets none of the labels right")
        return result
