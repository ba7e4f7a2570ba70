"""Searching one scheme of quantization for the fewest layers that need a higher precision."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.search import Budget, KeepReason, KeptNodes, Search, Trial
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import Quantizer, Scheme
from onnxchain.runners.base import Backend
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_RANKING_SECONDS, _RANKING_ROWS, _RANKING_FEEDS, _FIRST_GROUPS, _MAX_SPLITS = 40.0, 256, 8, 6, 40


@dataclass(frozen=True)
class Plan:
    """One way to quantize a model."""

    title: str
    graph: Graph
    quantizer: Quantizer
    schemes: Mapping[str, Scheme]
    """The scheme of each node, by key and in running order."""
    fallbacks: Mapping[str, Scheme]
    """The more exact scheme of a node that is raised. A node without one stays in floats."""

    def quantized(self, schemes: Mapping[str, Scheme]) -> Graph:
        graph = self.graph.copy()
        self.quantizer.apply(graph, schemes)
        return graph

    def with_keeps(self, keeps: KeptNodes) -> dict[str, Scheme]:
        raised = {key: self.fallbacks.get(key) if not keep.with_weights else None for key, keep in keeps.items()}
        return {key: scheme for key, scheme in {**self.schemes, **raised}.items() if scheme is not None}


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    schemes: Mapping[str, Scheme]


class QuantizationSearch(Search[Quantized]):
    """Ranks layers by the error that each causes alone, and raises those that cause the most."""

    margin, preset = 0.92, "int8"

    def __init__(self, plan: Plan, backend: Backend, reference: ModelSide, criteria: Criteria, budget: Budget) -> None:
        super().__init__(reference, criteria, budget)
        self._plan, self._backend = plan, backend
        self._harm: dict[tuple[str, ...], float] = {}

    def build(self, keeps: KeptNodes) -> Quantized:
        return Quantized(self._plan.quantized(schemes := self._plan.with_keeps(keeps)), schemes)

    def side(self, variant: Quantized) -> ModelSide:
        return ModelSide("the quantized model", variant.graph, self._backend)

    def is_worthwhile(self, variant: Quantized) -> bool:
        return bool(variant.schemes)

    def validation_sets(self, data: DataSplit) -> Iterator[Baseline]:
        """Generated feeds cannot show the accuracy of a quantized model, so only real ones confirm it."""
        return iter([held_out] * 3 if (held_out := data.held_out()) else [])

    def learn_from(self, tuning: Baseline, failed: Baseline, trial: Trial[Quantized]) -> Baseline:
        """Aim lower on the same feeds, so that the held-out ones stay out of the choice of layers."""
        tuned = self.trial(tuning, trial.keeps).error_ratio
        self.margin = min(self.margin, tuned or 1) * 0.92 / min(trial.error_ratio, 2)
        return tuning

    def propose(self, baseline: Baseline, trial: Trial[Quantized]) -> KeptNodes:
        if not self._harm:
            self._rank(baseline)
        total = sum(self._harm.values()) or 1.0
        left = {group: harm for group, harm in self._harm.items() if not set(group) <= trial.keeps.keys()}
        # Errors add up as squares. Once all layers are raised, they go on to floats in the same order.
        to_floats = not left
        left = left or {g: h for g, h in self._harm.items() if any(key in trial.variant.schemes for key in g)}
        ratio = trial.error_ratio if math.isfinite(trial.error_ratio) else 1.5
        wanted, found = sum(left.values()) * min(1.05 - (self.margin / ratio) ** 2, 0.9), dict[str, KeepReason]()
        for group in sorted(left, key=lambda group: -left[group] / len(group)):
            who = "it causes" if len(group) == 1 else f"these {len(group)} cause"
            found |= dict.fromkeys(group, KeepReason(f"{who} {left[group] / total:.0%} of the error", to_floats))
            if (wanted := wanted - left[group]) < 0:
                break
        return found

    def _rank(self, baseline: Baseline) -> None:
        """Measure groups of neighbouring layers, and halve the most harmful group for as long as time allows."""
        end, few = time.monotonic() + min(_RANKING_SECONDS, self.budget.left / 2), _first_feeds(baseline)
        keys, trials = tuple(self._plan.schemes), itertools.count(1)
        _log.info("Ranking %d layers by the error that they cause", len(keys))

        def measure(group: tuple[str, ...]) -> None:
            graph = self._plan.quantized({key: self._plan.schemes[key] for key in group})
            name = f"ranking trial {next(trials)}, with {len(group)} of {len(keys)} layers quantized"
            self._harm[group] = _squared_error(self.judge(few, ModelSide(name, graph, self._backend)))

        size = -(-len(keys) // _FIRST_GROUPS)
        for start in range(0, len(keys), size):
            measure(keys[start : start + size])
        for _ in range(_MAX_SPLITS):
            if time.monotonic() > end or not (groups := [group for group in self._harm if len(group) > 1]):
                break
            del self._harm[group := max(groups, key=self._harm.__getitem__)]
            for half in group[: len(group) // 2], group[len(group) // 2 :]:
                measure(half)


def _first_feeds(baseline: Baseline) -> Baseline:
    """Return a few feeds that together have enough rows to rank by."""
    sizes = [math.prod(getattr(value, "shape", ())[:-1]) for value in baseline.head[0].outputs.values()]
    count = min(max(_RANKING_ROWS // max([*sizes[:1], 1]), 2), _RANKING_FEEDS)
    return baseline.with_samples(itertools.takewhile(lambda sample: sample.number < count, baseline))


def _squared_error(result: CheckResult) -> float:
    """Return a smooth measure of a result's error, in the check's own metric where that is one."""
    errors = (
        1 - output.mean_cosine if output.mean_cosine is not None else output.kl or (output.rel_l2 or 0) ** 2
        for name, output in result.outputs.items()
    )
    return min(sum(errors), 1e6) if result.outputs else 1e6
