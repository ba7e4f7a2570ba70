"""Run the candidate along a baseline, and accumulate the metrics of its outputs."""

from __future__ import annotations

import itertools
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.generation import Generation, token_scores, with_tokens
from onnxchain.comparators.judging.candidate_feeds import CandidateFeeds
from onnxchain.comparators.judging.conclusion import UNREPEATABLE, conclude, tolerance_warnings
from onnxchain.comparators.judging.masks import kept_positions, mask_applies, require_mask_input
from onnxchain.comparators.judging.near_ties import NearTies, find_decisions, outputs_after
from onnxchain.comparators.judging.output_judge import OutputJudge
from onnxchain.comparators.judging.output_plan import plan_outputs
from onnxchain.comparators.metrics.detections import DetectionMatching
from onnxchain.comparators.metrics.metric import Observation
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.precision import lowest, presets_of
from onnxchain.comparators.metrics.tolerance import PRESETS
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.pairing import Pairing
from onnxchain.comparators.reference.baseline import Baseline, Outputs, Sample
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError, InputError, did_you_mean, listed
from onnxchain.name_patterns import matching
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, describe_shapes, feed_shapes
from onnxchain.runners.side import ModelSide, Side

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 3.0
_MAX_TIMED_FEEDS = 16
_PRESET_OF_TYPE = {"float16": "fp16", "bfloat16": "bf16"}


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
        default: str | None = None,
    ) -> None:
        """`reference` is only a name for a baseline that was stored. Without its model, near ties cannot be told.

        `default` is the preset for outputs without a tolerance, in place of the one for their precision.
        """
        self._default = default
        self._reference, self._candidate, self._criteria, self._pairing = reference, candidate, criteria, pairing
        self._baseline = baseline.stored() if candidate.builds_for_feeds else baseline
        self._feeds = CandidateFeeds(candidate, pairing.inner_inputs, baseline.state)
        self._presets = reference_presets, presets_of(candidate, baseline.state)
        self._graph = reference.graph if isinstance(reference, ModelSide) else candidate.template
        first = baseline.head[0]
        require_mask_input(criteria.mask, first.feed)
        by_value = {name for pattern in criteria.named_outputs for name in matching(pattern, baseline.cache_outputs)}
        names = [name for name in pairing.outputs if name in first.outputs]
        cache = [name for name in baseline.cache_outputs if name not in by_value]
        self._cache = cache if set(names) - set(cache) else []
        self._detected = criteria.detections.outputs if criteria.detections else []
        for name in (name for name in self._detected if name not in names):
            raise InputError(f"detections names {name!r}, which is not an output to judge.{did_you_mean(name, names)}")
        if both := [name for name in self._detected if name in criteria.tolerances]:
            raise InputError(f"the output {both[0]!r} is matched as detections, so it cannot have a tolerance too.")
        self._names = [name for name in names if name not in self._cache and name not in self._detected]
        self._decided = outputs_after(self._graph, find_decisions(self._graph))
        self._matching = criteria.detections and DetectionMatching(criteria.detections)
        self._plan({})
        self._masked = {
            n for n in self._judges if mask_applies(baseline.first_runs(), n, criteria.mask, candidate.template)
        }
        self._near_ties = None
        if isinstance(reference, ModelSide) and isinstance(candidate, ModelSide) and self._decided:
            self._near_ties = NearTies(reference, candidate, criteria.inputs.seed)
        self._missing: dict[str, OutputResult] = {}
        self._generation = Generation() if criteria.inputs.generate and baseline.is_cache else None
        self._shapes: list[Mapping[str, tuple[int, ...]]] = []
        self._distinct_shapes: dict[str, Mapping[str, tuple[int, ...]]] = {}
        self._runs = self._explained = 0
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
        except _RefusedError as error:
            shapes = tuple(feed_shapes(sample.feed) for sample in self._baseline.first_runs())
            reason = f"the candidate does not take the reference's inputs: {error}"
            return replace(
                result, reason=reason, feeds=shapes, warnings=(*self._pairing.warnings, *self._baseline.warnings)
            )
        versions = {"reference": self._baseline.version, "candidate": version}
        outputs, errors = self._outputs(), [judge.closeness.errors_by_step for judge in self._judges.values()]
        steps = range(max((max(each, default=0) for each in errors), default=0) + 1) if self._baseline.state else ()
        result = replace(
            result,
            outputs=outputs,
            feeds=tuple(self._shapes),
            versions={side: version for side, version in versions.items() if version},
            not_judged=tuple(name for name in self._names if name not in outputs),
            cache=tuple(self._cache),
            near_ties=sum(self._near_ties.flips.values()) if self._near_ties else 0,
            generation=self._generation,
            drift=tuple(max((each.get(step, 0.0) for each in errors), default=0.0) for step in steps),
        )
        blank = [name for name, judge in self._judges.items() if judge.is_blank]
        result = conclude(result, self._baseline, blank)
        return replace(result, warnings=tuple(self._warnings(result)))

    def _plan(self, actual: Outputs) -> None:
        """Choose the metrics. A runner shows its precision only by the types of its `actual` outputs."""
        first, presets = self._baseline.head[0], {}
        for name in ("", *self._names):
            types = (getattr(outputs.get(name), "dtype", np.dtype(int)).name for outputs in (first.outputs, actual))
            by_type = (_PRESET_OF_TYPE.get(dtype, "fp32") for dtype in types)
            presets[name] = self._default or lowest([*(side.get(name, side[""]) for side in self._presets), *by_type])
        others = [*self._candidate.outputs, *first.outputs, *self._baseline.cache_outputs]
        others += [] if isinstance(self._reference, str) else self._reference.outputs
        plans = plan_outputs(
            self._criteria,
            first,
            self._names,
            graph=self._graph,
            presets=presets,
            is_generated=self._baseline.is_generated,
            others=others,
            decided=self._decided,
        )
        self._plans = {name: plan for name, plan in plans.items() if plan}
        counts_later_runs = not self._baseline.is_cache or bool(self._criteria.inputs.generate)
        self._judges = {
            name: OutputJudge(plan, counts_later_runs=counts_later_runs) for name, plan in self._plans.items()
        }

    def _run_all(self) -> str | None:
        with ExitStack() as stack:
            if self._near_ties:
                stack.callback(self._near_ties.close)
            with _refusing():
                feeds = self._feeds.for_loading(self._baseline)
            _log.info("Loading %s", self._candidate.name)
            runner = stack.enter_context(self._candidate.start(feeds, self._criteria.inputs.seed))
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

    def _step(self, runner: BaseRunner, sample: Sample, reference_feed: Feed) -> None:
        with _refusing():
            feed = self._feeds.feed(sample)
        _log.debug("Running %s", self._candidate.name)
        try:
            actual = runner.infer(feed, check_inputs=False)
        except BackendError as error:
            raise BackendError(
                f"{self._candidate.name} fails on feed {sample.number} ({describe_shapes(feed)}): {error}"
            ) from error
        self._feeds.carry(feed, actual)
        if not self._runs and not isinstance(self._candidate, ModelSide):
            self._plan(actual)
        self._runs += 1
        self._note(sample, feed, actual)
        expected = sample.outputs | self._past_near_ties(sample, (reference_feed, feed), actual)
        for name, judge in self._judges.items():
            if name in actual:
                keep = kept_positions(sample, name, self._criteria.mask) if name in self._masked else None
                run = sample.number, sample.step, sample.is_probe
                judge.update(Observation(expected[name], actual[name], sample.feed, sample.labels, keep, *run))
        if self._matching and all(name in actual for name in self._detected):
            self._matching.update(Observation(sample.outputs, actual, number=sample.number))

    def _note(self, sample: Sample, feed: Feed, actual: Outputs) -> None:
        """Record what a run shows besides the values of its outputs."""
        if sample.number == len(self._shapes):
            shapes = feed_shapes(sample.feed)
            self._shapes.append(self._distinct_shapes.setdefault(repr(shapes), shapes))
        is_typical = not (sample.step or sample.is_probe) and len(self.timed_feeds) < _MAX_TIMED_FEEDS
        if self._criteria.max_slowdown and is_typical:
            self.timed_feeds.append((sample.feed, feed))
        for name in (*self._names, *self._detected, *self._baseline.state.values()):
            if name not in actual and name not in self._missing:
                reason = f"the candidate has no such output, only {listed(actual, 4)}"
                self._missing[name] = OutputResult(verdict=Verdict.MISMATCH, reason=reason, feed=sample.number)
        if self._generation and self._feeds.decoder and sample.step < (self._criteria.inputs.generate or 0):
            shared = [name for name in sample.outputs if name in actual]
            a, b = (
                token_scores(self._feeds.decoder, feed, {n: side[n] for n in shared})
                for side in (sample.outputs, actual)
            )
            if a is not None and b is not None and a.shape == b.shape:
                self._generation = with_tokens(self._generation, a, b, sample.number, sample.step)

    def _past_near_ties(self, sample: Sample, feeds: tuple[Feed, Feed], actual: Outputs) -> Outputs:
        """Return the reference's outputs for the candidate's decisions, if these differ and only on near ties."""
        if self._near_ties is None or not self._near_ties.is_trying:
            return {}
        plans = {name: self._plans[name] for name in self._decided if name in self._plans and name in actual}
        limits = {name: PRESETS[plan.preset] for name, plan in plans.items() if plan.preset and not plan.tolerance.top1}
        keeps = {n: kept_positions(sample, n, self._criteria.mask) if n in self._masked else None for n in limits}
        results = (compare_values(sample.outputs[n], actual[n], limits[n], keeps[n]) for n in limits)
        if all(result.verdict is Verdict.PASS for result in results):
            return {}
        outputs = self._near_ties.explain(feeds, actual, limits)
        self._explained += outputs is not None
        return outputs or {}

    def _outputs(self) -> dict[str, OutputResult]:
        results = {name: judge.result() for name, judge in self._judges.items()}
        if self._matching:
            results |= dict.fromkeys(self._detected, self._matching.result())
        preset = lowest(plan.preset for name, plan in self._plans.items() if name in self._decided and plan.preset)
        if self._near_ties and self._near_ties.too_many(self._runs, self._explained, preset):
            reason = (
                f"{sum(self._near_ties.flips.values()):,} decisions differ, which is too many to put down to near ties"
            )
            flipped = OutputResult(verdict=Verdict.MISMATCH, reason=reason, worst_feed=0)
            results |= {name: merge([results[name], flipped]) for name in self._decided if name in results}
        results |= {name: result for name, result in self._missing.items() if name not in self._cache}
        for name in self._baseline.unrepeatable.intersection(results).difference(self._missing):
            results[name] = replace(results[name], verdict=Verdict.INCONCLUSIVE, reason=UNREPEATABLE, feed=0)
        ordered = {name: results[name] for name in (*self._pairing.outputs, *results) if name in results}
        return ordered | ({_pattern_of(self._cache): self._cache_result()} if self._cache else {})

    def _cache_result(self) -> OutputResult:
        """Judge a decoder's cache by the outputs of the runs that read it."""
        if lost := [name for name in self._cache if name in self._missing]:
            return OutputResult(verdict=Verdict.MISMATCH, reason=f"the candidate lacks {listed(lost, 4)}")
        judges = {name: judge for name, judge in self._judges.items() if name not in self._baseline.unrepeatable}
        errors = [error for judge in judges.values() for step, error in judge.closeness.errors_by_step.items() if step]
        results = [OutputResult(verdict=Verdict.PASS, rel_l2=max(errors, default=None))]
        for name, judge in judges.items():
            later = judge.later_result()
            if later.verdict is Verdict.MISMATCH:
                later = replace(
                    later,
                    reason=f"in {name!r} for the tokens after the prompt, {later.reason}",
                    worst_feed=judge.closeness.worst_feed,
                )
            elif any(judge.closeness.failed_steps):
                only = "also" if 0 in judge.closeness.failed_steps else "only"
                reason = f"{name!r} differs {only} in the runs that read the cache"
                later = replace(later, verdict=Verdict.MISMATCH, reason=reason)
            results.append(later)
        return merge(results)

    def _warnings(self, result: CheckResult) -> list[str]:
        warnings = [*self._pairing.warnings, *self._baseline.warnings, *self._placement]
        if self._criteria.mask and not self._masked:
            warnings.append(f"the mask {self._criteria.mask!r} fits no output")
        if self._near_ties and result.near_ties:
            kinds = ", ".join(f"{count:,} of {op}" for op, count in self._near_ties.flips.items())
            warnings.append(f"decisions differ where their scores are within the tolerance and nearly tied: {kinds}")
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


def _pattern_of(names: list[str]) -> str:
    """Return a pattern for some names: their common start without a trailing index, and a star."""
    start = "".join(
        letters[0] for letters in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*names, strict=False))
    )
    return re.sub(r"\d.*", "", start) + "*"
