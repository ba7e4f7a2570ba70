"""Compare a candidate model with a reference, and decide the verdict."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from onnxchain.comparators.baseline import Baseline, is_blank, record
from onnxchain.comparators.latency import with_latency
from onnxchain.comparators.masks import masks_for, require_mask_input
from onnxchain.comparators.metrics import precision
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.precision import preset_of
from onnxchain.comparators.metrics.tolerance import (
    PRESETS,
    Tolerance,
    ToleranceLike,
    parse_tolerances,
    require_known_outputs,
)
from onnxchain.comparators.metrics.values import compare_values, merge, with_histogram
from onnxchain.comparators.pairing import Pairing, pair
from onnxchain.comparators.results import CheckResult, largest_error
from onnxchain.comparators.verdict import Verdict, worst
from onnxchain.errors import BackendError, InputError, listed
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.feeds import Feed, check_feed, feed_shapes, model_inputs
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs
from onnxchain.runners.registry import as_backend
from onnxchain.runners.side import Side, label

_log = logging.getLogger(__name__)
_QUANTIZED_WARNING_ERROR = 5e-3
"""Two quantized models that pass with a larger error get a warning, since the int8 preset is loose."""
_SUPPLY_FEEDS = "Supply real feeds (`--inputs`, or `files` under `inputs`)"
_Masks = Mapping[str, list[Array | None]]
"""For each output to compare and each feed, the positions to compare, or None for all of them."""
Recorder = Callable[[Side, Inputs, Graph], Baseline]
"""A function that returns the reference's baseline: `record`, or a cached version of it."""


@dataclass(frozen=True)
class Criteria:
    """The settings of a check: its inputs, and the limits that the candidate must meet."""

    inputs: Inputs = field(default_factory=Inputs)
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    mask: str | None = None
    max_slowdown: float | None = None

    def __post_init__(self) -> None:
        if self.max_slowdown is not None and not 0 < self.max_slowdown < math.inf:
            raise InputError(f"max_slowdown must be a ratio above 0, such as 1.1, not {self.max_slowdown}.")

    def with_default(self, *presets: str) -> Criteria:
        """Return a copy in which outputs without a tolerance get the lowest-precision one of `presets`."""
        return replace(self, tolerances={"": PRESETS[precision.lowest(presets)], **self.tolerances})


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: str | Backend | None = None,
    candidate_runner: str | Backend | None = None,
    max_slowdown: float | None = None,
) -> CheckResult:
    """Run two models on the same inputs, and check whether their outputs agree.

    Each model runs on its own runner, by default ONNX Runtime. The default tolerance follows the lowest precision on
    either side. `mask` names an input whose zeros mark positions to ignore. With `max_slowdown`, the candidate may take
    at most that many times as long as the reference.

    A mismatch is reported in the result. Invalid arguments, or a model that does not run, raise an error.
    """
    criteria = Criteria(as_inputs(inputs), parse_tolerances(tolerance), mask, max_slowdown)
    return compare_sides(*open_sides(reference, candidate, reference_runner, candidate_runner), criteria)


def open_sides(
    reference: ModelSource,
    candidate: ModelSource,
    reference_runner: str | Backend | None,
    candidate_runner: str | Backend | None,
) -> tuple[Side, Side]:
    """Load both models, and pair each with its backend. Return the reference side and the candidate side."""
    backends = as_backend(reference_runner), as_backend(candidate_runner)
    evaluation = Evaluation([reference, candidate])
    return (
        Side(label(reference, "reference"), evaluation.graph(reference), backends[0]),
        Side(label(candidate, "candidate"), evaluation.graph(candidate), backends[1]),
    )


def compare_sides(reference: Side, candidate: Side, criteria: Criteria, recorder: Recorder = record) -> CheckResult:
    """Compare two loaded sides, as `compare` does. `recorder` supplies the reference's outputs."""
    reference.graph.validate()
    candidate.graph.validate()
    pairing = pair(reference, candidate)
    require_known_outputs(criteria.tolerances, reference.outputs + candidate.outputs)
    require_mask_input(criteria.mask, model_inputs(reference.graph))
    baseline = recorder(reference.exposing(pairing.outputs + pairing.inner_inputs), criteria.inputs, candidate.graph)

    if reference.noise != candidate.noise:
        baseline = replace(baseline, unrepeatable=baseline.noisy)
    result = judge_by_presets(reference.name, baseline, candidate, pairing, criteria, preset_of(reference))
    if criteria.max_slowdown is None or result.verdict is Verdict.MISMATCH:
        return result
    timed = (reference, baseline.feeds), (candidate, _candidate_feeds(baseline, candidate, pairing))
    return with_latency(result, *timed, criteria.max_slowdown, criteria.inputs.seed)


def judge_by_presets(
    reference: str, baseline: Baseline, candidate: Side, pairing: Pairing, criteria: Criteria, preset: str
) -> CheckResult:
    """Run the candidate and compare it with a baseline, choosing the default tolerance by precision.

    The default is the reference's `preset` or the candidate's, whichever has the lower precision.
    """
    presets = preset, preset_of(candidate)
    result = judge(reference, baseline, candidate, pairing, criteria.with_default(*presets))
    error = largest_error(result)
    if result and set(presets) == {"int8"} and not criteria.tolerances and error > _QUANTIZED_WARNING_ERROR:
        warning = (
            f"both sides are quantized, yet they differ by a relative L2 error of {error:.2g}. "
            "If they should be the same model, give a tolerance"
        )
        return replace(result, warnings=(*result.warnings, warning))
    return result


