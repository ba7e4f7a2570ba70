"""Rounds of converting, measuring and keeping more, until a model is within its tolerance."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from onnxchain.comparators.baseline import Baseline
from onnxchain.comparators.compare import Criteria, judge
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.pairing import adapt_feed, pair
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.fp16_diagnosis import Diagnosis
from onnxchain.comparators.tuning.fp16_simulation import simulation
from onnxchain.comparators.tuning.fp16_variants import KeepReason, KeptNodes, Variant, convert
from onnxchain.comparators.verdict import Verdict
from onnxchain.comparators.verify import InconclusiveError
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph
from onnxchain.runners.side import Side
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, memory_budget, trace

_log = logging.getLogger(__name__)
_MARGIN = 0.8
"""Of the tolerance, the part that the tuning feeds may use up. The rest is for feeds that turn out worse."""
_MAX_ROUNDS, _MAX_RELEASES = 24, 8


@dataclass(frozen=True)
class Trial:
    version: Variant
    result: CheckResult

    @property
    def strain(self) -> float:
        """The error as a multiple of what is allowed."""
        return max(map(_strain, self.result.outputs.values()), default=math.inf)


class MixedPrecisionSearch:
    def __init__(
        self, graph: Graph, reference: Side, criteria: Criteria, keep_io_types: bool, least_half_share: float
    ) -> None:
        self._graph = graph
        self._reference = reference
        self._criteria = criteria
        self._keep_io_types = keep_io_types
        self._least_half_share = least_half_share
        self._traced: tuple[object, Trace] | None = None

    def tune(self, baseline: Baseline, keeps: KeptNodes) -> Trial:
        """The best version that it finds, which may still fail."""
        trial, added = self._try(baseline, keeps), list[KeptNodes]()
        while trial.strain > _MARGIN and len(added) < _MAX_ROUNDS:
            if not (more := self._diagnose(baseline, trial)):
                break
            _log.info("Keeping %d more nodes in float32", len(more))
            better = self._try(baseline, {**trial.version.keeps, **more})
            if not self._is_half_enough(better.version):
                break
            trial = better
            added.append(more)
        return self._release(baseline, trial, keeps, added) if trial.result else trial

    def judge(self, baseline: Baseline, side: Side) -> CheckResult:
        try:
            result = judge(self._reference.name, baseline, side, pair(self._reference, side), self._criteria)
        except BackendError as error:  # an overflow can end in a bad size or index
            return CheckResult(reference="", candidate=side.name, verdict=Verdict.ERROR, reason=str(error))
        if result.verdict is Verdict.INCONCLUSIVE:
            raise InconclusiveError(f"inconclusive: {result.reason}", result)
        return result

    def _is_half_enough(self, version: Variant) -> bool:
        """With everything in float32 any tolerance is met, and nothing is won."""
        share = version.half_share
        return bool(version.halved or share) and (share is None or share >= self._least_half_share)

    def _try(self, baseline: Baseline, keeps: KeptNodes) -> Trial:
        version = convert(self._graph, keeps, self._keep_io_types)
        return Trial(version, self.judge(baseline, simulation(version.graph)))

    def _diagnose(self, baseline: Baseline, trial: Trial) -> dict[str, KeepReason]:
        outputs = {name: output for name, output in trial.result.outputs.items() if _strain(output) > _MARGIN}
        known = [output.feed for output in outputs.values() if output.feed is not None]
        # Where no feed is known to be the one at fault, the largest is the likeliest.
        sizes = [sum(getattr(value, "size", 0) for value in feed.values()) for feed in baseline.feeds]
        feed, seed = baseline.feeds[known[0] if known else sizes.index(max(sizes))], self._criteria.inputs.seed
        if self._traced is None or self._traced[0] is not feed:
            self._traced = feed, trace(SubmodelExtractor(self._reference, feed, seed), memory_budget())
        diagnosis = Diagnosis(self._traced[1], trial.version)
        if (found := diagnosis.out_of_range()) or not outputs:
            return found
        side = simulation(trial.version.graph)
        diagnosis.measure(SubmodelExtractor(side, adapt_feed(feed, side.graph), seed))
        share = min(1 - (_MARGIN / trial.strain) ** 2, 0.9) + 0.05
        return diagnosis.wrong_integer(outputs) or diagnosis.largest_errors(outputs, share, not trial.result)

    def _release(self, baseline: Baseline, trial: Trial, fixed: KeptNodes, added: list[KeptNodes]) -> Trial:
        """Give back what later rounds made needless: the keeps of a round, or if they are few, each by itself."""
        names = [name for name in trial.version.keeps if name not in fixed]
        groups = [[name] for name in names] if 1 < len(names) <= _MAX_RELEASES else [list(one) for one in added[:-1]]
        for group in groups[:_MAX_RELEASES]:
            keeps = {name: keep for name, keep in trial.version.keeps.items() if name in fixed or name not in group}
            # A node that is near overflow stays, even if these feeds do without it.
            if any(trial.version.keeps[name].is_for_range for name in group if name in trial.version.keeps):
                continue
            leaner = self._try(baseline, keeps)
            if leaner.result and leaner.strain <= max(_MARGIN, trial.strain):
                trial = leaner
        return trial


def _strain(output: OutputResult) -> float:
    tolerance, ratios = output.tolerance, [0.0]
    if tolerance is not None:
        limits = (output.rel_l2, tolerance.rel_l2), (output.worst_row, tolerance.worst_row or tolerance.rel_l2)
        ratios += (error / limit for error, limit in limits if error and limit)
    return max(ratios) if output.verdict is Verdict.PASS or max(ratios) > 1 else math.inf
