"""Searching one scheme of quantization for the fewest layers that need a higher precision."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.layer_ranking import BROKEN_COST, LayerRanking
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.search import Budget, KeepReason, KeptNodes, Search, Trial
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import Raised
from onnxchain.loaders.graph.passes.quantize import Plan, Scheme, find_layers
from onnxchain.runners.base import Backend
from onnxchain.runners.precision import Precision
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_RANKING_STEPS = 48
"""Enough to single out some ten layers among hundreds. It is a count, so that a busy machine gives the same model."""
_DECODER_STEPS = 16
"""A decoder's trial takes a run for each token."""
_RANKING_RUNS = 32
_RANKING_ROWS = 256
"""With this many rows of output, the order of the costly layers is stable."""
_RANKING_FEEDS = 8
"""The most feeds to rank on, where each gives few rows. Every trial runs them all."""
_MARGIN = 0.92
"""The share of the tolerance to aim for. The error on held-out feeds is usually within a few percent of that."""
_OVERSHOOT = 0.05
"""A round removes this share of the cost beyond what the estimate asks for, which saves a further round."""
_MOST_IN_A_ROUND = 0.9
"""A round removes at most this share of the cost, since the estimate of the rest is poor."""
_UNKNOWN_RATIO = 1.5
"""A failure without a figure is taken to be this many times the limit."""
_MAX_GAP = 2
"""Held-out feeds that are further beyond the limit than this are not believed to be typical."""


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    schemes: Mapping[str, Scheme]


class QuantizationSearch(Search[Quantized]):
    """Ranks layers by the error that each causes alone, and raises those that cause the most."""

    margin = _MARGIN
    preset = Precision.INT8

    def __init__(
        self,
        plan: Plan,
        fallbacks: Callable[[], Collection[str]],
        gains: Callable[[Graph], bool],
        backend: Backend,
        reference: ModelSide,
        criteria: Criteria,
        budget: Budget,
    ) -> None:
        """`fallbacks` returns the layers that get 8-bit weights as they are raised. The others go to floats.

        `gains` tells whether a variant is still better than the best model that is known. If not, the search ends.
        """
        super().__init__(reference, criteria, budget)
        self._plan, self._backend, self._gains = plan, backend, gains
        self._fallbacks = functools.cache(fallbacks)
        self.has_lost_gain = False
        self._harm: dict[tuple[str, ...], float] = {}

    def build(self, keeps: KeptNodes) -> Quantized:
        return Quantized(self._plan.quantized(schemes := self._plan.raising(self.raised(keeps))), schemes)

    def raised(self, keeps: KeptNodes) -> Raised:
        return {key: kind if key in self._fallbacks() else "float" for key, kind in super().raised(keeps).items()}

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
        self.margin = min(self.margin, tuned or 1) * _MARGIN / min(trial.error_ratio, _MAX_GAP)
        return tuning

    def propose(self, baseline: Baseline, trial: Trial[Quantized]) -> KeptNodes:
        if not self._harm:
            self._harm = self._rank(_first_feeds(baseline))
        total = sum(self._harm.values()) or 1.0
        left = {group: harm for group, harm in self._harm.items() if not set(group) <= trial.keeps.keys()}
        # Errors add up as squares. Once all layers are raised, they go on to floats in the same order.
        to_floats = not left
        left = left or {g: h for g, h in self._harm.items() if any(key in trial.variant.schemes for key in g)}
        ratio = trial.error_ratio if math.isfinite(trial.error_ratio) else _UNKNOWN_RATIO
        wanted = sum(left.values()) * min(1 + _OVERSHOOT - (self.margin / ratio) ** 2, _MOST_IN_A_ROUND)
        found: dict[str, KeepReason] = {}
        for group in sorted(left, key=lambda group: -left[group] / sum(self._prices.get(key, 1) for key in group)):
            who = "it causes" if len(group) == 1 else f"these {len(group)} cause"
            found |= dict.fromkeys(group, KeepReason(f"{who} {left[group] / total:.0%} of the error", to_floats))
            if (wanted := wanted - left[group]) < 0:
                break
        may_halve = not self.has_lost_gain
        # The estimate is rough, so fewer layers may do where these would cost the whole gain.
        while found and (variant := self.build({**trial.keeps, **found})).schemes and not self._gains(variant.graph):
            found = dict(itertools.islice(found.items(), len(found) // 2 if may_halve else 0))
            self.has_lost_gain = True
        return found

    @functools.cached_property
    def _prices(self) -> dict[str, float]:
        """What it costs to raise each matrix or table, beside a usual node. A head may be fifty times as large."""
        layers = find_layers(self._plan.graph).items()
        sizes = {key: layer.size for key, layer in layers if key in self._plan.schemes and layer.kind != "conv"}
        usual = statistics.median(sizes.values() or [1])
        return {key: size / usual for key, size in sizes.items()}

    def _rank(self, baseline: Baseline) -> dict[tuple[str, ...], float]:
        """Return what groups of neighbouring layers cost, in at most half of what is left of a budget."""
        plan, reserve, trials = self._plan, self.budget.left / 2, itertools.count(1)
        order = (node.outputs[0].name for node in plan.graph.index.main.running_order() if node.outputs)
        keys = [key for key in order if key in plan.schemes]
        _log.info("Ranking %d layers by the error that they cause", len(keys))

        def measure(group: Sequence[str]) -> float:
            graph = plan.quantized({key: plan.schemes[key] for key in group})
            name = f"ranking trial {next(trials)}, with {len(group)} of {len(keys)} layers quantized"
            outputs = self.judge(baseline, ModelSide(name, graph, self._backend)).outputs
            return min(sum(output.cost or 0 for output in outputs.values()), BROKEN_COST) if outputs else BROKEN_COST

        ranking = LayerRanking(keys, measure)
        for _ in range(_DECODER_STEPS if baseline.is_cache else _RANKING_STEPS):
            if self.budget.left < reserve or not ranking.refine():
                break
        return ranking.costs


def _first_feeds(baseline: Baseline) -> Baseline:
    """Return a few feeds that together have enough rows to rank by."""
    sizes = [math.prod(getattr(value, "shape", ())[:-1]) for value in baseline.head[0].outputs.values()]
    count = min(max(_RANKING_ROWS // max([*sizes[:1], 1]), 2), _RANKING_FEEDS)
    first = itertools.takewhile(lambda sample: sample.number < count, baseline)
    return baseline.with_samples(itertools.islice(first, _RANKING_RUNS if baseline.is_cache else None))
