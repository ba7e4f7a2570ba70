"""The mixed-precision search: convert, measure, and keep more nodes in float32 until the tolerance is met."""

from __future__ import annotations

from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.rounding.fp16_simulation import simulation
from onnxchain.comparators.tuning.fp16_diagnosis import Diagnosis
from onnxchain.comparators.tuning.fp16_variants import Variant, convert
from onnxchain.comparators.tuning.search import Budget, KeptNodes, Search, Trial, error_ratio
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph import Graph
from onnxchain.notes import WarningNote
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, memory_budget, trace


class MixedPrecisionSearch(Search[Variant]):
    """Searches for a small set of nodes to keep in float32, so that a model meets its tolerance."""

    def __init__(
        self,
        graph: Graph,
        reference: ModelSide,
        criteria: Criteria,
        budget: Budget,
        keep_io_types: bool,
        min_fp16_share: float,
    ) -> None:
        super().__init__(reference, criteria, budget)
        self._graph = graph
        # The simulation needs ONNX Runtime, whose optimizer can be turned off.
        self._backend = reference.backend if isinstance(reference.backend, OnnxrtBackend) else OnnxrtBackend()
        self.warnings: list[WarningNote] = []
        """About the variant that was validated last."""
        self._keep_io_types = keep_io_types
        self._min_fp16_share = min_fp16_share
        self._traced: tuple[object, Trace] | None = None

    def build(self, keeps: KeptNodes) -> Variant:
        return convert(self._graph, keeps, self._keep_io_types)

    def side(self, variant: Variant) -> ModelSide:
        return simulation(ModelSide("the float16 model", variant.graph, self._backend))

    def validate(self, baseline: Baseline, variant: Variant) -> CheckResult:
        """Check a variant in the simulation. As it is saved it rounds less, but has to load and pass too."""
        if not (result := super().validate(baseline, variant)):
            return result
        side, self.warnings = ModelSide("the float16 model", variant.graph, self._backend), []
        # ONNX Runtime's optimizer crashes on some float16 Transposes that feed a MatMul.
        as_saved = self.judge(baseline, replace(side, backend=replace(self._backend, isolate=True)))
        if as_saved.verdict is Verdict.ERROR:
            advice = "Set its optimization level to `extended`, at which the result passes"
            self.warnings.append(WarningNote(f"ONNX Runtime fails on the result: {as_saved.reason} {advice}"))
            as_saved = self.judge(baseline, replace(side, backend=self._backend.optimizing("extended")))
        return result if as_saved else as_saved

    def is_worthwhile(self, variant: Variant) -> bool:
        share = variant.fp16_share
        is_any = bool(variant.fp16_nodes or share) or not self._min_fp16_share
        return is_any and (share is None or share >= self._min_fp16_share)

    def propose(self, baseline: Baseline, trial: Trial[Variant]) -> KeptNodes:
        """Return more nodes to keep in float32, based on the feed that is most likely to show the error."""
        failing = {name: output for name, output in trial.result.outputs.items() if error_ratio(output) > self.margin}
        outputs = [name for name in failing if name in self.reference.outputs]
        if failing and not outputs:  # only the cache, by its effect on the other outputs
            outputs = [name for name in trial.result.outputs if name in self.reference.outputs]
        seed, (run, feed) = self.criteria.inputs.seed, _telling_run(baseline, list(failing.values()))
        if self._traced is None or self._traced[0] != (id(baseline), run):
            self._traced = (id(baseline), run), trace(SubmodelExtractor(self.reference, feed, seed), memory_budget())
        diagnosis = Diagnosis(self._traced[1], trial.variant)
        if (found := diagnosis.out_of_range()) or not outputs:
            return found
        side = self.side(trial.variant)
        diagnosis.measure(SubmodelExtractor(side, adapt_to(feed, side.inputs | side.optional_inputs), seed))
        share = min(1 - (self.margin / trial.error_ratio) ** 2, 0.9) + 0.05
        return diagnosis.wrong_integer(outputs) or diagnosis.largest_errors(outputs, share, not trial.result)


def _telling_run(baseline: Baseline, failing: list[OutputResult]) -> tuple[tuple[int, int], Feed]:
    """Return the number and step of a run that has failed, with its feed. Otherwise take the largest usual feed."""
    runs = (((sample.number, sample.step), feed, sample) for sample, feed in baseline.with_state())
    for output in failing:
        if (number := output.worst_feed if output.feed is None else output.feed) is not None:
            own = [(run, feed) for run, feed, _ in runs if run[0] == number]
            return next((each for each in own if each[0][1] == (output.step or 0)), own[0])
    usual = ((run, feed) for run, feed, sample in runs if not sample.is_probe)
    return max(usual, key=lambda each: sum(getattr(value, "size", 0) for value in each[1].values()))
