"""The feeds that a step tunes on, and the fresh ones on which it validates the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.reference.baseline import Baseline, Sample
from onnxchain.comparators.reference.recording import Request, record
from onnxchain.errors import BackendError, InputError
from onnxchain.runners.inputs.feeds import feed_shapes
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.side import ModelSide

_GENERATED_SETS = 3


class DataSplit:
    """Records the reference once, on disk. Of each two real feeds, one is held out."""

    def __init__(self, reference: ModelSide, criteria: Criteria) -> None:
        self._reference, self._inputs = reference, criteria.inputs
        self._needs_labels = any(tolerance.accuracy_drop is not None for tolerance in criteria.tolerances.values())
        self._all = self._record(criteria.inputs)
        self._is_split = not self._all.is_generated and any(_half(self._all, 1))
        self.tuning = self._all.with_samples(_half(self._all, 0)) if self._is_split else self._all

    @property
    def has_held_out_feeds(self) -> bool:
        """Whether there are fresh feeds of the kind that is tuned on. That is not so for a single real feed."""
        return self._is_split or self._all.is_generated

    def held_out(self) -> Baseline | None:
        """Return the real feeds that are not tuned on."""
        return self._all.with_samples(_half(self._all, 1)) if self._is_split else None

    def validation_sets(self) -> Iterator[Baseline]:
        """Yield the held-out feeds, and then generated ones, as long as the reference runs on them."""
        inputs = self._inputs
        yield from filter(None, [self.held_out()])
        if not self._all.is_generated:
            shapes = {
                name: s for name, s in feed_shapes(self._all.head[0].feed).items() if name in self._reference.inputs
            }
            inputs = replace(inputs, files=(), feeds=(), text=None, images=None, labels=None, dims={}, shapes=shapes)
        for number in range(1, 1 if self._needs_labels else _GENERATED_SETS + 1):
            try:
                baseline = self._record(replace(inputs, seed=inputs.seed + number))
            except (BackendError, InputError):
                if self._all.is_generated:
                    raise
                return
            yield baseline

    @staticmethod
    def joined(first: Baseline, second: Baseline) -> Iterator[Sample]:
        return itertools.chain(first, (replace(sample, number=-1 - sample.number) for sample in second))

    def _record(self, inputs: Inputs) -> Baseline:
        with closing(record(self._reference, Request(inputs, cache_by_value=["*"]))) as baseline:
            return baseline.stored()


def _half(baseline: Baseline, parity: int) -> Iterator[Sample]:
    """Yield half of the series of runs. A run that continues from the state of an earlier one stays with it.

    It is the Thue-Morse sequence, which has no period, so both halves see each class of feeds that take turns.
    """
    series = -1
    for sample in baseline:
        series += not sample.step
        if series.bit_count() % 2 == parity:
            yield sample
