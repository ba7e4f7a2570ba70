"""The metric behind the presets: on every feed, the values are close, or equal if they are no floats."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxchain.comparators.metrics.columns import MIN_ROWS
from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import as_native, compare_columns, compare_values, kind_of, with_histogram
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array

_FEW_VALUES = 16
"""An output with fewer values may be near zero by chance."""
_POOL = 64
_MAX_POOLED_VALUES = 4096
Denoise = Callable[[], Iterator[Array]]
"""Yields the candidate's value in one run without the error that float noise explains, from ever more measurement."""


class Closeness(Metric):
    """Applies the limits of a tolerance that hold on each feed. Shapes, NaN and infinities must match in any case.

    One feed says too little about an output with few rows, so such outputs are judged in pools of feeds. A value that
    is near zero by chance is then measured against the others, and the columns get long enough to be judged.
    """

    def __init__(self, tolerance: Tolerance, *, exact: bool = True, columns: bool = True) -> None:
        """Without `exact`, integers, booleans and strings may differ, since another metric counts that."""
        self._tolerance, self._exact, self._columns = tolerance, exact, columns
        self._result = OutputResult(verdict=Verdict.PASS)
        self._pool: list[tuple[Observation, Denoise | None]] = []
        self._quoted: tuple[tuple[int, float], OutputResult | None] = (0, -1.0), None
        self._typical = 0.0
        self._worst_error, self.worst_feed = 0.0, 0
        self.errors_by_step: dict[int, float] = {}
        """The largest relative L2 error after each number of earlier runs."""
        self.failed_steps: set[int] = set()
        self.is_malformed = False
        """Whether a run has differed in shape, type, NaN or infinity."""
        self.noise: float | None = None
        """If a run has passed only thanks to float noise, the largest error that was put down to it."""

    def update(self, observation: Observation, denoise: Denoise | None = None) -> None:
        a, b = observation.reference, observation.candidate
        are_floats = all(isinstance(x, np.ndarray) and dtypes.is_float(x.dtype) for x in (a, b))
        is_small = are_floats and 0 < a.size <= _MAX_POOLED_VALUES and a.shape == b.shape and observation.keep is None
        if is_small and (a.size < _FEW_VALUES or a.size < a.shape[-1] * MIN_ROWS):
            self._pool.append((replace(observation, feed={}, reference=a.copy(), candidate=b.copy()), denoise))
            if len(self._pool) == _POOL:
                self._judge_pool()
        else:
            self._judge(observation, denoise)

    def result(self) -> OutputResult:
        """The reason is that of the worst run, so that it quotes the same figure as the result's fields."""
        self._judge_pool()
        first, worst, whole = self._result, self._quoted[1], self._tolerance.rel_l2
        if first.rel_l2 is not None:
            errors = [(first.rel_l2, whole), (first.worst_row or 0, self._tolerance.worst_row or whole)]
            usage = max((error / limit for error, limit in errors if limit), default=None)
            first = replace(first, usage=usage, cost=first.rel_l2**2)
        if worst is None or worst.reason == first.reason:
            return first
        return replace(first, reason=worst.reason, worst_feed=worst.feed)

    def _judge_pool(self) -> None:
        pool, self._pool = self._pool, []
        few = [as_native(o.reference).astype(float) for o, _ in pool if o.reference.size < _FEW_VALUES]
        with np.errstate(all="ignore"):
            sizes = [size for values in few if np.isfinite(size := np.sqrt(np.mean(values**2)))]
        if sizes and (len(sizes) >= MIN_ROWS or not self._typical):
            self._typical = float(np.quantile(sizes, 0.75))
        passed = [(o, denoise) for o, denoise in pool if self._judge(o, denoise) and o.reference.ndim]
        runs = [run for run in passed if run[0].reference.shape[-1] == passed[0][0].reference.shape[-1]]
        if self._columns and len(runs) > 1:
            self._judge_columns(*zip(*runs, strict=True))

    def _judge_columns(self, runs: Sequence[Observation], denoisers: Sequence[Denoise | None]) -> None:
        """Judge the rows of several runs together. A mismatch is put down to the run that adds the most to it."""
        width = runs[0].reference.shape[-1]
        a = [as_native(run.reference).reshape(-1, width) for run in runs]
        b = [as_native(run.candidate).reshape(-1, width) for run in runs]
        with np.errstate(all="ignore"):
            sizes = np.abs(np.concatenate(a)).mean(0) + np.abs(np.concatenate(b)).mean(0)
            errors = [np.nan_to_num(np.abs(x - y) / sizes).max() for x, y in zip(a, b, strict=True)]
        result = compare_columns(expected := np.concatenate(a), np.concatenate(b), self._tolerance)
        if result.verdict is Verdict.MISMATCH and not self.failed_steps:
            attempts = itertools.zip_longest(*(denoise() if denoise else () for denoise in denoisers))
            result = self._excused(
                result, (compare_columns(expected, _updated(b, new), self._tolerance) for new in attempts)
            )
        self._add(result, runs[int(np.argmax(errors))])

    def _excused(self, result: OutputResult, without_noise: Iterable[OutputResult]) -> OutputResult:
        if not any(each.verdict is Verdict.PASS for each in without_noise):
            return result
        self.noise = max(self.noise or 0, result.rel_l2 or 0)
        return replace(result, verdict=Verdict.PASS, reason=None)

    def _judge(self, observation: Observation, denoise: Denoise | None) -> bool:
        """Judge one run, and return whether it passed."""
        a, b, keep = observation.reference, observation.candidate, observation.keep
        typical = self._typical if isinstance(a, np.ndarray) and a.size < _FEW_VALUES else 0.0
        compare = functools.partial(
            compare_values, tolerance=self._tolerance, keep=keep, typical=typical, columns=self._columns
        )
        result = compare(a, b)
        if result.verdict is Verdict.MISMATCH:
            self.is_malformed |= result.rel_l2 is None and result.differing is None
            if denoise and result.rel_l2 is not None and not self.failed_steps:
                result = self._excused(result, (compare(a, quiet) for quiet in denoise()))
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


def _updated(runs: list[Array], new: Sequence[Array | None]) -> Array:
    """Replace the rows of those runs that have new values, and return the rows of all."""
    runs[:] = (old if value is None else value.reshape(old.shape) for old, value in zip(runs, new, strict=True))
    return np.concatenate(runs)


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
