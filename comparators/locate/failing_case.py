"""Narrow a failed check to a single feed, on which `locate` and `reduce` then work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from onnxchain.comparators.compare import prepare_reference
from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.masks import kept_positions, mask_applies
from onnxchain.comparators.locate.layer_errors import error_of
from onnxchain.comparators.metrics.registry import built_in_metrics
from onnxchain.comparators.metrics.task_metric import TaskMetric
from onnxchain.comparators.metrics.tolerance import CLOSENESS_LIMITS, PRESETS, Tolerance
from onnxchain.comparators.metrics.values import compare_values, element_kind
from onnxchain.comparators.reference.baseline import Sample
from onnxchain.comparators.reference.recording import record
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.recurrence.decoder import find_decoder
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.precision import lowest
from onnxchain.runners.roles.outputs import output_roles
from onnxchain.runners.side import ModelSide, Side


class NotLocatedError(OnnxchainError):
    """No node can be blamed for a mismatch. The message says why."""


@dataclass(frozen=True)
class FailingCase:
    """The two sides of a failed check, with one feed on which they disagree."""

    reference: Side
    """The reference, whose outputs include every tensor that the candidate is compared with or takes as an input."""
    candidate: ModelSide
    number: int
    """The index of the feed in the original check."""
    feed: Feed
    candidate_feed: Feed
    expected: Mapping[str, Any]
    """The reference's value for each output that failed."""
    keeps: Mapping[str, Array | None]
    """For each output that failed, the positions to compare, or None for all of them."""
    tolerances: Mapping[str, Tolerance]
    """The tolerance of each output that failed. The key `""` covers all other tensors."""
    mask: str | None
    seed: int
    metrics: Mapping[str, TaskMetric] = field(default_factory=dict)
    """For each output that is judged by a smooth task metric, that metric, with nothing measured yet."""

    @property
    def reference_model(self) -> ModelSide:
        if not self.reference.traceable:
            raise NotLocatedError("that takes the graphs of both sides, and the reference has none")
        return self.reference.traceable

    @property
    def is_quantized(self) -> bool:
        """Whether the candidate is quantized and the reference is not, so that every layer differs a little."""
        return [side.precisions({})[""].is_quantized for side in (self.reference, self.candidate)] == [False, True]

    @property
    def limit(self) -> float:
        """The approximate relative error that the check allows."""
        limits = (tolerance.rel_l2 or tolerance.rtol for name, tolerance in self.tolerances.items() if name)
        return min(filter(None, limits), default=1e-4)

    @property
    def criteria(self) -> Criteria:
        """The criteria that repeat the check on this feed alone."""
        return self.criteria_for(self.feed, self.expected)

    def criteria_for(self, feed: Feed, outputs: Mapping[str, Any]) -> Criteria:
        """Return the criteria for one run of these models, or of parts of them, that gives some `outputs`.

        An intermediate tensor gets the tolerance of the output that it causes to fail.
        """
        floats = [name for name, value in outputs.items() if element_kind(value) == "float"]
        general = self.tolerances["" if outputs is self.expected else next(iter(self.expected))]
        tolerances = {"": general} if floats or general in PRESETS.values() else {}
        tolerances |= {name: self.tolerances[name] for name in floats if name in self.tolerances}
        is_decoder = find_decoder(self.reference.inputs, self.reference.outputs) is not None
        inputs = Inputs(seed=self.seed, feeds=[feed], generate=0 if is_decoder else None)
        return Criteria(inputs, tolerances, self.mask if self.mask in feed else None)

    def judge(self, expected: Callable[[str], Any], got: Callable[[str], Any]) -> tuple[bool, float]:
        """Compare other values for the failed outputs. Return whether any mismatches, and the largest error."""
        results = [compare_values(expected(n), got(n), self.tolerances[n], self.keeps[n]) for n in self.expected]
        return any(result.verdict is Verdict.MISMATCH for result in results), max(map(error_of, results))


def failed_outputs(result: CheckResult) -> list[str]:
    """Return the names of the outputs that mismatch."""
    return [name for name, output in result.outputs.items() if output.verdict is Verdict.MISMATCH]


