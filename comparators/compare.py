"""Compare a candidate with a reference."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

from onnxchain._lazy import is_built_in
from onnxchain.comparators.criteria import Criteria, DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.freed_sizes import COPIES, InBatch, at_other_sizes, freed_axes
from onnxchain.comparators.judging.float16 import judge
from onnxchain.comparators.judging.near_ties import find_decisions
from onnxchain.comparators.latency import Workload, with_latency
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.pairing import Pairing, pair, with_common_types, with_encoders
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.reference.recording import Recorder, Request, record
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.frameworks.torch_module import as_reference_module, as_torch_module
from onnxchain.runners.base import Backend, BackendLike, BaseRunner, as_backend
from onnxchain.runners.inputs.feeds import adapt_to
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.inputs.recurrence.decoder import find_decoder
from onnxchain.runners.inputs.spec import Inputs, InputsLike, has_real_feeds
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.runner_side import RunnerSide
from onnxchain.runners.side import ModelSide, Side, label


def compare(
    reference: ModelSource | BaseRunner,
    candidate: ModelSource | BaseRunner,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: BackendLike = None,
    candidate_runner: BackendLike = None,
    max_slowdown: float | None = None,
    outputs: OutputsLike = None,
    detections: DetectionsLike = None,
    roles: RolesLike = None,
) -> CheckResult:
    """Run two models, runners or PyTorch modules on the same inputs, and check whether their outputs agree.

    A model runs on its own runner, by default ONNX Runtime. Without a tolerance, an error passes only if rounding
    explains it. `outputs` has the names or patterns of the outputs to judge, and `detections` names those to
    match as sets. `mask` names an input whose zeros mark positions to ignore. `roles` says what some inputs or outputs
    mean. With `max_slowdown`, the candidate may take at most that many times as long as the reference.

    A mismatch is reported in the result. Invalid arguments, or a model that does not run, raise an error.
    """
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections, roles, max_slowdown)
    return compare_sides(*open_sides(reference, candidate, reference_runner, candidate_runner), criteria)


def open_sides(
    reference: ModelSource | BaseRunner,
    candidate: ModelSource | BaseRunner,
    reference_runner: BackendLike,
    candidate_runner: BackendLike,
) -> tuple[Side, Side]:
    """Load both models, and return the reference side and the candidate side."""
    name, reference = label(reference, ""), as_reference_module(reference) or reference
    given = {"reference": (reference, reference_runner), "candidate": (candidate, candidate_runner)}
    models: dict[str, tuple[str, ModelSource, Backend]] = {}
    for role, (source, runner) in given.items():
        if as_torch_module(source):
            if runner is not None:
                raise InputError(f"the {role} is a PyTorch module, so leave out {role}_runner.")
        elif not isinstance(source, BaseRunner):
            models[role] = label(source, role), source, as_backend(runner)
        elif runner is not None:
            raise InputError(f"the {role} is a runner already, so leave out {role}_runner.")
        elif is_built_in(type(source)) and (recipe := source.to_backend()):  # its graph makes for better feeds
            models[role] = source.name, recipe[1], recipe[0]
    evaluation = Evaluation([model for _, model, _ in models.values()])
    loaded = {
        role: ModelSide(name, evaluation.graph(model), backend) for role, (name, model, backend) in models.items()
    }
    other = next((side.graph for side in loaded.values()), None)

    def side(source: Any, name: str | None = None) -> Side:
        module = as_torch_module(source)
        return TorchSide.open(module, other, name) if module else RunnerSide.describe(source, other)

    return loaded.get("reference") or side(reference, name), loaded.get("candidate") or side(candidate)


def compare_sides(reference: Side, candidate: Side, criteria: Criteria, recorder: Recorder = record) -> CheckResult:
    """Compare two loaded sides, as `compare` does. `recorder` supplies the reference's outputs."""
    for side in (reference, candidate):
        side.graph.validate()
    reference, candidate = with_common_types(*with_encoders(reference, candidate, criteria.inputs))
    criteria = criteria.generating(reference.graph) if not _lacks_cache(reference, candidate) else criteria
    reference, pairing, request = prepare_reference(reference, candidate, criteria)
    with closing(recorder(reference, request)) as baseline:
        if not reference.outputs:
            pairing = pair(reference, candidate, [*baseline.head[0].outputs, *baseline.cache_outputs]).selecting(
                criteria.outputs
            )
        if reference.noise != candidate.noise:
            baseline = replace(baseline, unrepeatable=baseline.noisy)
        result, timed = judge(reference, baseline, candidate, pairing, criteria, reference.precisions(baseline.state))
        result = replace(result, warnings=(*result.warnings, *reference.warnings()))
        if result and candidate.traceable:
            result = _with_freed_sizes(result, reference, baseline, candidate.traceable, criteria)
    if criteria.max_slowdown is None or result.verdict is Verdict.MISMATCH:
        return result
    taken = reference.inputs | reference.optional_inputs
    ours = [adapt_to(feed, taken) if taken else feed for feed, _ in timed]
    theirs = [feed for _, feed in timed]
    runs = (reference, Workload(ours)), (candidate, Workload(theirs))
    return with_latency(result, *runs, criteria.max_slowdown, criteria.inputs.seed)


