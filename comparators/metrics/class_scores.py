"""Metrics for class scores: top-1 agreement, KL divergence, accuracy, and a language model's perplexity."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation, Output
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.task_metric import (
    ENOUGH_DECISIONS,
    LATER_SLACK,
    TaskMetric,
    comparable_arrays,
    share_slack,
)
from onnxchain.comparators.metrics.values import as_native
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.roles.role import CLASS_SCORES

_CHUNK = 1 << 18
_LEAST_PROBABILITY = 1e-12


class _ScoresMetric(TaskMetric):
    needs = "class scores"

    def fits(self, output: Output) -> bool:
        return output.has_rows and (output.role is None or output.role.kind in (*CLASS_SCORES, "embeddings"))

    def suited(self, outputs: list[Output]) -> list[Output]:
        likely = [output for output in outputs if output.role and output.role.kind in CLASS_SCORES]
        labels = [output for output in outputs if output.kind != "float"]
        certain = [output for output in likely if output.is_surely(*CLASS_SCORES)]
        return (certain or likely) + labels or [output for output in outputs if output.role is None]

    @property
    def _axis(self) -> int:
        return self.role.axes[0] if self.role and self.role.axes else -1

    def _rows(self, observation: Observation) -> Iterator[tuple[Array, Array]]:
        """Yield the rows of both sides, a few at a time, without those in which the reference has NaN."""
        if (pair := comparable_arrays(observation)) and pair[0].size and pair[0].ndim:
            a, b = (np.moveaxis(x, self._axis, -1).reshape(-1, x.shape[self._axis]) for x in pair)
            step = max(_CHUNK // a.shape[1], 1)
            for p, q in ((a[start : start + step], b[start : start + step]) for start in range(0, len(a), step)):
                is_defined = ~np.isnan(p.max(-1))
                self.count += int(is_defined.sum())
                yield (p, q) if is_defined.all() else (p[is_defined], q[is_defined])


class Top1(_ScoresMetric):
    """The share of rows with the same best class."""

    key, label = "top1", "top-1 agreement"
    is_minimum = True
    least_count = ENOUGH_DECISIONS

    def update(self, observation: Observation) -> None:
        self.total += sum(int(np.count_nonzero(p.argmax(-1) == q.argmax(-1))) for p, q in self._rows(observation))

    def basis(self) -> str:
        return f"{self.total:,.0f} of {self.count:,} rows"

    def chance(self) -> float:
        return share_slack(self.total, self.count)


class KlDivergence(_ScoresMetric):
    """The mean KL divergence of the rows."""

    key, label = "kl", "KL"
    is_smooth = True

    def update(self, observation: Observation) -> None:
        for p, q in (pair for pair in self._rows(observation) if not np.array_equal(*pair)):
            is_probability = are_probabilities(p)
            with np.errstate(all="ignore"):
                log_p, log_q = log_probabilities(p, is_probability), log_probabilities(q, is_probability)
                weights = np.exp(log_p)
                total = float((weights * (log_p - log_q)).sum(where=weights > 0))
            self.total += math.inf if math.isnan(total) else max(total, 0)

    def basis(self) -> str:
        return f"{self.count:,} rows"

    def error(self, value: float) -> float:
        return math.sqrt(value)

    def chance(self) -> float:
        return 3 * (self.limit or 0) / math.sqrt(self.count)

    def after_the_prompt(self) -> Metric | None:
        return KlDivergence(self.limit and LATER_SLACK * self.limit, self.role, lenient=True)


class AccuracyDrop(_ScoresMetric):
    """The reference's accuracy on the labels less the candidate's, for labels or for class scores."""

    key, label, needs = "accuracy_drop", "accuracy drop", "class scores or labels"
    _right = 0
    """How many the reference gets right. `total` is how many fewer the candidate does."""

    def fits(self, output: Output) -> bool:
        return super().fits(output) or (output.is_tensor and output.kind != "float")

    def suited(self, outputs: list[Output]) -> list[Output]:
        return super().suited([out for out in outputs if _may_predict(out, np.size(out.labels))] or outputs)

    def update(self, observation: Observation) -> None:
        if observation.labels is None or not (pair := comparable_arrays(observation)) or not pair[0].size:
            return
        predictions = [np.argmax(x, self._axis) if x.dtype.kind == "f" else x for x in pair]
        if isinstance(observation.reference, list):  # maps, whose keys are the classes
            predictions = [as_native(np.array(list(observation.reference[0])))[index] for index in predictions]
        try:
            labels = _true_classes(observation, np.shape(predictions[0]))
        except InputError:
            if self.limit is None:  # the labels are for another output
                return
            raise
        before, after = (int(np.count_nonzero(each == labels)) for each in predictions)
        self._right += before
        self.total += before - after
        self.count += labels.size

    def basis(self) -> str:
        return f"{self._right - self.total:,.0f} of {self.count:,} right, against {self._right:,} for the reference"

    def result(self) -> OutputResult:
        result = super().result()
        if result.verdict is Verdict.PASS and self.count and not self._right and self.limit is not None:
            return replace(result, verdict=Verdict.INCONCLUSIVE, reason="the reference gets none of the labels right")
        return result

    def after_the_prompt(self) -> Metric | None:
        return None


class PerplexityRatio(_ScoresMetric):
    """The candidate's perplexity on the tokens of the feeds, divided by the reference's."""

    key, label, needs = "perplexity_ratio", "perplexity ratio", "scores for the tokens of an input"
    _loss = 0.0
    """The reference's loss. `total` is how much higher the candidate's is."""

    def fits(self, output: Output) -> bool:
        return output.is_tensor and super().fits(output) and token_ids(output.feed, output.value) is not None

    def update(self, observation: Observation) -> None:
        pair = comparable_arrays(replace(observation, keep=None))
        if not pair or (tokens := token_ids(observation.feed, pair[0])) is None:
            return
        counts = np.ones(tokens.shape, bool) if observation.keep is None else observation.keep
        for name, mask in observation.feed.items():
            if name.endswith("attention_mask") and "encoder" not in name and np.shape(mask) == tokens.shape:
                counts = counts & (mask != 0)
        is_probability = are_probabilities(pair[0][:, 0])
        for row, position in np.argwhere(counts[:, :-1] & counts[:, 1:]):
            with np.errstate(all="ignore"):
                before, after = (
                    log_probabilities(x[row, position], is_probability)[tokens[row, position + 1]] for x in pair
                )
            self._loss -= before
            self.total += before - after
            self.count += 1

    def value(self) -> float | None:
        return _exp(self.total / self.count) if self.count else None

    def basis(self) -> str:
        before, after = (_exp(loss / max(self.count, 1)) for loss in (self._loss, self._loss + self.total))
        return f"{after:.4g} against {before:.4g}, on {self.count:,} tokens"

    def error(self, value: float) -> float:
        return math.sqrt(max(value - 1, 0))

    def after_the_prompt(self) -> Metric | None:
        # In expectation, the logarithm of a perplexity ratio is the KL divergence.
        return KlDivergence(math.log(self.limit or 1), self.role).after_the_prompt()


def _may_predict(output: Output, count: int) -> bool:
    if isinstance(output.value, list):
        return len(output.value) == count
    return any(output.value.size == count * size for size in (output.value.shape if output.has_rows else [1]))


def _exp(value: float) -> float:
    return math.exp(value) if value < math.log(sys.float_info.max) else math.inf


def _true_classes(observation: Observation, shape: tuple[int, ...]) -> Array:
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


def token_ids(feed: Mapping[str, Any], scores: Array) -> Array | None:
    """Return the input whose tokens some scores predict, or None if the feed has none of their shape and range."""
    fitting = {
        name: value
        for name, value in feed.items()
        if isinstance(value, np.ndarray)
        and value.dtype.kind in "iu"
        and value.ndim == 2
        and value.shape == scores.shape[:-1]
        if not any(word in name.lower() for word in ("mask", "pos", "type")) and value.max(initial=0) < scores.shape[-1]
    }
    return fitting.get("decoder_input_ids", fitting.get("input_ids", next(iter(fitting.values()), None)))


def are_probabilities(rows: Array) -> bool:
    """Return whether some scores are probabilities already, as opposed to logits."""
    return bool(rows[:16].min() >= 0 and (np.abs(rows[:16].sum(-1, dtype=float) - 1) < 0.02).all())


def log_probabilities(scores: Array, is_probability: bool) -> Array:
    logits = np.log(np.maximum(scores.astype(float), _LEAST_PROBABILITY)) if is_probability else scores.astype(float)
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return np.asarray(logits)
