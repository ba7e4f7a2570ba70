"""The metric behind the presets: on every feed, the values are close, or equal if they are no floats."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxchain.comparators.metrics.columns import MIN_ROWS
from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.comparators.metrics.values import as_native, compare_columns, compare_values, kind_of, with_histogram
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array

_FEW_VALUES, _POOL, _MAX_POOLED_VALUES = 16, 64, 4096
_INT8_PROBE = replace(PRESETS["int8"], worst_row=0.9)
"""Among hundreds of random tokens, a correctly quantized model has a few that are far off."""
_MAX_SHIFT = 10
"""A row of logits may be shifted by this many times the tolerance."""


class Closeness(Metric):
    """Applies the limits of a tolerance that hold on each feed. Shapes, NaN and infinities must match in any case.

    One feed says too little about an output with few rows, so such outputs are judged in pools of feeds. A value that
    is near zero by chance is then measured against the others, and the columns get long enough to be judged.
    """

    def __init__(
        self, tolerance: Tolerance, *, exact: bool = True, columns: bool = True, shift_axis: int | None = None
    ) -> None:
        """Without `exact`, integers, booleans and strings may differ, since another metric counts that.

        With `shift_axis`, the values are logits along that axis. A small shift of a whole row is then no error.
        """
        self._tolerance, self._exact, self._columns, self._shift_axis = tolerance, exact, columns, shift_axis
        self._result = OutputResult(verdict=Verdict.PASS)
        self._pool: list[Observation] = []
        self._quoted: tuple[tuple[int, float], OutputResult | None] = (0, -1.0), None
        self._typical = 0.0
        self._worst_error, self.worst_feed = 0.0, 0
        self.errors_by_step: dict[int, float] = {}
        """The largest relative L2 error after each number of earlier runs."""
        self.failed_steps: set[int] = set()

    def update(self, observation: Observation) -> None:
        a, b = observation.reference, observation.candidate
        are_floats = all(isinstance(x, np.ndarray) and dtypes.is_float(x.dtype) for x in (a, b))
        is_small = are_floats and 0 < a.size <= _MAX_POOLED_VALUES and a.shape == b.shape and observation.keep is None
        if is_small and (a.size < _FEW_VALUES or a.size < a.shape[-1] * MIN_ROWS):
            self._pool.append(replace(observation, feed={}, reference=a.copy(), candidate=b.copy()))
            if len(self._pool) == _POOL:
                self._judge_pool()
        else:
            self._judge(observation)

    def result(self) -> OutputResult:
        """The reason is that of the worst run, so that it quotes the same figure as the result's fields."""
        self._judge_pool()
        first, worst = self._result, self._quoted[1]
        if worst is None or worst.reason == first.reason:
            return first
        return replace(first, reason=worst.reason, worst_feed=worst.feed)

    def _judge_pool(self) -> None:
        pool, self._pool = self._pool, []
        few = [as_native(o.reference).astype(float) for o in pool if o.reference.size < _FEW_VALUES]
        with np.errstate(all="ignore"):
            sizes = [size for values in few if np.isfinite(size := np.sqrt(np.mean(values**2)))]
        if sizes and (len(sizes) >= MIN_ROWS or not self._typical):
            self._typical = float(np.quantile(sizes, 0.75))
        passed = [o for o in pool if self._judge(o) and o.reference.ndim]
        if (
            self._columns
            and len(runs := [o for o in passed if o.reference.shape[-1] == passed[0].reference.shape[-1]]) > 1
        ):
            self._judge_columns(runs)

    def _judge_columns(self, runs: list[Observation]) -> None:
        """Judge the rows of several runs together. A mismatch is put down to the run that adds the most to it."""
        width = runs[0].reference.shape[-1]
        a = [as_native(run.reference).reshape(-1, width) for run in runs]
        b = [as_native(run.candidate).reshape(-1, width) for run in runs]
        with np.errstate(all="ignore"):
            sizes = np.abs(np.concatenate(a)).mean(0) + np.abs(np.concatenate(b)).mean(0)
            errors = [np.nan_to_num(np.abs(x - y) / sizes).max() for x, y in zip(a, b, strict=True)]
        self._add(compare_columns(np.concatenate(a), np.concatenate(b), self._tolerance), runs[np.argmax(errors)])

    def _judge(self, observation: Observation) -> bool:
        """Judge one run, and return whether it passed."""
        a, b, keep = observation.reference, observation.candidate, observation.keep
        typical = self._typical if isinstance(a, np.ndarray) and a.size < _FEW_VALUES else 0.0
        tolerance = _INT8_PROBE if observation.is_probe and self._tolerance == PRESETS["int8"] else self._tolerance
        result = compare_values(a, b, tolerance, keep, typical=typical, columns=self._columns)
        limit = _MAX_SHIFT * (self._tolerance.rel_l2 or 0)
        if self._shift_axis and result.verdict is not Verdict.PASS and 0 < (result.worst_row or 0) <= limit:
            aligned = _without_shift(a, b, self._shift_axis)
            second = compare_values(a, aligned, tolerance, keep, typical=typical, columns=self._columns)
            result = replace(second, warnings=result.warnings) if second.verdict is Verdict.PASS else result
        error = result.rel_l2 or 0.0
        if not self._exact and result.tolerance is None and _have_one_form(a, b):
            error = float(result.verdict is not Verdict.PASS)
            result = replace(result, verdict=Verdict.PASS, reason=None)
        if error > self._worst_error:
            self._worst_error, self.worst_feed = error, observation.number
        if result.rel_l2 is not None:
            self.errors_by_step[observation.step] = max(result.rel_l2, self.errors_by_step.get(observation.step, 0))
        self._add(with_histogram(result, a, b, keep), observation)
        return result.verdict is Verdict.PASS

    def _add(self, result: OutputResult, observation: Observation) -> None:
        if result.verdict is not Verdict.PASS:
            result = replace(result, feed=observation.number, step=observation.step or None)
            self.failed_steps.add(observation.step)
        both = sorted([self._result, result], key=lambda one: (one.feed is None, one.feed or 0, one.step or 0))
        self._result = merge(both)
        if result.verdict is Verdict.MISMATCH and (severity := _severity(result)) > self._quoted[0]:
            self._quoted = severity, result


