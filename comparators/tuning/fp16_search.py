"""The mixed-precision search: convert, measure, and keep more nodes in float32 until the tolerance is met."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.judgement import Judgement
from onnxchain.comparators.metrics.output_result import OutputResult, task_figures
from onnxchain.comparators.pairing import pair
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.fp16_diagnosis import Diagnosis
from onnxchain.comparators.tuning.fp16_simulation import simulation
from onnxchain.comparators.tuning.fp16_variants import KeepReason, KeptNodes, Variant, convert
from onnxchain.comparators.verdict import Verdict
from onnxchain.comparators.verify import InconclusiveError
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, memory_budget, trace

_log = logging.getLogger(__name__)
_MARGIN = 0.8
"""The fraction of the tolerance that the tuning feeds may use. The rest is headroom for feeds with larger errors."""
_MAX_ROUNDS, _MAX_RELEASES = 24, 8
_PLAIN_BACKEND = OnnxrtBackend(optimization_level="extended")
"""The backend for the converted model. At level `all`, ONNX Runtime crashes on some float16 Transposes that feed a
MatMul."""


@dataclass(frozen=True)
class Trial:
    """A mixed-precision variant, with the result of checking it."""

    variant: Variant
    result: CheckResult

    @property
    def error_ratio(self) -> float:
        """The largest output error divided by its limit. A value above 1 fails the check."""
        return max(map(_error_ratio, self.result.outputs.values()), default=math.inf)


class MixedPrecisionSearch:
    """Searches for a small set of nodes to keep in float32, so that a model meets its tolerance."""

    def __init__(
        self, graph: Graph, reference: ModelSide, criteria: Criteria, keep_io_types: bool, min_fp16_share: float
    ) -> None:
        self._graph = graph
        self._reference = reference
        self._criteria = criteria
        self._keep_io_types = keep_io_types
        self._min_fp16_share = min_fp16_share
        self._traced: tuple[object, Trace] | None = None

    def tune(self, baseline: Baseline, keeps: KeptNodes) -> Trial:
        """Return the best variant found, starting with the nodes in `keeps`. It may still fail the check."""
        trial, added = self._try(baseline, keeps), list[KeptNodes]()
        while trial.error_ratio > _MARGIN and len(added) < _MAX_ROUNDS:
            if not (more := self._diagnose(baseline, trial)):
                break
            _log.info("Keeping %d more nodes in float32", len(more))
            better = self._try(baseline, {**trial.variant.keeps, **more})
            if not self._has_enough_fp16(better.variant):
                break
            trial = better
            added.append(more)
        return self._release(baseline, trial, keeps, added) if trial.result else trial

    def validate(self, baseline: Baseline, variant: Variant) -> CheckResult:
        """Check a variant in the simulation. As it is saved it rounds less, but has to load and pass too."""
        result = self.judge(baseline, simulation(variant.graph))
        as_saved = result and self.judge(baseline, ModelSide("the float16 model", variant.graph, _PLAIN_BACKEND))
        return result if as_saved else as_saved

    def judge(self, baseline: Baseline, side: ModelSide) -> CheckResult:
        """Check a side against a baseline. A backend error gives `ERROR`, and an inconclusive check raises."""
        try:
            pairing = pair(self._reference, side).selecting(self._criteria.outputs)
            result = Judgement(
                self._reference, baseline, side, pairing, self._criteria, {"": "fp16"}, default="fp16"
            ).run()
        except BackendError as error:  # an overflow can lead to an invalid size or index
            return CheckResult(reference="", candidate=side.name, verdict=Verdict.ERROR, reason=str(error))
        if result.verdict is Verdict.INCONCLUSIVE:
            raise InconclusiveError(f"inconclusive: {result.reason}", result)
        return result

    def _has_enough_fp16(self, variant: Variant) -> bool:
        """Return whether enough of a variant is float16. A float32 model meets any tolerance, but gains nothing."""
        share = variant.fp16_share
        is_any = bool(variant.fp16_nodes or share) or not self._min_fp16_share
        return is_any and (share is None or share >= self._min_fp16_share)

    def _try(self, baseline: Baseline, keeps: KeptNodes) -> Trial:
        variant = convert(self._graph, keeps, self._keep_io_types)
        return Trial(variant, self.judge(baseline, simulation(variant.graph)))

    def _diagnose(self, baseline: Baseline, trial: Trial) -> dict[str, KeepReason]:
        """Return more nodes to keep in float32, based on the feed that is most likely to show the error."""
        failing = {name: output for name, output in trial.result.outputs.items() if _error_ratio(output) > _MARGIN}
        outputs = [name for name in failing or () if name in self._reference.outputs]
        if failing and not outputs:  # only the cache, by its effect on the other outputs
            outputs = [name for name in trial.result.outputs if name in self._reference.outputs]
        seed, (run, feed) = self._criteria.inputs.seed, _telling_run(baseline, list(failing.values()))
        if self._traced is None or self._traced[0] != (id(baseline), run):
            self._traced = (id(baseline), run), trace(SubmodelExtractor(self._reference, feed, seed), memory_budget())
        diagnosis = Diagnosis(self._traced[1], trial.variant)
        if (found := diagnosis.out_of_range()) or not outputs:
            return found
        side = simulation(trial.variant.graph)
        diagnosis.measure(SubmodelExtractor(side, adapt_to(feed, side.inputs | side.optional_inputs), seed))
        share = min(1 - (_MARGIN / trial.error_ratio) ** 2, 0.9) + 0.05
        return diagnosis.wrong_integer(outputs) or diagnosis.largest_errors(outputs, share, not trial.result)

    def _release(self, baseline: Baseline, trial: Trial, fixed: KeptNodes, added: list[KeptNodes]) -> Trial:
        """Convert nodes back to float16 where later rounds made it unnecessary to keep them.

        The nodes of each round are tried as a group. If only a few nodes were kept, they are tried one at a time.
        """
        names = [name for name in trial.variant.keeps if name not in fixed]
        groups = (
            [[name] for name in names]
            if 1 < len(names) <= _MAX_RELEASES
            else [list(round_keeps) for round_keeps in added[:-1]]
        )
        for group in groups[:_MAX_RELEASES]:
            keeps = {name: keep for name, keep in trial.variant.keeps.items() if name in fixed or name not in group}
            # A node that is near overflow stays in float32, even if these feeds pass without that.
            if any(trial.variant.keeps[name].is_for_range for name in group if name in trial.variant.keeps):
                continue
            leaner = self._try(baseline, keeps)
            if leaner.result and leaner.error_ratio <= max(_MARGIN, trial.error_ratio):
                trial = leaner
        return trial


def _telling_run(baseline: Baseline, failing: list[OutputResult]) -> tuple[tuple[int, int], Feed]:
    """Return the number and step of a run that has failed, with its feed. Otherwise take the largest usual feed."""
    runs = (((sample.number, sample.step), feed, sample) for sample, feed in baseline.with_state())
    for output in failing:
        if (number := output.worst_feed if output.feed is None else output.feed) is not None:
            own = [(run, feed) for run, feed, _ in runs if run[0] == number]
            return next((each for each in own if each[0][1] == (output.step or 0)), own[0])
    usual = ((run, feed) for run, feed, sample in runs if not sample.is_probe)
    return max(usual, key=lambda each: sum(getattr(value, "size", 0) for value in each[1].values()))


def _error_ratio(output: OutputResult) -> float:
    """Return an output's error divided by its limit, or infinity if it fails for another reason."""
    tolerance, ratios = output.tolerance, [0.0]
    if tolerance is not None:
        limits = (output.rel_l2, tolerance.rel_l2), (output.worst_row, tolerance.worst_row or tolerance.rel_l2)
        ratios += (error / limit for error, limit in limits if error and limit)
        for key, value in task_figures(output).items():
            # These grow with the square of the error, or about so.
            if (limit := tolerance.limits().get(key)) and key in ("kl", "mean_cosine") and limit != 1:
                ratios.append(math.sqrt(value / limit if key == "kl" else (1 - value) / (1 - limit)))
    return max(ratios) if output.verdict is Verdict.PASS or max(ratios) > 1 else math.inf
