"""Polygraphy's compare functions as a tolerance, so that our own check can judge by them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.polygraphy.compare_funcs import ByOutput, option_for
from onnxchain.comparators.verdict import Verdict


def as_tolerances(functions: Sequence[ByOutput], reference_is_first: bool) -> dict[str, Tolerance]:
    """Return tolerances by output name. The functions are not symmetric, so it matters which side they get first."""
    options = [option for function in functions for option in vars(function).values()]
    names = dict.fromkeys(["", *(name for option in options if isinstance(option, Mapping) for name in option)])
    return {
        name: Tolerance(metrics=[_CompareFuncMetric(function, name, reference_is_first) for function in functions])
        for name in names
    }


@dataclass
class _CompareFuncMetric(Metric):
    """Holds if a compare function accepts every run."""

    function: ByOutput
    output: str
    """The name under which the function looks its thresholds up."""
    reference_is_first: bool
    failure: OutputResult | None = None

    @property
    def limits_text(self) -> str:
        given = {name: option_for(self.output, option, None) for name, option in vars(self.function).items()}
        return ", ".join(f"{name} {limit:g}" for name, limit in given.items() if isinstance(limit, float))

    def update(self, observation: Observation) -> None:
        sides = [{self.output: observation.reference}, {self.output: observation.candidate}]
        result = self.function(*(sides if self.reference_is_first else reversed(sides)))[self.output]
        if not result and self.failure is None:
            self.failure = OutputResult(verdict=Verdict.MISMATCH, reason=result.reason, feed=observation.number)

    def result(self) -> OutputResult:
        return self.failure or OutputResult(verdict=Verdict.PASS)
