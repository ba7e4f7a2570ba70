"""The base class of the metrics whose limits are keys of a tolerance, and what they share."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation, Output
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.values import as_native, as_table, kind_of
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.roles.role import Role

ENOUGH_DECISIONS = 8
"""A model that is wrong half the time gets so many right in less than 1% of all checks."""
LATER_SLACK = 3
"""A few single tokens after a prompt may be this many times as far off as the mean of all prompts."""


class TaskMetric(Metric):
    """A built-in metric. It is made for one output, and knows which outputs its limit is meant for."""

    label: ClassVar[str]
    """The figure's name in text."""
    needs: ClassVar[str]
    """What it fits, for an error message."""
    is_smooth: ClassVar[bool] = False
    """Whether the figure follows even a small error, and so serves as the cost."""
    least_count: ClassVar[int] = 1
    """On how many rows or values a lenient metric may pass."""

    def __init__(self, limit: float | None = None, role: Role | None = None, lenient: bool = False) -> None:
        """A `lenient` metric is inconclusive unless there is enough data to rule out chance."""
        self.limit, self.role, self.lenient = limit, role, lenient
        self.total, self.count = 0.0, 0

    def suited(self, outputs: list[Output]) -> list[Output]:
        """Return those of the fitting outputs that a limit without an output's name is meant for."""
        return outputs

    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    def cost(self) -> float | None:
        return super().cost() if self.is_smooth else None

    def chance(self) -> float:
        """Return how far chance may have moved the figure."""
        return 0.0

    def result(self) -> OutputResult:
        result = self._judged(f"the {self.label}")
        if not self.lenient or self.limit is None or (value := self.value()) is None:
            return result
        if result.verdict is Verdict.MISMATCH and abs(value - self.limit) <= self.chance():
            return replace(
                result, verdict=Verdict.INCONCLUSIVE, reason=f"{result.reason}, which may be chance. Give more feeds"
            )
        if result.verdict is Verdict.PASS and self.count < self.least_count:
            reason = f"the {self.label} rests on too little to tell ({self.basis()}). Give more feeds"
            return replace(result, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return result

    def after_the_prompt(self) -> Metric | None:
        """Return the metric for the few tokens that test a decoder's cache, if there is one."""
        return type(self)(self.limit, self.role, lenient=True)


def share_slack(hits: float, total: float) -> float:
    """Return how far the true share may lie above a measured one, at 99% confidence (Wilson's interval)."""
    z2, share = 2.33**2, hits / total
    centre, spread = share + z2 / (2 * total), math.sqrt(z2 * (share * (1 - share) / total + z2 / (4 * total**2)))
    return (centre + spread) / (1 + z2 / total) - share


def comparable_arrays(observation: Observation) -> tuple[Array, Array] | None:
    """Return both values as arrays, without masked positions. None if their forms differ, as `Closeness` reports."""
    a, b = observation.reference, observation.candidate
    if (table := as_table(a)) is not None:
        a, b = table, as_table(b, list(a[0]))
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return None
    if a.shape != b.shape or kind_of(a.dtype) != kind_of(b.dtype):
        return None
    keep = observation.keep
    return (as_native(a), as_native(b)) if keep is None else (as_native(a[keep]), as_native(b[keep]))
