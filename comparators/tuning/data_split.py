"""The feeds that a step tunes on, and the fresh ones on which it validates the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.reference.baseline import Baseline, Sample
from onnxchain.comparators.reference.recording import Request, record
from onnxchain.comparators.tuned_feeds import mark_as_tuned
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import feed_shapes
from onnxchain.runners.inputs.spec import Inputs, without_real_feeds
from onnxchain.runners.side import ModelSide

_GENERATED_SETS = 3


class DataSplit:
    """Records the reference once, on disk. Of each two real feeds, one is held out."""

    def __init__(self, reference: ModelSide, criteria: Criteria, with_cache: bool = True) -> None:
        """`with_cache` keeps a decoder's cache from each run, without which only whole series can be run again."""
        self._reference, self._inputs, self._with_cache = reference, criteria.inputs, with_cache
        self._needs_labels = any(tolerance.accuracy_drop is not None for tolerance in criteria.tolerances.values())
        self.tuning, self._held_out = halves(self._record(criteria.inputs))

    @property
    def has_held_out_feeds(self) -> bool:
        """Whether there are fresh feeds of the kind that is tuned on. That is not so for a single real feed."""
        return self._held_out is not None or self.tuning.is_generated

    def mark_as_tuned(self, graph: Graph) -> None:
        mark_as_tuned(graph, (sample.feed for sample in self.tuning), self.tuning.state)

    def held_out(self) -> Baseline | None:
        """Return the real feeds that are not tuned on."""
        return self._held_out

    def validation_sets(self) -> Iterator[Baseline]:
        """Yield the held-out feeds, and then generated ones, as long as the reference runs on them."""
        inputs = self._inputs
        yield from filter(None, [self.held_out()])
        if not self.tuning.is_generated:
            shapes = {
                name: s for name, s in feed_shapes(self.tuning.head[0].feed).items() if name in self._reference.inputs
            }
            inputs = replace(without_real_feeds(inputs), dims={}, shapes=shapes)
        for number in range(1, 1 if self._needs_labels else _GENERATED_SETS + 1):
            try:
                baseline = self._record(replace(inputs, seed=inputs.seed + number))
            except (BackendError, InputError):
                if self.tuning.is_generated:
                    raise
                return
            yield baseline

    @staticmethod
    def joined(first: Baseline, second: Baseline) -> Iterator[Sample]:
        return itertools.chain(first, (replace(sample, number=-1 - sample.number) for sample in second))

    def _record(self, inputs: Inputs) -> Baseline:
        request = Request(inputs, cache_by_value=["*"] if self._with_cache else [])
        with closing(record(self._reference, request)) as baseline:
            return baseline.stored()


def halves(baseline: Baseline) -> tuple[Baseline, Baseline | None]:
    """Split a stored baseline of real feeds into the part to tune on and, if there is more, the part that confirms."""
    if baseline.is_generated:
        return baseline, None
    if any(_half(baseline, for_tuning=False)):
        return baseline.with_samples(_half(baseline, True)), baseline.with_samples(_half(baseline, False))
    if not baseline.is_cache and (runs := sum(1 for _ in baseline)) > 1:
        # The second half of one stream needs the state of the first, so the whole stream confirms.
        return baseline.with_samples(itertools.islice(baseline, runs // 2)), baseline
    return baseline, None


def is_for_tuning(number: int) -> bool:
    """This is the Thue-Morse sequence. It has no period, so both halves see each class of feeds that take turns."""
    return number.bit_count() % 2 == 0


def _half(baseline: Baseline, for_tuning: bool) -> Iterator[Sample]:
    """Yield half of the series of runs. A run that continues from the state of an earlier one stays with it."""
    series = -1
    for sample in baseline:
        series += not sample.step
        if is_for_tuning(series) == for_tuning:
            yield sample