def open_case(reference: Side, candidate: ModelSide, criteria: Criteria, result: CheckResult) -> FailingCase:
    """Rerun the reference, and build the case for the first feed on which the first mismatching output failed.

    If no output mismatches, the case has all judged outputs, on the feed where the first one has its largest error.
    """
    mismatching = failed_outputs(result) or list(result.outputs)
    failed = [name for name in mismatching if name in candidate.outputs]
    if not failed and result.cache and mismatching and set(result.cache) <= set(candidate.outputs):
        failed = [name for name in result.outputs if name in candidate.outputs]
    if not failed:
        raise NotLocatedError("the models differ in their inputs or outputs, which `onnxchain diff` lists")
    first = result.outputs[failed[0] if failed[0] in mismatching else mismatching[0]]
    number = (first.worst_feed if first.feed is None else first.feed) or 0
    exposed, pairing, request = prepare_reference(reference, candidate, criteria)
    with closing(record(exposed, replace(request, cache_by_value=["*"], first=number))) as baseline:
        presets = exposed.precisions(baseline.state), candidate.precisions(baseline.state)
        defaults = {n: PRESETS[lowest(side.get(n, side[""]) for side in presets)] for n in ("", *exposed.outputs)}
        given = {name: _per_feed(output.tolerance) for name, output in result.outputs.items()}
        tolerances = defaults | {name: tolerance for name, tolerance in given.items() if tolerance}
        tolerances[""] = _per_feed(criteria.tolerances.get("")) or defaults[""]
        masked = [name for name in failed if mask_applies(baseline.first_runs(), name, criteria.mask, candidate.graph)]
        stepper = candidate.stepper(candidate.following(baseline.state))
        metrics = {}
        for name in failed:
            trials = {name: [sample.outputs[name] for sample in baseline.first_runs()]}
            role = result.roles.get(name) or output_roles(candidate.graph, trials, {}).get(name)
            found = built_in_metrics(result.outputs[name].tolerance or PRESETS["fp32"], role)
            if smooth := [each for each in found if each.is_smooth]:
                metrics[name] = smooth[0]

        def case(sample: Sample, feed: Feed, names: list[str]) -> FailingCase:
            return FailingCase(
                exposed,
                candidate,
                number,
                feed,
                stepper.follow(sample.feed_with(pairing.inner_inputs) | feed),
                {name: sample.outputs[name] for name in names},
                {
                    name: kept_positions(sample, name, criteria.mask if name in masked else sample.mask)
                    for name in names
                },
                {name: tolerances[name] for name in ("", *names)},
                criteria.mask,
                criteria.inputs.seed,
                {name: metrics[name] for name in names if name in metrics},
            )

        runs = itertools.takewhile(lambda run: run[0].number <= number, baseline.with_state())
        own = (run for run in runs if run[0].number == number)
        if first.feed is not None and not first.step and failed[0] in mismatching and first.explained is None:
            return case(*next(own), failed)
        state = [name for name in baseline.state.values() if name in candidate.outputs and name not in failed]
        return _first_failing((case(*run, failed), case(*run, state) if state else None) for run in own)


def _first_failing(runs: Iterator[tuple[FailingCase, FailingCase | None]]) -> FailingCase:
    """Return the run to study, given each run of a feed as a case of the failed outputs and one of the state.

    The candidate gets the reference's state here, so that each run shows only its own error. That error is in an
    output, or else in the state that later runs read. If it is within the tolerance everywhere, the check failed on a
    limit over all feeds or on errors that add up, and the tolerance is lowered until the last run shows them.
    """
    wrong_state = runner = None
    with ExitStack() as stack:
        for case, state_case in runs:
            if runner is None or case.candidate.builds_for_feeds:
                stack.close()
                runner = stack.enter_context(case.candidate.start([case.candidate_feed], case.seed))
            actual = runner.infer(case.candidate_feed, check_inputs=False)
            fails, error = case.judge(case.expected.__getitem__, actual.get)
            if fails:
                return case
            if wrong_state is None and state_case and state_case.judge(state_case.expected.__getitem__, actual.get)[0]:
                wrong_state = state_case
    if wrong_state is None and not error:
        raise NotLocatedError("no single run shows a difference when both sides are given the same state")
    return wrong_state or replace(case, tolerances=dict.fromkeys(case.tolerances, Tolerance(rel_l2=error / 2)))


def _per_feed(tolerance: Tolerance | None) -> Tolerance | None:
    """Return the limits of a tolerance that can be checked on one feed, if it has any."""
    limits = {key: limit for key, limit in (tolerance.limits() if tolerance else {}).items() if key in CLOSENESS_LIMITS}
    return Tolerance(**limits) if limits else None  # type: ignore[arg-type]
