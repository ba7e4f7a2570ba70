"""Judging a float16 candidate as float16 hardware would compute it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.judgement import Judgement
from onnxchain.comparators.pairing import Pairing
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.rounding.fp16_simulation import has_more_float16, hides_float16, simulation
from onnxchain.errors import InputError
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.precision import Precision
from onnxchain.runners.side import ModelSide, Side


def judge(
    reference: Side | str,
    baseline: Baseline,
    candidate: Side,
    pairing: Pairing,
    criteria: Criteria,
    presets: Mapping[str, str],
) -> tuple[CheckResult, list[tuple[Feed, Feed]]]:
    """Judge a candidate as hardware would compute it, and return the result with the `timed_feeds`.

    A CPU backend computes float16 nodes in float32, which hides overflow. So a simulation of those has to pass too.
    """
    simulated = as_judged(reference, candidate, presets)
    if simulated is candidate:
        judgement = Judgement(reference, baseline, candidate, pairing, criteria, presets)
        return judgement.run(), judgement.timed_feeds
    # The simulation runs on ONNX Runtime, so that has only to show that it runs the model as it is.
    is_runtime = isinstance(candidate, ModelSide) and isinstance(candidate.backend, OnnxrtBackend)
    baseline = baseline if is_runtime else baseline.stored()
    if is_runtime:
        _run_once(candidate, baseline, pairing, criteria)
    elif not (result := (judgement := Judgement(reference, baseline, candidate, pairing, criteria, presets)).run()):
        return result, judgement.timed_feeds
    judgement = Judgement(reference, baseline, simulated, pairing, criteria, presets)
    exact = judgement.run()
    return exact if is_runtime or not exact else result, judgement.timed_feeds


def _run_once(candidate: Side, baseline: Baseline, pairing: Pairing, criteria: Criteria) -> None:
    stepper = candidate.stepper(candidate.following(baseline.state))
    with suppress(InputError):  # a judgement reports that the candidate does not take the feed
        feed = stepper.follow(baseline.head[0].feed_with(pairing.inner_inputs))
        with candidate.start([feed], criteria.inputs.seed) as runner:
            runner.infer(feed, check_inputs=False)


def as_judged(reference: Side | str, candidate: Side, reference_presets: Mapping[str, str]) -> Side:
    """Return the simulation of a float16 candidate on the CPU, unless the reference has the same in float16."""
    if (model := candidate.traceable) is None or not hides_float16(model):
        return candidate
    if Precision.FP16 not in reference_presets.values():
        return simulation(model)
    other = None if isinstance(reference, str) else reference.traceable
    return simulation(model) if other and has_more_float16(other.graph, model.graph) else candidate
