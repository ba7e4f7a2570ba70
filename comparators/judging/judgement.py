"""Run the candidate along a baseline, and accumulate the metrics of its outputs."""

from __future__ import annotations

import functools
import logging
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.conclusion import conclude, tolerance_warnings
from onnxchain.comparators.judging.masks import require_mask_input
from onnxchain.comparators.judging.output_judges import OutputJudges
from onnxchain.comparators.judging.transcripts import CtcTranscripts, DecoderTranscripts, Transcripts
from onnxchain.comparators.judging.vocabulary import as_words, tokenizer_of
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.pairing import Pairing
from onnxchain.comparators.reference.baseline import Baseline, Outputs, Sample
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuned_feeds import feed_digest
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError, InputError, listed
from onnxchain.loaders.graph import graph_size
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, describe_shapes, feed_shapes
from onnxchain.runners.inputs.recurrence.token_rules import read_token_rules
from onnxchain.runners.precision import Precision, lowest
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 3.0
_MAX_TIMED_FEEDS = 16


class Judgement:
    """One pass of a candidate over a baseline."""

    def __init__(
        self,
        reference: Side | str,
        baseline: Baseline,
        candidate: Side,
        pairing: Pairing,
        criteria: Criteria,
        reference_presets: Mapping[str, str],
        default: Precision | None = None,
    ) -> None:
        """`reference` is only a name for a baseline that was stored. Without its model, near ties cannot be told.

        A search gives the `default` preset for outputs without a tolerance, in place of the one for their precision.
        """
        self._default = default
        self._reference, self._candidate, self._criteria, self._pairing = reference, candidate, criteria, pairing
        self._baseline = baseline.stored() if candidate.builds_for_feeds else baseline
        self._recurrence = candidate.following(baseline.state)
        self._stepper = candidate.stepper(self._recurrence)
        self._presets = reference_presets, candidate.precisions(baseline.state)
        require_mask_input(criteria.mask, baseline.head[0].feed)
        self._judges = self._plan({})
        self._missing: dict[str, OutputResult] = {}
        self._transcripts = self._plan_texts()
        self._shapes: list[Mapping[str, tuple[int, ...]]] = []
        self._distinct_shapes: dict[str, Mapping[str, tuple[int, ...]]] = {}
        self._tuned_feeds, self._seconds = 0, list[float]()
        self._placement: list[str] = []
        self.timed_feeds: list[tuple[Feed, Feed]] = []
        """With `max_slowdown`, some typical feeds of the reference and the candidate."""

    def run(self) -> CheckResult:
        """Run the candidate on every sample, and return the result."""
        name = self._reference if isinstance(self._reference, str) else self._reference.name
        result = CheckResult(
            reference=name, candidate=self._candidate.name, verdict=Verdict.MISMATCH, seed=self._criteria.inputs.seed
        )
        try:
            version = self._run_all()
            outputs = self._judges.results(self._missing, len(self._shapes))
        except _RefusedError as error:
            shapes = tuple(feed_shapes(sample.feed) for sample in self._baseline.first_runs())
            reason = f"the candidate does not take the reference's inputs: {error}"
            return replace(
                result, reason=reason, feeds=shapes, warnings=(*self._pairing.warnings, *self._baseline.warnings)
            )
        finally:
            self._judges.close()
        versions = {"reference": self._baseline.version, "candidate": version}
        errors = [judge.closeness.errors_by_step for judge in self._judges.judges.values()]
        steps = range(max((max(each, default=0) for each in errors), default=0) + 1) if self._baseline.state else ()
        result = replace(
            result,
            outputs=outputs,
            feeds=tuple(self._shapes),
            versions={side: version for side, version in versions.items() if version},
            not_judged=tuple(self._judges.not_judged),
            cache=tuple(self._judges.cache),
            near_ties=self._judges.near_ties,
            candidate_bytes=graph_size(self._candidate.graph).bytes if self._candidate.traceable else None,
            run_seconds=statistics.median(self._seconds) if self._seconds else None,
            roles={**self._baseline.roles, **self._judges.roles()},
            worst_samples=self._judges.worst.result(),
            **self._transcripts.figures(),
            drift=tuple(max((each.get(step, 0.0) for each in errors), default=0.0) for step in steps),
        )
        result = conclude(result, self._baseline, self._judges.doubts)
        return replace(result, warnings=tuple(self._warnings(result)))

    def _plan(self, actual: Outputs) -> OutputJudges:
        """Choose the metrics. A runner shows its precision only by the types of its `actual` outputs."""
        first, presets = self._baseline.head[0], {}
        for name in ("", *first.outputs):
            by_type = (Precision.of_type(getattr(each.get(name), "dtype", None)) for each in (first.outputs, actual))
            presets[name] = self._default or lowest([*(side.get(name, side[""]) for side in self._presets), *by_type])
        reference = None if isinstance(self._reference, str) else self._reference
        is_search, is_half = self._default is not None, self._presets[0][""] != Precision.FP32
        return OutputJudges(
            reference,
            self._baseline,
            self._candidate,
            self._pairing.outputs,
            self._criteria,
            presets,
            is_search,
            is_half,
        )

    def _plan_texts(self) -> Transcripts:
        """The rules and the tokenizer are those beside the reference, if it has any."""
        criteria, reference = self._criteria, self._reference
        graphs = [side.graph for side in (reference, self._candidate) if not isinstance(side, str)]
        self._decoder = decoder = self._recurrence.decoder
        if decoder is None or not self._baseline.is_cache:
            return CtcTranscripts(graphs[::-1]) if criteria.needs_text and decoder is None else Transcripts()
        rules = read_token_rules(graphs[0].origin.path)
        self._decoder = decoder = replace(decoder, rules=rules) if len(graphs) > 1 else decoder
        is_wanted = criteria.inputs.generate and (criteria.needs_text or self._default is None)
        decode = tokenizer_of(graphs, criteria.inputs) if is_wanted else None
        return DecoderTranscripts(
            decoder, criteria.inputs.generate or 0, decode or (as_words if criteria.needs_text else None)
        )

    def _run_all(self) -> str | None:
        with _refusing():
            feeds = self._feeds_for_loading()
        _log.info("Loading %s", self._candidate.name)
        with self._candidate.start(feeds, self._criteria.inputs.seed) as runner:
            self._placement = [f"in the candidate, {text}" for text in runner.placement_warnings()]
            _log.info("Running %s", self._candidate.name)
            due = time.monotonic() + _PROGRESS_SECONDS
            for sample, reference_feed in self._baseline.with_state():
                if sample.step and any(source in self._missing for source in self._baseline.state.values()):
                    continue
                self._step(runner, sample, reference_feed)
                if time.monotonic() > due:
                    total = f" of {self._baseline.count:,}" if self._baseline.count else ""
                    _log.info("Comparing feed %s%s", f"{len(self._shapes):,}", total)
                    due = time.monotonic() + _PROGRESS_SECONDS
            return runner.library_version()

    def _feed(self, sample: Sample) -> Feed:
        return self._stepper.follow(sample.feed_with(self._pairing.inner_inputs), continues=bool(sample.step))

    def _feeds_for_loading(self) -> list[Feed]:
        if not self._candidate.builds_for_feeds:
            return list(map(self._feed, self._baseline.first_runs()))
        runs = self._criteria.inputs.generate or max(sample.step for sample in self._baseline)
        recurrence = replace(self._recurrence, further_runs=runs)
        firsts = (self._feed(sample) for sample in self._baseline if not sample.step)
        return recurrence.spanning_feeds(firsts, self._candidate.inputs | self._candidate.optional_inputs)

    def _step(self, runner: BaseRunner, sample: Sample, reference_feed: Feed) -> None:
        with _refusing():
            feed = self._feed(sample)
        _log.debug("Running %s", self._candidate.name)
        try:
            actual = runner.infer(feed, check_inputs=False)
        except BackendError as error:
            raise BackendError(
                f"{self._candidate.name} fails on feed {sample.number} ({describe_shapes(feed)}): {error}"
            ) from error
        self._seconds += [] if sample.is_probe else [runner.last_inference_time() or 0.0]
        self._stepper.carry(feed, actual)
        if not self._shapes and not self._candidate.traceable:
            self._judges = self._plan(actual)
        self._note(sample, feed, actual)

        def go_on(chosen: Array) -> Iterator[Array]:
            assert self._decoder is not None
            return self._stepper.own_tokens(
                feed, chosen, functools.partial(runner.infer, check_inputs=False), self._decoder
            )

        texts = [] if self._missing else self._transcripts.update(sample, actual, self._stepper.past, go_on)
        self._judges.update(sample, (reference_feed, feed), actual, texts)

    def _note(self, sample: Sample, feed: Feed, actual: Outputs) -> None:
        """Record what a run shows besides the values of its outputs."""
        if sample.number == len(self._shapes):
            shapes = feed_shapes(sample.feed)
            self._shapes.append(self._distinct_shapes.setdefault(repr(shapes), shapes))
            if tuned_on := self._candidate.origin.tuned_on:
                self._tuned_feeds += feed_digest(sample.feed, self._baseline.state) in tuned_on
        is_typical = not (sample.step or sample.is_probe) and len(self.timed_feeds) < _MAX_TIMED_FEEDS
        if self._criteria.max_slowdown and is_typical:
            self.timed_feeds.append((sample.feed, feed))
        for name in (*self._judges.needed, *self._judges.not_judged, *self._baseline.state.values()):
            if name not in actual and name not in self._missing:
                reason = f"the candidate has no such output, only {listed(actual, 4)}"
                self._missing[name] = OutputResult(verdict=Verdict.MISMATCH, reason=reason, feed=sample.number)

    def _warnings(self, result: CheckResult) -> list[str]:
        warnings = [*self._pairing.warnings, *self._baseline.warnings, *self._placement, *self._judges.warnings()]
        if self._tuned_feeds:
            warnings.append(
                f"a step has tuned the candidate on {self._tuned_feeds:,} of these {len(self._shapes):,} feeds, "
                "so its error on other data may be larger"
            )
        presets = [lowest(side.get(name, side[""]) for name in result.outputs) for side in self._presets]
        return warnings + tolerance_warnings(
            result, self._criteria, presets[0], presets[1], self._baseline.is_generated
        )


class _RefusedError(Exception):
    """The candidate does not take a feed. That is a mismatch, whereas a bad feed of the user's is bad input."""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _RefusedError(error) from error