def _with_freed_sizes(
    result: CheckResult, reference: Side, baseline: Baseline, candidate: ModelSide, criteria: Criteria
) -> CheckResult:
    """Check the sizes that only the candidate frees. Within a batch, each sample must give the reference's result."""
    batch, others = freed_axes(reference, candidate)
    if batch and not baseline.noisy:
        side = InBatch(candidate.name, candidate.graph, candidate.backend, batch)
        try:
            # The candidate is judged against its own single runs, which have passed, whatever the limits were.
            stacked = _within_a_batch(candidate, side, baseline, criteria)
            reason = stacked.reason if stacked.verdict is Verdict.MISMATCH else None
        except BackendError as error:
            reason = str(error)
        if reason:
            return replace(
                result,
                verdict=Verdict.MISMATCH,
                reason=f"the candidate frees the batch, but within a batch of {COPIES} feeds, {reason}",
            )
    return at_other_sizes(result, candidate, others, criteria.inputs.seed) if others else result


def _within_a_batch(candidate: ModelSide, batched: InBatch, baseline: Baseline, criteria: Criteria) -> CheckResult:
    names = candidate.inputs | candidate.optional_inputs
    feeds = [adapt_to(sample.outputs | sample.feed, names) for sample in baseline.first_runs()]
    same = Criteria(Inputs(feeds=feeds, seed=criteria.inputs.seed), mask=criteria.mask, outputs=criteria.outputs)
    return compare_sides(candidate, batched, same)


def prepare_reference(reference: Side, candidate: Side, criteria: Criteria) -> tuple[Side, Pairing, Request]:
    """Pair two sides. Return a reference that has all the tensors as outputs that this takes, and what to record."""
    pairing = pair(reference, candidate)
    pairing = pairing.selecting(criteria.outputs) if reference.outputs else pairing
    needed = pairing.outputs + pairing.inner_inputs
    reference = reference.exposing(needed)
    # Telling a near tie means running the reference again, on the cache that it had.
    by_value = ["*"] if reference.traceable and find_decisions(reference.graph) else criteria.named_outputs
    inputs = criteria.inputs
    if not (inputs.generate or inputs.state) and _lacks_cache(reference, candidate):
        inputs = replace(inputs, generate=0)
    taken = candidate.inputs if candidate.inputs or candidate.outputs else None
    reach = Reach() if has_real_feeds(inputs) else candidate.reach()
    if _counts_positions(reference) != _counts_positions(candidate) and candidate.inputs and reference.inputs:
        reach = replace(reach, takes_any_padding=False)
    request = Request(inputs, tuple(needed), tuple(by_value), taken, not candidate.builds_for_feeds, reach)
    return reference, pairing, request


def _counts_positions(side: Side) -> bool:
    decoder = find_decoder(side.inputs, side.outputs)
    return bool(decoder and not decoder.positions)


def _lacks_cache(reference: Side, candidate: Side) -> bool:
    """Return whether the reference is a decoder whose cache the candidate does not return."""
    decoder = find_decoder(reference.inputs, reference.outputs)
    return bool(decoder and candidate.outputs and not set(decoder.cache.values()) <= set(candidate.outputs))
