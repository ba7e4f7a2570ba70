"""The interface through which every figure of a check is accumulated."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import MetricScript, metric_name
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, OnnxchainError, one_line
from onnxchain.loaders.scripts import call_script


@dataclass(frozen=True)
class Observation:
    """The values that both sides gave for one output in one run. Do not modify them."""

    reference: Any
    candidate: Any
    feed: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None
    """The true classes, if the inputs have `labels`."""
    keep: Any = None
    """If a mask applies, a boolean array over the leading axes that is true at the positions to compare."""
    number: int = 0
    """The index of the feed."""
    step: int = 0
    """If state is fed back, the number of runs that came before on this feed."""
    is_probe: bool = False
    """Whether the feed was generated for an edge case, such as the greatest length."""


class Metric:
    """Judges one output over all feeds. Pass an instance as a `tolerance`, and each output gets its own copy.

    A metric should keep sums and counts, not arrays, so that a check of many feeds needs no more memory than of few.
    """

    def update(self, observation: Observation) -> None:
        """Take in one run."""
        raise NotImplementedError(f"{type(self).__name__} does not implement update")

    def result(self) -> OutputResult:
        """Return the verdict on all runs, with its `figures` and, unless it is a pass, its `reason`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement result")


class UserMetric(Metric):
    """A fresh copy of a user's metric, whose mistakes become errors that name it."""

    def __init__(self, prototype: Any) -> None:
        self._name = metric_name(prototype)
        is_script = isinstance(prototype, MetricScript)
        self._metric = (
            call_script(prototype.script, prototype.name, **prototype.args or {})
            if is_script
            else copy.deepcopy(prototype)
        )

    def update(self, observation: Observation) -> None:
        self._call("update", observation)

    def result(self) -> OutputResult:
        result = self._call("result")
        if not isinstance(result, OutputResult):
            raise InputError(f"{self._name}.result must return an OutputResult, not {type(result).__name__}.")
        verdict, figures = Verdict(result.verdict), {name: float(value) for name, value in result.figures.items()}
        reason = None if verdict is Verdict.PASS else result.reason or f"{self._name} does not hold"
        return replace(result, verdict=verdict, reason=reason, figures=figures)

    def _call(self, method: str, *arguments: Observation) -> object:
        try:
            return getattr(self._metric, method)(*arguments)
        except OnnxchainError:
            raise
        except Exception as error:
            raise OnnxchainError(f"{self._name}.{method} failed: {type(error).__name__}: {one_line(error)}") from error
