"""Record a baseline: choose feeds on which the reference runs, and test whether its outputs can be relied on."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.reference.baseline import HEAD_FEEDS, Baseline, Outputs, Sample
from onnxchain.comparators.reference.reference_run import ReferenceRun, RunError
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError, InputError, listed
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.name_patterns import matching
from onnxchain.runners.inputs.feeds import Feed, describe_shapes, feed_shapes
from onnxchain.runners.inputs.generated.generator import Attempt, FeedGenerator
from onnxchain.runners.inputs.generated.probes import Probe, Probes
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.inputs.real.source import FeedLog
from onnxchain.runners.inputs.real_feeds import count_real_feeds, named_feeds
from onnxchain.runners.inputs.recurrence.recurrence import find_recurrence
from onnxchain.runners.inputs.recurrence.stepper import Redraw
from onnxchain.runners.inputs.spec import Inputs, has_real_feeds
from onnxchain.runners.side import Side

_EXACT = Tolerance(rel_l2=0)
_REPEAT_TOLERANCE = Tolerance(rel_l2=2e-5)  # allows for a backend whose order of summation varies
_USUAL_IN_HEAD, _PROBES_IN_HEAD = 8, 12
_RUNS_IN_HEAD = 16
"""With more runs than this for each feed, only the first feed is held in memory."""
_MIN_VALUES = 8
"""With fewer values of an output in all feeds together, its typical size is not known."""


@dataclass(frozen=True)
class Request:
    """What to record."""

    inputs: Inputs
    outputs: Sequence[str] = ()
    """The outputs to keep. By default, all."""
    cache_by_value: Sequence[str] = ()
    """Patterns for the outputs of a decoder's cache to keep too."""
    candidate_inputs: TensorMetadata | None = None
    """Generated feeds use only sizes that these inputs accept too."""
    edge_sizes: bool = True
    """Whether to generate the smallest and the largest sizes. A backend with a profile of sizes may refuse them."""
    candidate_reach: Reach = field(default_factory=Reach)
    first: int = 0
    """The number of the first feed that is wanted. Earlier ones are skipped if nothing depends on them."""


Recorder = Callable[[Side, Request], Baseline]
"""A function that returns the reference's baseline: `record`, or a cached version of it."""


def record(reference: Side, request: Request) -> Baseline:
    """Start running the reference on the given or generated feeds, and return its baseline.

    If the feeds are few, the reference is unloaded before this returns, so that two models are not in memory at once.
    """
    recording = _Recording(reference, request)
    try:
        return recording.start()
    except BaseException:
        recording.run.close()
        raise


