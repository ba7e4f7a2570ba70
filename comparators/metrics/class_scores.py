"""Metrics for class scores: top-1 agreement, KL divergence, and a language model's perplexity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.task_metrics import comparable_arrays, judged_figure, share_slack
from onnxchain.loaders.graph.dtypes import Array

_CHUNK = 1 << 18
_LEAST_PROBABILITY = 1e-12


class ClassAgreement(Metric):
    """The share of rows with the same best class, and the mean KL divergence of the rows."""

    def __init__(self, axis: int, top1: float | None, kl: float | None, lenient: bool = False) -> None:
        """A `lenient` metric fails only if the rows are enough to rule out chance."""
        self._axis, self._top1, self._kl, self._lenient = axis, top1, kl, lenient
        self._same, self._rows, self._divergence = 0, 0, 0.0

    def update(self, observation: Observation) -> None:
        if not (pair := comparable_arrays(observation)) or not pair[0].size or not pair[0].ndim:
            return
        a, b = (np.moveaxis(x, self._axis, -1).reshape(-1, x.shape[self._axis]) for x in pair)
        step, is_probability = max(_CHUNK // a.shape[1], 1), are_probabilities(a)
        for p, q in ((a[start : start + step], b[start : start + step]) for start in range(0, len(a), step)):
            if not (is_defined := ~np.isnan(p.max(-1))).all():
                p, q = p[is_defined], q[is_defined]
            self._rows += len(p)
            self._same += int(np.count_nonzero(p.argmax(-1) == q.argmax(-1)))
            if not np.array_equal(p, q):
                with np.errstate(all="ignore"):
                    log_p, log_q = log_probabilities(p, is_probability), log_probabilities(q, is_probability)
                    weights = np.exp(log_p)
                    total = float((weights * (log_p - log_q)).sum(where=weights > 0))
                self._divergence += math.inf if math.isnan(total) else total

    def result(self) -> OutputResult:
        if not (rows := self._rows):
            return merge([judged_figure("top1", None, "", self._top1), judged_figure("kl", None, "", self._kl)])
        slacks = (share_slack(self._same, rows), 3 * (self._kl or 0) / math.sqrt(rows)) if self._lenient else (0, 0)
        top1 = judged_figure("top1", self._same / rows, f"{self._same:,} of {rows:,} rows", self._top1, slacks[0])
        kl = judged_figure("kl", max(self._divergence / rows, 0.0), f"{rows:,} rows", self._kl, slacks[1])
        return merge([top1, kl])


class PerplexityRatio(Metric):
    """The candidate's perplexity on the tokens of the feeds, divided by the reference's."""

    def __init__(self, limit: float) -> None:
        self._limit, self._tokens, self._losses = limit, 0, [0.0, 0.0]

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
            self._tokens += 1
            for side, scores in enumerate(pair):
                with np.errstate(all="ignore"):
                    self._losses[side] -= log_probabilities(scores[row, position], is_probability)[
                        tokens[row, position + 1]
                    ]

    def result(self) -> OutputResult:
        with np.errstate(all="ignore"):
            before, after = np.exp(np.divide(self._losses, self._tokens))
            ratio = np.nan_to_num(
                np.exp(np.divide(self._losses[1] - self._losses[0], self._tokens)), nan=math.inf, posinf=math.inf
            )
        basis = f"{after:.4g} against {before:.4g}, on {self._tokens:,} tokens"
        return judged_figure("perplexity_ratio", ratio if self._tokens else None, basis, self._limit)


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