def judge(reference: str, baseline: Baseline, candidate: Side, pairing: Pairing, criteria: Criteria) -> CheckResult:
    """Run the candidate and compare it with a baseline. `criteria` must include a default tolerance."""
    warnings = pairing.warnings + baseline.warnings
    for tolerance in set(criteria.tolerances.values()):
        if (tolerance.rel_l2 or 0) >= 1 and tolerance == Tolerance(tolerance.rel_l2):
            warnings.append(f"under a relative L2 error of {tolerance.rel_l2:g}, even an output of zeros passes")
    result = CheckResult(
        reference=reference,
        candidate=candidate.name,
        verdict=Verdict.MISMATCH,
        seed=criteria.inputs.seed,
        feeds=tuple(map(feed_shapes, baseline.feeds)),
        warnings=tuple(warnings),
    )
    try:
        feeds = _candidate_feeds(baseline, candidate, pairing)
    except InputError as error:
        return replace(result, reason=f"the candidate does not take the reference's inputs: {error}")
    masks = {name: masks_for(baseline, name, criteria.mask, candidate.graph) for name in pairing.outputs}
    if criteria.mask and all(keeps[0] is None for keeps in masks.values()):
        result = replace(result, warnings=(*result.warnings, f"the mask {criteria.mask!r} fits no output"))
    _log.info("Loading %s", candidate.name)
    with candidate.start(feeds, criteria.inputs.seed) as runner:
        outputs = _compare_outputs(baseline, candidate.name, runner, feeds, masks, criteria)
        versions = {"reference": baseline.version, "candidate": runner.library_version()}
    result = replace(result, versions={side: version for side, version in versions.items() if version})
    verdict, reason, outputs = _conclude(baseline, outputs, masks)
    return replace(result, verdict=verdict, reason=reason, outputs=outputs)


def _candidate_feeds(baseline: Baseline, candidate: Side, pairing: Pairing) -> list[Feed]:
    feeds = []
    for feed, outputs in zip(baseline.feeds, baseline.outputs, strict=True):
        feeds.append(pairing.feed_for(candidate, feed, outputs))
        check_feed(feeds[-1], model_inputs(candidate.graph), model_inputs(candidate.graph, with_default=True))
    return feeds


def _compare_outputs(
    baseline: Baseline, candidate: str, runner: BaseRunner, feeds: list[Feed], masks: _Masks, criteria: Criteria
) -> dict[str, OutputResult]:
    results: dict[str, list[OutputResult]] = {name: [] for name in masks}
    _log.info("Running %s", candidate)
    for number, (feed, expected) in enumerate(zip(feeds, baseline.outputs, strict=True)):
        try:
            actual = runner.infer(feed, check_inputs=False)
        except BackendError as error:
            shapes = ", ".join(f"{n} {list(shape)}" for n, shape in feed_shapes(feed).items())
            raise BackendError(f"{candidate} fails on feed {number} ({shapes}): {error}") from error
        for name in masks:
            if name not in actual:
                reason = f"the candidate has no such output, only {listed(actual, 4)}"
                results[name].append(OutputResult(verdict=Verdict.MISMATCH, reason=reason))
                continue
            tolerance = criteria.tolerances.get(name, criteria.tolerances[""])
            result = compare_values(expected[name], actual[name], tolerance, masks[name][number])
            result = with_histogram(result, expected[name], actual[name], masks[name][number])
            if name in baseline.unrepeatable:
                result = replace(result, verdict=Verdict.INCONCLUSIVE, reason="the reference differs from run to run")
            results[name].append(result if result.verdict is Verdict.PASS else replace(result, feed=number))
    return {name: merge(per_feed) for name, per_feed in results.items()}


def _conclude(
    baseline: Baseline, outputs: dict[str, OutputResult], masks: _Masks
) -> tuple[Verdict, str | None, dict[str, OutputResult]]:
    """Return the check's verdict, its reason, and the output results with any doubts added.

    A check in which all outputs agree is still inconclusive if none of them could have shown a difference.
    """
    verdict = worst(result.verdict for result in outputs.values())
    for name, result in outputs.items():
        if result.verdict is verdict is Verdict.MISMATCH:
            # Name the feed: the reason quotes the first feed that failed, but the table shows the worst of all feeds.
            where = f", on feed {result.feed}" if len(baseline.feeds) > 1 and result.feed is not None else ""
            return verdict, f"output {name!r}: {result.reason}{where}", outputs
        if result.verdict is verdict is Verdict.INCONCLUSIVE:
            advice = "that turn its randomness off, or compare a part of the model without random ops."
            return verdict, f"output {name!r}: {result.reason}. {_SUPPLY_FEEDS} {advice}", outputs
    if not outputs:
        return Verdict.INCONCLUSIVE, "the candidate has no output that the reference computes.", outputs

    doubts = {name: doubt for name in outputs if (doubt := _doubt(baseline, name, masks[name]))}
    if len(doubts) < len(outputs):
        noted = {n: replace(outputs[n], warnings=(*outputs[n].warnings, doubt)) for n, doubt in doubts.items()}
        return Verdict.PASS, None, outputs | noted
    name, doubt = next(iter(doubts.items()))
    reason = f"output {name!r}: {doubt}, so the check shows nothing. {_SUPPLY_FEEDS}, or ranges for generated ones."
    marked = {n: replace(outputs[n], verdict=Verdict.INCONCLUSIVE, reason=doubt) for n, doubt in doubts.items()}
    return Verdict.INCONCLUSIVE, reason, marked


def _doubt(baseline: Baseline, name: str, keeps: list[Array | None]) -> str | None:
    """Return why agreement on an output proves little, or None if there is no reason to doubt it."""
    values = (out[name] if keep is None else out[name][keep] for out, keep in zip(baseline.outputs, keeps, strict=True))
    if all(map(is_blank, values)):
        return "the reference is empty or NaN on every feed"
    return "the reference does not respond to the generated inputs" if name in baseline.unresponsive else None
