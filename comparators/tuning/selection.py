"""Choosing the fastest or the smallest of several ways to change a model. `Optimize` and `AutoQuantize` are this."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.results import CheckResult, describe_figures, largest_error, tried_row, unjudged_notes
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.meter import LEAST_GAIN, Measured, Meter
from onnxchain.comparators.tuning.quantization_search import QuantizationSearch
from onnxchain.comparators.tuning.quantize_static import QuantizeStatic
from onnxchain.comparators.tuning.quantize_weights import QuantizeWeights
from onnxchain.comparators.tuning.search import Budget, KeptNodes, Outcome
from onnxchain.errors import InputError, counted, listed
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import quantize
from onnxchain.loaders.quantize_dynamic import QuantizeDynamic
from onnxchain.notes import StepCall, Tried
from onnxchain.runners.base import Backend

_log = logging.getLogger(__name__)
Goal: TypeAlias = Literal["speed", "size"]
_MOST_EXPLAINED = 6
"""Up to this many raised nodes each get their share of the error in a note."""
_QUANTIZERS = {kind.__name__: kind for kind in (QuantizeStatic, QuantizeDynamic, QuantizeWeights)}
_STATIC = "static int8", StepCall("QuantizeStatic", {"hold_out": True})
_DYNAMIC = "dynamic int8", StepCall("QuantizeDynamic", {"op_types": ["MatMul", "Gather", "LSTM", "Attention"]})
_FOUR = "4-bit weights", StepCall("QuantizeWeights", {"hold_out": True})
_EIGHT = "8-bit weights", StepCall("QuantizeWeights", {"bits": 8, "block_size": 128, "hold_out": True})
"""At 8 bits a larger block loses nothing, and is faster."""


def require_goal(goal: str) -> None:
    if goal not in ("speed", "size"):
        raise InputError(f"goal must be 'speed' or 'size', not {goal!r}.")


@dataclass(frozen=True)
class Form:
    """A model that holds the tolerance, with the plain steps that make it."""

    title: str
    steps: tuple[StepCall, ...]
    measured: Measured
    result: CheckResult | None = None
    notes: Sequence[str] = ()
    is_rounded: bool = False

    @property
    def graph(self) -> Graph:
        return self.measured.graph


@dataclass
class Selection:
    """Holds the best form so far, and a row for each that was tried."""

    meter: Meter
    data: DataSplit
    criteria: Criteria
    budget: Budget
    goal: Goal
    target: Backend
    best: Form | None = None
    failed: Outcome[Any] | None = None
    """The last search that did not reach the tolerance."""
    rows: dict[str, Tried] = field(default_factory=dict)

    def cost(self, measured: Measured) -> float:
        return measured.seconds if self.goal == "speed" and measured.seconds is not None else measured.bytes

    def measure(self, graph: Graph) -> Measured:
        return self.meter.measure(graph, self.best.measured if self.best else None)

    def would_gain(self, measured: Measured) -> bool:
        is_better = self.best is None or self.cost(measured) <= LEAST_GAIN * self.cost(self.best.measured)
        return is_better and measured.seconds != math.inf

    def offer(self, form: Form) -> None:
        """Keep a form if it is the best so far."""
        gains = self.would_gain(form.measured)
        self.record(form.title, "the best so far" if gains else self.no_gain(form.measured), form.measured, form.result)
        if not form.steps and form.result is None:  # it is the reference itself
            self.rows[form.title] = replace(self.rows[form.title], error=0.0, figure="0")
        if not gains:
            return
        if earlier := self.best:
            remark = f"{form.title} is {'faster' if self.goal == 'speed' and self.meter.can_run else 'smaller'}"
            self.rows[earlier.title] = replace(self.rows[earlier.title], remark=remark, is_chosen=False)
        self.rows[form.title], self.best = replace(self.rows[form.title], remark="chosen", is_chosen=True), form

    def record(self, title: str, why: str, measured: Measured | None = None, result: CheckResult | None = None) -> None:
        _log.info("%s: %s", title.capitalize(), why)
        seconds = measured.seconds if measured and measured.seconds != math.inf else None
        self.rows[title] = tried_row(title, measured.bytes if measured else None, seconds, result, why.rstrip("."))

    def no_gain(self, measured: Measured) -> str:
        if measured.seconds == math.inf or self.best is None:
            return f"{self.meter.name} fails on it"
        return f"not {1 - LEAST_GAIN:.0%} {'faster' if self.goal == 'speed' else 'smaller'} than {self.best.title}"

    def has_time_for(self, title: str) -> bool:
        if has_time := bool(self.budget.left) or not self.rows:
            _log.info("Trying %s", title)
        else:
            self.record(title, "not tried, since the budget is spent")
        return has_time

    def quantizers(self, graph: Graph) -> list[tuple[str, StepCall]]:
        """Return the quantizers that suit a model and the target, the most promising first."""
        layers = [layer for layer in quantize.find_layers(graph).values() if not layer.is_small_table]
        sizes = {kind: sum(layer.size for layer in layers if layer.kind == kind) for kind in ("conv", "matrix")}
        dynamic = [_DYNAMIC] if self.target.target().dynamic == "integers" else []
        if self.data.tuning.is_cache:  # one token at a time is bound by reading the weights, and an encoder is not
            decoder = self.meter.original.following(self.data.tuning.state).decoder
            # Whole texts are slow to judge, so the form that needs no search goes first, and rules out slower ones.
            return (
                [_EIGHT, *dynamic, _FOUR]
                if decoder and decoder.has_encoder and self.goal == "speed"
                else [_FOUR, _EIGHT]
            )
        if sizes["conv"] > sizes["matrix"]:
            has_products = sizes["matrix"] > sizes["conv"] / 4
            return [_STATIC, *([_EIGHT] if self.goal == "size" else dynamic if has_products else ())]
        return [_STATIC, *dynamic, _EIGHT] if self.goal == "speed" else [_FOUR, _EIGHT, *dynamic]

    def try_quantizer(self, base: Form, title: str, call: StepCall, **options: Any) -> None:
        """Calibrate a step once, and raise the fewest layers with which it holds the tolerance."""
        if not self.has_time_for(title):
            return
        kind, graph = _QUANTIZERS[call.step], base.graph.copy()
        options |= {"target": self.target, "inputs": self.criteria.inputs, "runner": self.meter.original.backend}
        own = {name: value for name, value in options.items() if name in kind.__dataclass_fields__}
        if (plan := kind(graph, **call.arguments, **own).plan(graph)) is None:
            self.record(title, "it finds no layer")
            return
        measured = self.measure(plan.quantized(plan.schemes))
        if self.best and not self.would_gain(measured):
            self.record(title, self.no_gain(measured), measured)
            return
        search = QuantizationSearch(
            plan,
            functools.partial(self._fallbacks, plan),
            lambda variant: not self.best or self.would_gain(self.measure(variant)),
            self.meter.backend,
            self.meter.original,
            self.criteria,
            self.budget,
        )
        outcome = search.run(self.data, {})
        trial, raised = outcome.trial, search.raised(outcome.trial.keeps)
        measured = self.measure(trial.variant.graph) if raised else replace(measured, graph=trial.variant.graph)
        title += f", {counted(len(raised), 'node')} raised" if raised else ""
        if outcome.failure:
            self.failed = outcome
            why = "raising enough nodes costs its gain" if search.has_lost_gain else outcome.failure
            self.record(title, f"{why}: {trial.result.reason}", measured, trial.result)
            return
        call = replace(call, arguments={**call.arguments, **({"raise_nodes": raised} if raised else {})})
        count = len(plan.schemes)
        notes = [*base.notes, *graph.notes, f"chose {title.split(',')[0]} for {count - len(raised)} of {count} nodes"]
        notes += _kept(graph, trial.keeps, raised)
        self.offer(Form(title, (*base.steps, call), measured, trial.result, notes, is_rounded=True))

    def _fallbacks(self, plan: quantize.Plan) -> Collection[str]:
        """8-bit weights alone are smaller than floats. They are faster only where reading them takes the time."""
        schemes = plan.fallbacks(with_convolutions=self.goal == "size")
        if schemes and self.goal == "speed" and self.meter.can_run and not self.data.tuning.is_cache:
            floats = self.meter.measure(plan.graph)
            return schemes if self.cost(self.meter.measure(plan.quantized(schemes), floats)) < self.cost(floats) else ()
        return schemes


def _kept(graph: Graph, keeps: KeptNodes, raised: Mapping[str, str]) -> Iterator[str]:
    names = {node.outputs[0].name: node.name for node in graph.nodes() if node.outputs}
    groups: dict[tuple[str, str], list[str]] = {}
    is_brief = len(keeps) > _MOST_EXPLAINED
    for key, keep in keeps.items():
        precision = "with 8-bit weights" if raised[key] == "weights" else "in floats"
        groups.setdefault((precision, "they cause the most error" if is_brief else keep.reason), []).append(
            names[key] or key
        )
    for (precision, reason), kept in groups.items():
        yield f"kept {listed(kept, 8)} {precision}: {reason}"


def confirmation_notes(result: CheckResult, source: str = " not used for tuning") -> Iterator[str]:
    figures = describe_figures(result) or [f"a relative L2 error of at most {largest_error(result):.2g}"]
    yield from (f"measured on {counted(len(result.feeds), 'feed')}{source}: {line}" for line in figures)
    yield from unjudged_notes(result)
