"""Decide which limits apply to which output, from the user's tolerance and the outputs of the first run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.class_scores import are_probabilities, token_ids
from onnxchain.comparators.metrics.output_kinds import (
    ClassScores,
    class_scores,
    could_be_scores,
    is_named_like_features,
)
from onnxchain.comparators.metrics.tolerance import (
    CLOSENESS_LIMITS,
    PRESETS,
    QUANTIZED_SCORES,
    TASK_LIMITS,
    Tolerance,
    with_output_names,
)
from onnxchain.comparators.metrics.values import element_kind
from onnxchain.comparators.reference.baseline import Sample
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph
from onnxchain.name_patterns import by_name, matching

_NEEDS = {
    **dict.fromkeys(CLOSENESS_LIMITS, "floats (for labels use agree, and for 8-bit images psnr)"),
    **dict.fromkeys(["top1", "kl"], "class scores"),
    "mean_cosine": "rows of floats",
    "agree": "integers, booleans or strings",
    "psnr": "numbers",
    "accuracy_drop": "class scores or labels",
    "perplexity_ratio": "scores for the tokens of an input",
}
_VOCABULARY = 4096
"""Scores for at least this many classes are taken for those of a language model."""
_EXACT = Tolerance(rel_l2=0)
"""Beside limits for floats, outputs of other types have to be equal."""


@dataclass(frozen=True)
class OutputPlan:
    """How one output is judged."""

    tolerance: Tolerance
    scores: ClassScores | None = None
    preset: str | None = None
    """The preset that the tolerance comes from, if the user gave no limits of their own."""
    shift_axis: int | None = None
    """For logits whose rows may be shifted by rounding, the axis of the classes."""


def plan_outputs(
    criteria: Criteria,
    first: Sample,
    names: Sequence[str],
    *,
    graph: Graph,
    presets: Mapping[str, str],
    is_generated: bool,
    others: Sequence[str] = (),
    decided: Sequence[str] = (),
) -> dict[str, OutputPlan | None]:
    """Return the plan for each of the outputs `names`, or None for one that no limit fits.

    `presets` are the defaults. A tolerance may also name one of the `others`, which are not compared. The `decided`
    outputs follow from a decision on floats, so that a preset has a meaning for them even if they are integers.
    """
    outputs = _Outputs(first, names, graph)
    tolerances = with_output_names(criteria.tolerances, [name for name in names if outputs.kind(name) == "float"])
    general = tolerances.pop("", None)
    known = [*names, *others]
    for name in tolerances:
        if not matching(name, known):
            hint = did_you_mean(name, [*known, *CLOSENESS_LIMITS, *TASK_LIMITS])
            raise InputError(f"the tolerance names {name!r}, which is not an output.{hint}")
    named = by_name(tolerances, known, "")
    if first.labels is None and any(t.accuracy_drop is not None for t in criteria.tolerances.values()):
        raise InputError("accuracy_drop needs the true classes. Name their array in each feed with `labels`.")
    for name in (name for name in names if name in named and not (name in decided and named[name] in PRESETS.values())):
        if unfit := [key for key in named[name].limits() if not outputs.fits(key, name)]:
            raise InputError(
                f"{unfit[0]} needs {_NEEDS[unfit[0]]}, so it cannot apply to the output {outputs.describe(name)}."
            )
    rest = [name for name in names if name not in named]
    shared = (
        dict.fromkeys(rest, general) if general is None or general in PRESETS.values() else outputs.share(general, rest)
    )
    plans: dict[str, OutputPlan | None] = {}
    for name in names:
        if name not in named and name not in shared:
            plans[name] = None
            continue
        tolerance = named.get(name) or shared[name] or PRESETS[presets.get(name, presets[""])]
        preset = str(tolerance) if tolerance in PRESETS.values() else None
        is_asked = {"top1", "kl", "accuracy_drop"} & set(tolerance.limits()) and could_be_scores(first.outputs[name])
        scores = outputs.scores[name] or (ClassScores() if is_asked else None)
        if scores and preset in QUANTIZED_SCORES and not is_generated:
            tolerance = _for_quantized_scores(preset, scores, first.outputs[name])
        plans[name] = OutputPlan(tolerance, scores, preset)
        if scores and scores.is_certain and preset and preset != "fp32" and tolerance.rel_l2:
            plans[name] = _for_rounded_scores(OutputPlan(tolerance, scores, preset), scores.axis, first.outputs[name])
    return plans


def _for_rounded_scores(plan: OutputPlan, axis: int, value: Any) -> OutputPlan:
    """Allow for what rounding does to logits: it shifts whole rows, and in a language model some tokens amplify it."""
    is_vocabulary = not isinstance(value, list) and value.shape[axis] >= _VOCABULARY
    if _are_probabilities(value, axis) or (plan.preset in QUANTIZED_SCORES and not is_vocabulary):
        return plan
    row_limit = plan.tolerance.worst_row or (3 * (plan.tolerance.rel_l2 or 0) if is_vocabulary else None)
    return replace(plan, tolerance=replace(plan.tolerance, worst_row=row_limit), shift_axis=axis)


def _are_probabilities(value: Any, axis: int) -> bool:
    return isinstance(value, list) or bool(value.size and are_probabilities(np.moveaxis(value, axis, -1)))


def _for_quantized_scores(preset: str, scores: ClassScores, value: Any) -> Tolerance:
    """Judge quantized class scores by their classes. What may be no class scores keeps its L2 limits too."""
    limits = QUANTIZED_SCORES[preset]
    if not scores.is_certain:
        return replace(PRESETS[preset], top1=limits.top1)
    # Quantized probabilities round the tail of the distribution to zero, which makes any KL divergence large.
    return (
        replace(PRESETS[preset], top1=limits.top1, worst_row=2.0) if _are_probabilities(value, scores.axis) else limits
    )


class _Outputs:
    def __init__(self, first: Sample, names: Sequence[str], graph: Graph) -> None:
        self._first = first
        self.scores = {name: class_scores(graph, name, first.outputs[name], names) for name in names}

    def kind(self, name: str) -> str:
        return element_kind(self._first.outputs[name])

    def describe(self, name: str) -> str:
        value = self._first.outputs[name]
        form = (
            f"{value.dtype.name.replace('object', 'string')}{list(value.shape)}"
            if isinstance(value, np.ndarray)
            else "no tensor"
        )
        return f"{name!r} ({form})"

    def fits(self, key: str, name: str) -> bool:
        """Return whether a limit can be computed for an output at all."""
        value, kind = self._first.outputs[name], self.kind(name)
        is_tensor = isinstance(value, np.ndarray) and value.dtype.kind != "c"
        if key in CLOSENESS_LIMITS:
            return kind == "float"
        if key == "perplexity_ratio":
            return is_tensor and could_be_scores(value) and token_ids(self._first.feed, value) is not None
        return {
            "agree": is_tensor and kind != "float",
            "psnr": is_tensor and kind in ("float", "integer"),
            "accuracy_drop": could_be_scores(value) or (is_tensor and kind != "float"),
        }.get(key, could_be_scores(value))

    def share(self, tolerance: Tolerance, names: Sequence[str]) -> dict[str, Tolerance | None]:
        """Give each limit of a tolerance without a name to the outputs that it suits. Leave out outputs with none."""
        limits: dict[str, dict[str, Any]] = {name: {} for name in names}
        for key, limit in tolerance.limits().items():
            suited = self._suited(key, [name for name in names if self.fits(key, name)])
            if not suited and (names or key in TASK_LIMITS):
                found = ", ".join(map(self.describe, names[:6])) or "none that lacks a tolerance of its own"
                advice = "" if key in CLOSENESS_LIMITS else " To apply it to one anyway, give the output's name."
                if key in TASK_LIMITS or not any(self.fits(key, name) for name in self.scores):
                    raise InputError(f"{key} needs {_NEEDS[key]}, and fits no output: the model has {found}.{advice}")
            for name in suited:
                limits[name][key] = limit
        is_default_like = not set(CLOSENESS_LIMITS).isdisjoint(tolerance.limits())
        return {
            name: Tolerance(**own, metrics=tolerance.metrics) if own or tolerance.metrics else _EXACT
            for name, own in limits.items()
            if own or tolerance.metrics or is_default_like
        }

    def _suited(self, key: str, names: list[str]) -> list[str]:
        """Return those of the outputs that a limit is meant for."""
        if key in CLOSENESS_LIMITS or key == "agree":
            return names
        certain = [name for name in names if (scores := self.scores[name]) and scores.is_certain]
        if key in ("mean_cosine", "psnr"):
            others = [name for name in names if name not in certain]
            signals = [n for n in others if self.kind(n) == "float" or self._first.outputs[n].itemsize <= 2]
            return signals if key == "psnr" else others or names
        if key == "accuracy_drop":
            names = [name for name in names if self._predictions(name) == np.size(self._first.labels)] or names
        labels = [name for name in names if self.kind(name) != "float"]
        likely = [name for name in names if self.scores[name]]
        plain = [name for name in names if not is_named_like_features(name)]
        return ([name for name in certain if name in names] or likely) + labels or plain

    def _predictions(self, name: str) -> int:
        value = self._first.outputs[name]
        if isinstance(value, list):
            return len(value)
        return int(
            value.size // (value.shape[(self.scores[name] or ClassScores()).axis] if could_be_scores(value) else 1)
        )
