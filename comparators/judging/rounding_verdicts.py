"""What rounding and float noise mean for the verdict on each output."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxchain.comparators.judging.near_ties import find_decisions, outputs_after
from onnxchain.comparators.judging.output_judge import OutputJudge
from onnxchain.comparators.judging.output_plan import OutputPlan
from onnxchain.comparators.metrics.closeness import Denoise
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import PRESETS
from onnxchain.comparators.metrics.values import as_native
from onnxchain.comparators.reference.baseline import Baseline, Outputs, Sample
from onnxchain.comparators.rounding.float_noise import FloatNoise, data_tensors, without_noise
from onnxchain.comparators.rounding.measurement import Explanation, RoundingMeasurement, is_rounded
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.precision import Precision
from onnxchain.runners.side import Side

_NOISE_THAT_HIDES = 0.05
"""Where float noise moves an output by more than this on every feed, a fault would not show."""
_SCORES = ("probabilities", "independent_scores")
_USUAL_NOISE = 1e-5
"""Noise below this share of an output can hide no fault, so it is assumed on later feeds without measuring it."""


class Rounding:
    """Measures the rounding of one check, as far as its outputs need that. Close it after use."""

    def __init__(
        self,
        reference: Side | None,
        candidate: Side,
        baseline: Baseline,
        judges: Mapping[str, OutputJudge],
        seed: int,
        is_half: bool,
    ) -> None:
        """`reference` is None for a golden. If it `is_half`, it is known to round, whether or not it has a graph."""
        self._judges, self._seed = judges, seed
        models = reference.traceable if reference else None, candidate.traceable
        self._model = models[0] or models[1]
        self._noise: dict[Precision, FloatNoise] = {}
        self._usual_noise: dict[str, Array] = {}
        self._drowned: dict[str, set[int]] = defaultdict(set)
        self._measurement = None
        self.warnings: list[str] = []
        lowered = [name for name, judge in judges.items() if judge.plan.preset not in (None, Precision.FP32)]
        sides = [model if lowered and model and is_rounded(model.graph) else None for model in models]
        self._is_rounded = any(sides)
        for judge in judges.values():
            judge.has_short_sums = any(side.backend.target().sums_in_float16 for side in sides if side)
        # A decision or a random op turns a small change into any other.
        decided = {name for side in sides if side for name in _after_float_decisions(side.graph)}
        first = baseline.head[0].outputs
        names = [name for name in lowered if name not in decided | baseline.noisy and _is_floats(first[name])]
        if any(sides) and names and not any(side and len(side.noise) > 1 and baseline.noisy for side in sides):
            is_hidden = (is_half and not sides[0]) or not models[1]
            scores = [name for name in names if (role := judges[name].plan.role) and role.kind in _SCORES]
            self._measurement = RoundingMeasurement(sides[0], sides[1], names, scores, baseline, seed, is_hidden)

    def close(self) -> None:
        for noise in self._noise.values():
            noise.close()

    def observe(
        self, sample: Sample, feed: Feed, actual: Outputs, keeps: Mapping[str, Array | None]
    ) -> dict[str, Denoise]:
        """Take in a run with the reference's whole feed, and return how to take float noise out of each output."""
        if self._measurement:
            self._measurement.update(sample, feed, actual, keeps)
        draws: dict[Precision, Iterator[dict[str, Array]]] = {}

        def denoise(name: str, precision: Precision) -> Iterator[Array]:
            expected, value = as_native(sample.outputs[name]), as_native(actual[name])
            if (usual := self._usual_noise.get(name)) is not None:
                yield without_noise(expected, value, usual if usual.shape == value.shape else np.median(usual))
            noise = self._float_noise(precision)
            draws[precision], own = itertools.tee(draws.get(precision) or noise.spreads(sample.outputs | feed))
            for spread in (each[name] for each in own if name in each and each[name].shape == expected.shape):
                moved, size = np.linalg.norm(spread), np.linalg.norm(np.nan_to_num(expected, posinf=0, neginf=0))
                if moved > _NOISE_THAT_HIDES * size:
                    self._drowned[name].add(sample.number)
                elif moved < _USUAL_NOISE * size:
                    earlier = usual if usual is not None and usual.shape == spread.shape else 0
                    self._usual_noise[name] = np.maximum(earlier, spread)
                yield without_noise(expected, value, spread)

        plans = {
            name: judge.plan
            for name, judge in self._judges.items()
            if name in keeps and _is_floats(sample.outputs[name])
        }
        return {
            name: functools.partial(denoise, name, plan.preset)
            for name, plan in plans.items()
            if plan.preset and self._may_be_noise(plan)
        }

    def results(self, feed_count: int) -> tuple[dict[str, OutputResult], dict[str, str]]:
        """Return each judge's result, and for some outputs a reason to doubt that they could have shown a fault."""
        explanations = {
            name: replace(each, objection=None) if self._judges[name].is_faint else each
            for name, each in self._explain().items()
        }
        for name, explanation in explanations.items():
            self._judges[name].is_rounding |= explanation.objection is None
        results = {name: judge.result() for name, judge in self._judges.items()}
        failing = [
            n for n, each in explanations.items() if not each.objection and results[n].verdict is Verdict.MISMATCH
        ]
        beyond = self._beyond_rounding() if failing else {}
        for name, explanation in explanations.items():
            result, explained = results[name], beyond.get(name) or explanation.explained
            # It was measured on a few feeds, and is stated for the worst.
            share = min(explained / explanation.error, 1) if explanation.error else 1
            is_rounding = (
                not explanation.objection
                and not self._judges[name].closeness.is_malformed
                and beyond.get(name, 0 if failing else None) is None
            )
            result = replace(result, explained=result.rel_l2 and result.rel_l2 * share, is_rounding=is_rounding)
            if (
                explanation.objection
                and self._judges[name].plan.is_default
                and not self._judges[name].closeness.is_malformed
            ):
                result = replace(result, verdict=Verdict.MISMATCH, reason=explanation.objection, worst_feed=None)
                result = replace(result, feed=explanation.feed, step=explanation.step or None)
            results[name] = result
        for name, judge in self._judges.items():
            if judge.closeness.noise is not None and not judge.closeness.failed_steps:
                results[name] = replace(results[name], explained=results[name].rel_l2, is_rounding=True)
        doubt = f"the noise of float arithmetic alone changes it by more than {_NOISE_THAT_HIDES:.0%}"
        return results, {name: doubt for name, feeds in self._drowned.items() if 2 * len(feeds) > feed_count}

    def _may_be_noise(self, plan: OutputPlan) -> bool:
        is_backend_short = (
            plan.task is not None and plan.preset is not None and not plan.preset.is_quantized and not self._is_rounded
        )
        return self._model is not None and (plan.preset is Precision.FP32 or is_backend_short)

    def _float_noise(self, precision: Precision) -> FloatNoise:
        assert self._model is not None
        return self._noise.setdefault(precision, FloatNoise(self._model, precision, self._seed))

    def _explain(self) -> dict[str, Explanation]:
        """Measure, unless the outputs are as close as float32 would be, or within a preset that the user gave."""
        close = [(judge.plan, judge.closeness.result()) for judge in self._judges.values()]
        is_needed = any(
            max(result.worst_row or 0, result.worst_column or 0) > (PRESETS["fp32"].rel_l2 or 0)
            if plan.is_default
            else result.verdict is Verdict.MISMATCH
            for plan, result in close
            if plan.preset
        )
        try:
            return self._measurement.explain() if self._measurement and is_needed else {}
        except OnnxchainError as error:
            self.warnings.append(f"could not measure what rounding explains, so the preset decides: {error}")
            return {}

    def _beyond_rounding(self) -> dict[str, float | None]:
        with suppress(OnnxchainError):
            return self._measurement.by_rounding_alone() if self._measurement else {}
        return {}


def _is_floats(value: object) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)


def _after_float_decisions(graph: Graph) -> list[str]:
    data = data_tensors(graph)
    return outputs_after(graph, [node for node in find_decisions(graph) if not data.isdisjoint(node.inputs)])