def _severity(result: OutputResult) -> tuple[int, float]:
    """Order an output's mismatches: by form or NaN, then by the whole error, the worst row and the worst column."""
    tolerance = result.tolerance
    if result.differing is not None:
        return 3, result.differing
    if result.rel_l2 is None or tolerance is None:
        return (4, 0) if result.worst_column is None else (0, result.worst_column)
    if tolerance.rel_l2 is not None and result.rel_l2 > tolerance.rel_l2:
        return 3, result.rel_l2
    row_limit = tolerance.rel_l2 if tolerance.worst_row is None else tolerance.worst_row
    if row_limit is not None and (result.worst_row or 0) > row_limit:
        return 2, result.worst_row or 0
    if tolerance.cosine is not None and result.cosine is not None and result.cosine < tolerance.cosine:
        return 1, 1 - result.cosine
    return 0, result.worst_column or result.max_abs or 0


def _have_one_form(a: object, b: object) -> bool:
    return (
        isinstance(a, np.ndarray)
        and isinstance(b, np.ndarray)
        and a.shape == b.shape
        and kind_of(a.dtype) == kind_of(b.dtype)
    )


def _without_shift(reference: Array, candidate: Array, axis: int) -> Array:
    """Return the candidate's logits, with each row shifted onto the reference's. That changes no probability."""
    candidate = candidate.astype(np.float32)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(candidate - reference.astype(np.float32), posinf=0, neginf=0)
    return np.asarray(candidate - np.median(gap, axis, keepdims=True))
