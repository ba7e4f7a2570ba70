"""The interface through which every figure of a check is accumulated."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import TASK_LIMITS, MetricScript, metric_name
from onnxchain.comparators.metrics.values import as_table, element_kind
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, OnnxchainError, one_line
from onnxchain.loaders.scripts import call_script
from onnxchain.runners.roles.role import Role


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
    texts: Sequence[tuple[str, str]] = ()
    """For each sample that ends with this run, the text of the reference and that of the candidate."""


@dataclass(frozen=True)
class Output:
    """What is known about one output of the reference, before it is judged."""

    name: str
    value: Any
    """Its value in the first run."""
    feed: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None
    role: Role | None = None
    """What it means, if that is known."""

    def __str__(self) -> str:
        if not isinstance(self.value, np.ndarray):
            return f"{self.name!r} (no tensor)"
        return f"{self.name!r} ({self.value.dtype.name.replace('object', 'string')}{list(self.value.shape)})"

    @property
    def kind(self) -> str:
        """`float`, `integer`, `bool` or `string`."""
        return element_kind(self.value)

    @property
    def has_rows(self) -> bool:
        """Whether it holds floats, with two or more along an axis, as class scores and embeddings do."""
        is_floats = self.is_tensor and self.kind == "float" and max(self.value.shape[1:] or self.value.shape or [0]) > 1
        return is_floats or as_table(self.value) is not None

    def is_surely(self, *kinds: str) -> bool:
        return self.role is not None and self.role.is_certain and self.role.kind in kinds

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, np.ndarray) and self.value.dtype.kind != "c"


class Metric:
    """Judges one output over all feeds. Pass an instance as a `tolerance`, and each output gets its own copy.

    A subclass sets `key` and `limit`, and implements `update` and `value`. Searches can then steer by it. One that
    implements `result` in place of `value` only passes or fails. Keep sums and counts, not arrays, so that a check of
    many feeds needs no more memory than of few.
    """

    key: ClassVar[str] = "value"
    """The name of its figure in reports."""
    is_minimum: ClassVar[bool] = False
    """Whether a higher value is better, so that the limit is a minimum."""
    limit: float | None = None
    """The worst value that passes. Without one, the figure is only shown."""

    def fits(self, output: Output) -> bool:
        """Return whether the metric can be computed for an output."""
        return True

    def update(self, observation: Observation) -> None:
        """Take in one run."""
        raise NotImplementedError(f"{type(self).__name__} does not implement update")

    def value(self) -> float | None:
        """Return the figure for all runs so far, or None if they gave nothing to measure."""
        raise NotImplementedError(f"{type(self).__name__} implements neither value nor result")

    def basis(self) -> str:
        """Return what backs the figure, such as `95 of 96 rows`."""
        return ""

    def error(self, value: float) -> float:
        """Convert a figure to a number that is 0 for equal outputs, and grows in proportion to their difference."""
        return 1 - value if self.is_minimum else value

    def cost(self) -> float | None:
        """Return a smooth measure of the harm, in which the errors of several layers add up. Searches rank by it.

        A metric that counts returns None, since a small error does not move it.
        """
        return None if (value := self.value()) is None else self.error(value) ** 2

    def result(self) -> OutputResult:
        """Return the verdict on all runs, with its `figures` and, unless it is a pass, its `reason`."""
        return self._judged(f"the {self.key}")

    def _judged(self, words: str) -> OutputResult:
        value, limit, basis = self.value(), self.limit, self.basis()
        if value is None:
            nothing = OutputResult(verdict=Verdict.INCONCLUSIVE, reason=f"no feed gave anything to measure {words} on")
            return OutputResult(verdict=Verdict.PASS) if limit is None else nothing
        figure: dict[str, Any] = {self.key: float(value)}
        figure = figure if self.key in TASK_LIMITS else {"figures": figure}
        result = OutputResult(
            verdict=Verdict.PASS, basis={self.key: basis} if basis else {}, cost=self.cost(), **figure
        )
        if limit is None:
            return result
        if (allowed := self.error(limit)) > 0 and not math.isnan(value):
            result = replace(result, usage=max(self.error(value), 0) / allowed)
        if (limit - value if self.is_minimum else value - limit) <= 1e-12:
            return result
        reason = f"{words} is {value:.4g}{basis and f' ({basis})'}, {'below' if self.is_minimum else 'above'} {limit:g}"
        return replace(result, verdict=Verdict.MISMATCH, reason=reason)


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

    def fits(self, output: Output) -> bool:
        return not callable(getattr(self._metric, "fits", None)) or bool(self._call("fits", output))

    def update(self, observation: Observation) -> None:
        self._call("update", observation)

    def result(self) -> OutputResult:
        result = self._call("result")
        if not isinstance(result, OutputResult):
            raise InputError(f"{self._name}.result must return an OutputResult, not {type(result).__name__}.")
        verdict, figures = Verdict(result.verdict), {name: float(value) for name, value in result.figures.items()}
        reason = None if verdict is Verdict.PASS else result.reason or f"{self._name} does not hold"
        return replace(result, verdict=verdict, reason=reason, figures=figures)

    def _call(self, method: str, *arguments: object) -> object:
        try:
            return getattr(self._metric, method)(*arguments)
        except OnnxchainError:
            raise
        except Exception as error:
            raise OnnxchainError(f"{self._name}.{method} failed: {type(error).__name__}: {one_line(error)}") from error