class _Recording:
    def __init__(self, side: Side, request: Request) -> None:
        self._side, self._request, self._inputs = side, request, request.inputs
        self._recurrence = find_recurrence(side.graph, request.inputs, request.candidate_inputs)
        self._is_cache = bool(self._recurrence.decoder and self._recurrence.state)
        cache = list(self._recurrence.state.values()) if self._is_cache else []
        by_value = {name for pattern in request.cache_by_value for name in matching(pattern, cache)}
        has_others = not (known := request.outputs or side.outputs) or bool(set(known) - set(cache))
        dropped = set(cache) - by_value if has_others else set()
        wanted = {*request.outputs, *self._recurrence.state.values()}
        self.run = ReferenceRun(
            side,
            self._recurrence,
            self._inputs.seed,
            lambda name: name not in dropped and (not request.outputs or name in wanted),
        )
        self._is_long = self._recurrence.further_runs >= _RUNS_IN_HEAD
        self._padding: str | None = None
        """A decoder's mask, if a side computes nothing of meaning where that has zeros."""
        self._has_window = False
        self._warnings: list[str] = []
        self._unreached: list[str] = []
        self._log = FeedLog()
        self._head: list[Sample] = []
        self._started: list[tuple[Sample, Redraw | None]] = []
        """The feeds of the head, from which it can be recorded again."""

    def start(self) -> Baseline:
        is_real = has_real_feeds(self._inputs)
        baseline = Baseline(
            [],
            state=self._recurrence.state,
            is_cache=self._is_cache,
            warnings=self._warnings,
            roles=self._log.roles,
            unreached=self._unreached,
        )
        rest = self._start_real(baseline) if is_real else self._start_generated(baseline)
        baseline.head, baseline.is_generated, baseline.version = self._head, not is_real, self.run.version
        if (following := next(rest, None)) is None and not self._is_long:
            self._finish()
            return baseline
        if self._is_long:  # the head has only the first run of the first feed
            rest = itertools.chain(self._started, [following] if following else [], rest)
            self.run.reset()
            return replace(baseline, tail=itertools.islice(self._tail(rest), 1, None), close=self.run.close)
        if self.run.has_random_ops or self._side.may_keep_state:
            self._rerun_head()
        return replace(
            baseline, tail=self._tail(itertools.chain([following] if following else [], rest)), close=self.run.close
        )

    def _tail(self, rest: Iterator[tuple[Sample, Redraw | None]]) -> Iterator[Sample]:
        for first, redraw in rest:
            try:
                yield from self.run.samples(first, redraw)
            except RunError as error:
                if not first.is_probe:
                    raise BackendError(
                        f"{error} That was on feed {first.number} ({describe_shapes(first.feed)})."
                    ) from error
        self._finish()

    def _finish(self) -> None:
        self.run.close()
        self._warnings += [*self._log.warnings.values(), *self.run.placement_warnings, *self.run.coverage.warnings()]
        self._unreached += [] if has_real_feeds(self._inputs) else self.run.coverage.main_branches_missed()

    def _add_to_head(self, first: Sample, redraw: Redraw | None = None) -> None:
        self._head += list(itertools.islice(self.run.samples(first, redraw), 1 if self._is_long else None))
        self._started.append((first, redraw))

    def _rerun_head(self) -> None:
        """Record the head again from the start, so that the runner is in the state that the candidate will be in."""
        started, self._started = self._started, []
        self._head.clear()
        self.run.reset()
        for first, redraw in started:
            self._add_to_head(first, redraw)

    def _start_real(self, baseline: Baseline) -> Iterator[tuple[Sample, None]]:
        def firsts() -> Iterator[Sample]:
            feeds = named_feeds(
                inputs, self._side.graph, self._recurrence.decoder, self._recurrence.further_runs, self._log
            )
            for number, (name, feed) in itertools.islice(
                enumerate(feeds), 0 if inputs.state else self._request.first, None
            ):
                labels = feed.pop(inputs.labels) if inputs.labels else None
                yield Sample(feed, {}, number, labels=labels, name=name)

        inputs = self._inputs
        hints = ("shapes", "ranges", "count", *(() if self._recurrence.decoder else ("dims",)))
        if unused := [key for key in hints if getattr(inputs, key)]:
            self._warnings.append(f"real feeds are given, so these have no effect: {', '.join(unused)}")
        baseline.count = count_real_feeds(inputs)
        self.run.prepare(first.feed for first in firsts())
        remaining = firsts()
        for first in itertools.islice(remaining, 1 if self._is_long else HEAD_FEEDS):
            self._add_to_head(first)
        if not self._head:
            raise InputError("the given inputs hold no feed.")
        self._test_repeats(baseline)
        return ((first, None) for first in remaining)

    def _start_generated(self, baseline: Baseline) -> Iterator[tuple[Sample, Redraw | None]]:
        if not (self._side.outputs or self._side.graph.index.main.inputs):
            raise InputError(f"{self._side.name} does not describe its inputs, so none can be generated. Give feeds.")
        generator = FeedGenerator(self._side.graph, self._inputs, self._recurrence.decoder)
        generator.restrict_to(self._side.inputs)
        self._log.roles.update(
            {name: use.masks[0] for name, use in generator.uses.items() if use.masks and "mask" in name.lower()}
        )
        narrowed = generator.restrict_to(self._request.candidate_inputs or {})
        decoder, reach = self._recurrence.decoder, self._side.reach() | self._request.candidate_reach
        self._padding = next(iter(decoder.masks), None) if decoder and not reach.takes_any_padding else None
        self._has_window = bool(reach.windows and decoder and decoder.growing_axes)
        attempt, usual = self._first_that_runs(generator)
        if narrowed:
            self._warnings.append(f"the candidate fixes sizes of {listed(narrowed, 4)} that the reference leaves free")
        later = self._probe(generator, attempt) if self._inputs.count is None else iter(())
        self._test_repeats(baseline)
        if self._head[0].feed:  # a model without inputs has nothing to respond to
            self._test_response(baseline, functools.partial(generator.feed, attempt))
        baseline.count = generator.plan.count if self._inputs.count else None
        feeds = itertools.chain(usual, ((self._as_sample(probe, 0), None) for probe in later))
        return ((replace(first, number=n), redraw) for n, (first, redraw) in enumerate(feeds, len(self._started)))

    def _first_that_runs(self, generator: FeedGenerator) -> tuple[Attempt, Iterator[tuple[Sample, Redraw | None]]]:
        """Try each way of generating feeds, until the reference runs. Return it, and its feeds beyond the head."""
        failure = ""
        for attempt in generator.attempts():
            self.run.prepare(generator.feeds(attempt))
            usual = (
                (
                    Sample(self._unpadded(feed), {}, number, mask=self._padding),
                    functools.partial(self._redrawn, generator, attempt, number),
                )
                for number, feed in enumerate(generator.feeds(attempt))
            )
            try:
                for first, redraw in itertools.islice(usual, 1 if self._is_long else _USUAL_IN_HEAD):
                    self._add_to_head(first, redraw)
            except RunError as error:
                if not failure:
                    failure, shapes = str(error), describe_shapes(first.feed)
                self._head, self._started = [], []
                self.run.reset()
                continue
            if failure:
                self._warnings.append(
                    f"the reference failed on the usual generated inputs, and ran with {attempt}. "
                    f"For {shapes}, its error was: {self._without_name(failure)}"
                )
            return attempt, usual
        raise BackendError(f"{failure} No generated inputs work: give dims, shapes, ranges or real feeds.")

    @staticmethod
    def _redrawn(generator: FeedGenerator, attempt: Attempt, number: int, iteration: int) -> Feed:
        return generator.feed(attempt, number, 100 + iteration)

    def _probe(self, generator: FeedGenerator, attempt: Attempt) -> Iterator[Probe]:
        """Add the first probes to the head, and return the others."""
        probes = Probes(generator, attempt, self._side.reach() | self._request.candidate_reach)
        has_edges = self._request.edge_sizes and not self._side.builds_for_feeds
        spare = self._recurrence.further_runs if self._is_cache else 0
        of_sizes = probes.of_sizes(spare, self.run.longest_seconds) if has_edges else ()
        of_masks = (probe for probe in probes.of_masks() if probe.chunk == 1 or (has_edges and spare))
        planned = iter(()) if attempt.tame else itertools.chain(of_sizes, of_masks, probes.of_values(has_edges))
        if self._is_long:
            return planned
        is_disturbed = False
        for probe in itertools.islice(planned, _PROBES_IN_HEAD):
            is_disturbed |= not self._try(probe)
        for probe in (
            itertools.chain(probes.for_switches(), probes.for_branches()) if self.run.coverage.misses_a_branch else ()
        ):
            if not self.run.coverage.misses_a_branch:
                break
            is_disturbed = True
            if self._takes_new_branch(probe.feed):
                self._try(probe)
        while len(self._started) < _MIN_VALUES and self._has_few_values() and self._try(Probe(probes.plain())):
            pass
        if self.run.has_random_ops or self._side.may_keep_state:
            if is_disturbed:
                self._rerun_head()
            return iter(())  # a later probe that failed would leave the two sides in different states
        return planned

    def _as_sample(self, probe: Probe, number: int) -> Sample:
        self._warnings += [probe.limitation] if probe.limitation else []
        feed, mask = self._unpadded(probe.feed), probe.mask or self._padding
        return Sample(feed, {}, number, is_probe=True, mask=mask, chunk=probe.chunk)

    def _unpadded(self, feed: Feed) -> Feed:
        """A side that reads the mask as a length drops the padding after a prompt, which a window of another counts."""
        if self._padding and self._has_window and self._padding not in self._inputs.ranges:
            return feed | {self._padding: np.ones_like(feed[self._padding])}
        return feed

    def _try(self, probe: Probe) -> bool:
        """Add a probe to the head, and return whether the reference ran on it."""
        try:
            self._add_to_head(self._as_sample(probe, len(self._started)))
        except RunError as error:
            if probe.purpose and not any(warning.startswith("the reference fail") for warning in self._warnings):
                self._warnings.append(
                    f"the reference fails {probe.purpose} ({describe_shapes(probe.feed)}), so that is not checked. "
                    f"Its error was: {self._without_name(str(error))}"
                )
            return False
        return True

    def _takes_new_branch(self, feed: Feed) -> bool:
        try:
            return self.run.coverage.takes_new_branch(self.run.once(feed))
        except RunError:
            return False

    def _has_few_values(self) -> bool:
        floats = (n for n, v in self._head[0].outputs.items() if isinstance(v, np.ndarray) and dtypes.is_float(v.dtype))
        counts = (sum(np.size(sample.outputs[name]) for sample in self._head) for name in floats)
        return bool(self._head[0].feed) and any(0 < count < _MIN_VALUES for count in counts)

    def _without_name(self, message: str) -> str:
        return message.removeprefix(f"{self._side.name}: ")

    def _test_repeats(self, baseline: Baseline) -> None:
        """Run the reference again, and fill in `baseline.noisy` and `baseline.unrepeatable`."""
        if not self.run.has_random_ops:
            if self._side.may_keep_state:
                self.run.reset()
            again = self.run.kept(self.run.once(self._head[0].feed))
            baseline.noisy = baseline.unrepeatable = _differing(self._head[0].outputs, again, _REPEAT_TOLERANCE)
            return
        for sample in (sample for sample in self._head if not sample.step and not sample.is_probe):
            baseline.noisy |= _differing(sample.outputs, self.run.kept(self.run.once(sample.feed)), _REPEAT_TOLERANCE)
        baseline.unrepeatable = baseline.noisy
        if baseline.noisy and self._side.seeds_random_ops:
            before = list(self._head)
            self._rerun_head()
            runs = zip(before, self._head, strict=True)
            baseline.unrepeatable = {n for a, b in runs for n in _differing(a.outputs, b.outputs, _REPEAT_TOLERANCE)}

    def _test_response(self, baseline: Baseline, regenerate: Callable[[int, int], Feed]) -> None:
        """Run the reference on other input values, and fill in `baseline.unresponsive`."""
        unchanged = set(self._head[0].outputs)
        for earlier, later in itertools.pairwise(sample.outputs for sample in self._head):
            shapes = feed_shapes(earlier)
            comparable = {
                n: later[n] for n, shape in feed_shapes(later).items() if n in unchanged and shape == shapes.get(n)
            }
            unchanged -= _differing(earlier, comparable, _EXACT) - baseline.noisy
        usual = [sample for sample in self._head if not (sample.step or sample.is_probe)]
        # An output with few values, such as a class, may need several sets of inputs before it changes.
        for variant in range(1, 9):
            if not unchanged or (variant > 2 and len(unchanged) < len(usual[0].outputs)):
                break
            sample = usual[0 if baseline.noisy else (variant - 1) % len(usual)]
            self.run.reset()
            try:
                outputs = self.run.kept(self.run.once(regenerate(sample.number, variant)))
            except RunError:
                continue
            unchanged -= _differing(sample.outputs, outputs, _EXACT)
        baseline.unresponsive = unchanged - {
            n for s in self._head if s.is_probe for n in unchanged if _has_new_values(s, usual, n)
        }


def _has_new_values(probe: Sample, usual: list[Sample], name: str) -> bool:
    """Return whether an output that is one constant on the usual feeds has other values on a probe."""
    values = [sample.outputs[name] for sample in (probe, *usual)]
    if not all(isinstance(value, np.ndarray) and value.size for value in values):
        return False
    return all((value == values[1].flat[0]).all() for value in values[1:]) and (values[0] != values[1].flat[0]).any()


def _differing(first: Outputs, second: Outputs, tolerance: Tolerance) -> set[str]:
    """Return the names of the outputs of `second` that differ from those of `first`."""
    return {n for n, v in second.items() if compare_values(first.get(n), v, tolerance).verdict is not Verdict.PASS}
