"""Metrics over all feeds together, for embeddings, labels, images and audio."""

from __future__ import annotations

import math

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation, Output
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.task_metric import ENOUGH_DECISIONS, LATER_SLACK, TaskMetric, comparable_arrays
from onnxchain.comparators.verdict import Verdict
from onnxchain.runners.roles.role import CLASS_SCORES

_NEGLIGIBLE = 0.05
"""No application acts on a lower score."""
_FAINT = 1e-4
"""Below this, a sigmoid is saturated."""


class MeanCosine(TaskMetric):
    """The cosine similarity of each row along the last axis, averaged."""

    key, label, needs = "mean_cosine", "mean cosine", "rows of floats"
    is_minimum = is_smooth = True

    def fits(self, output: Output) -> bool:
        return output.has_rows

    def suited(self, outputs: list[Output]) -> list[Output]:
        return [output for output in outputs if not output.is_surely(*CLASS_SCORES)] or outputs

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and pair[0].size:
            a, b = (np.nan_to_num(np.atleast_2d(x), posinf=0, neginf=0) for x in pair)
            dot, size, other = (np.einsum("...i,...i", x, y, dtype=float) for x, y in ((a, b), (a, a), (b, b)))
            counts = (size > 0) | (other > 0)  # padding that is zero on both sides has no direction
            self.total += float((dot / np.maximum(np.sqrt(size * other), 1e-300)).sum())
            self.count += int(counts.sum())

    def value(self) -> float | None:
        return min(self.total / self.count, 1.0) if self.count else None

    def basis(self) -> str:
        return f"{self.count:,} rows"

    def error(self, value: float) -> float:
        return math.sqrt(1 - value)

    def after_the_prompt(self) -> Metric | None:
        return MeanCosine(self.limit and 1 - LATER_SLACK * (1 - self.limit))


class Agreement(TaskMetric):
    """The share of equal values."""

    key, label, needs = "agree", "share of equal values", "integers, booleans or strings"
    is_minimum = True

    def fits(self, output: Output) -> bool:
        return output.is_tensor and output.kind != "float"

    def update(self, observation: Observation) -> None:
        if pair := comparable_arrays(observation):
            self.total += int(np.count_nonzero(pair[0] == pair[1]))
            self.count += pair[0].size

    def basis(self) -> str:
        return f"{self.total:,.0f} of {self.count:,} values"


class Psnr(TaskMetric):
    """The peak signal-to-noise ratio. The peak is 255 for 8-bit integers, and otherwise the reference's range."""

    key, label, needs = "psnr", "PSNR", "numbers"
    is_minimum = is_smooth = True
    _low, _high = math.inf, -math.inf

    def fits(self, output: Output) -> bool:
        return output.is_tensor and output.kind in ("float", "integer")

    def suited(self, outputs: list[Output]) -> list[Output]:
        signals = (output for output in outputs if output.kind == "float" or output.value.itemsize <= 2)
        return [output for output in signals if not output.is_surely(*CLASS_SCORES)]

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and pair[0].size:
            a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in pair)
            low, high = (0, 255) if pair[0].dtype.kind in "iu" and pair[0].itemsize == 1 else (a.min(), a.max())
            self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
            self.total += float(np.square(a - b).sum())
            self.count += a.size

    def value(self) -> float | None:
        if not self.total:
            return math.inf if self.count else None
        with np.errstate(divide="ignore"):
            return float(10 * np.log10((self._high - self._low) ** 2 * self.count / self.total))

    def basis(self) -> str:
        return f"dB, on {self.count:,} values with a range of {self._high - self._low:.3g}"

    def error(self, value: float) -> float:
        return float(10 ** min(-value / 20, 9))


class Overlap(TaskMetric):
    """How much of the probability is in the same places: the sum of the minima over that of the maxima.

    For a mask that is the intersection over union of its pixels. Scores near zero do not count, since they are many.
    """

    key, label, needs = "overlap", "overlap", "probabilities, or the scores of a mask"
    is_minimum = is_smooth = True
    least_count = ENOUGH_DECISIONS
    _union = _largest = 0.0

    def fits(self, output: Output) -> bool:
        return output.kind == "float" and (output.is_tensor or output.has_rows)

    def suited(self, outputs: list[Output]) -> list[Output]:
        return [output for output in outputs if output.is_surely("probabilities", "independent_scores")]

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and pair[0].size:
            if pair[0].min() < -_NEGLIGIBLE or pair[0].max() > 1 + _NEGLIGIBLE:  # logits
                pair = (np.tanh(pair[0] / 2) + 1) / 2, (np.tanh(pair[1] / 2) + 1) / 2
            a, b = (np.fmax(x - _NEGLIGIBLE, 0) for x in pair)
            self.total += float(np.abs(a - b).sum(dtype=float))
            self._union += float(np.maximum(a, b).sum(dtype=float))
            self._largest = max(self._largest, float(pair[0].max()), float(pair[1].max()))
            self.count += a.size

    def value(self) -> float | None:
        return 1 - self.total / max(self._union, 1) if self.count else None

    def basis(self) -> str:
        return f"{self.count:,} scores"

    @property
    def is_faint(self) -> bool:
        """Whether all scores are so near zero that even their relative error means nothing."""
        return bool(self.count) and self._largest < _FAINT

    def result(self) -> OutputResult:
        if self._union or not (self.lenient and self.count):
            return super().result()
        reason = f"no score is above {_NEGLIGIBLE:g}, so nothing shows. Give feeds in which the model finds something"
        return OutputResult(verdict=Verdict.INCONCLUSIVE, reason=reason)

    def chance(self) -> float:
        return 1 / (2 * math.sqrt(max(self._union, 1)))

    def after_the_prompt(self) -> Metric | None:
        return None
