"""Decide which limits apply to which output, from the user's tolerance and the outputs of the first run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.metric import Output, UserMetric
from onnxchain.comparators.metrics.registry import METRICS, SHOWN_FOR_SCORES
from onnxchain.comparators.metrics.tolerance import (
    CLOSENESS_LIMITS,
    PRESETS,
    TASK_LIMITS,
    TEXT_LIMITS,
    Tolerance,
    metric_name,
)
from onnxchain.comparators.reference.baseline import Sample
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph
from onnxchain.name_patterns import by_name, matching
from onnxchain.runners.precision import Precision
from onnxchain.runners.roles.outputs import axes_for_classes
from onnxchain.runners.roles.role import CLASS_SCORES, Role

_EXACT = Tolerance(rel_l2=0)
"""Beside limits for floats, outputs of other types have to be equal."""


_TASKS: dict[str, dict[str, Sequence[float | None]]] = {
    "classes": {"top1": (None, None, 0.8, 0.6), "kl": (1e-3, 2e-2, 0.25, 0.5)},
    # Quantized probabilities round their tail to zero, which makes any KL divergence large.
    "probabilities": {"top1": (None, None, 0.8, 0.6), "overlap": (0.98, 0.9, 0.6, 0.45)},
    "independent_scores": {"overlap": (0.98, 0.9, 0.75, 0.6)},
    "embeddings": {"mean_cosine": (0.9995, 0.995, 0.98, 0.88)},
    "head": {"matched": (0.95, 0.9, 0.85, 0.7)},
}
"""For each role, the limits that tell a usable model from a broken one in fp16, bf16, int8 and int4."""
_SPEECH_ERRORS = (0.05, 0.1, 0.15, 0.25)
"""The same for the word error rate of a transcript. A translation or a chat may rightly take other words."""


@dataclass(frozen=True)
class OutputPlan:
    """How one output is judged."""

    tolerance: Tolerance
    role: Role | None = None
    preset: Precision | None = None
    """The preset that the tolerance is, if the user gave no limits of their own."""
    is_default: bool = False
    """Whether the user gave no tolerance for it at all."""
    task: Tolerance | None = None
    """Under a preset, the limits that take its place if rounding explains the error."""
    needs_task: bool = False
    """Whether those limits must hold even if the preset does."""


def _task(role: Role | None, preset: Precision | None, is_generated: bool, is_speech: bool) -> Tolerance | None:
    if role is None or role.kind not in _TASKS or preset in (None, Precision.FP32):
        return None
    limits: dict[str, Any] = {key: row[list(Precision).index(preset) - 1] for key, row in _TASKS[role.kind].items()}
    if not role.is_certain:  # it keeps the preset too
        return Tolerance(top1=limits["top1"]) if limits.get("top1") and not is_generated else None
    if is_speech and role.kind in CLASS_SCORES:
        limits["wer"] = _SPEECH_ERRORS[list(Precision).index(preset) - 1]
    if is_generated:  # on noise, most classes are nearly tied
        limits.pop("top1", None)
    return Tolerance(**limits)


def plan_outputs(
    criteria: Criteria,
    samples: Sequence[Sample],
    names: Sequence[str],
    *,
    graph: Graph,
    roles: Mapping[str, Role],
    presets: Mapping[str, Precision],
    is_generated: bool,
    others: Sequence[str] = (),
    decided: Sequence[str] = (),
) -> dict[str, OutputPlan | None]:
    """Return the plan for each of the outputs `names`, or None for one that no limit fits.

    `presets` are the defaults. A tolerance may also name one of the `others`, which are not compared. The `decided`
    outputs follow from a decision on floats, so that a preset has a meaning for them even if they are integers.
    """
    first = samples[0]
    outputs = {name: Output(name, first.outputs[name], first.feed, first.labels, roles.get(name)) for name in names}
    tolerances = dict(criteria.tolerances)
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
        for limit in _limits(named[name]):
            if not limit.fits(outputs[name]):
                problem = f"{limit.key} needs {limit.needs}, so it cannot apply to the output {outputs[name]}."
                raise InputError(problem + _role_hint(outputs[name]))
    rest = [name for name in names if name not in named]
    is_for_all = general is None or general in PRESETS.values()
    shared = dict.fromkeys(rest, general) if general is None or is_for_all else _share(general, outputs, rest)
    plans: dict[str, OutputPlan | None] = {}
    for name in names:
        if name not in named and name not in shared:
            plans[name] = None
            continue
        tolerance = named.get(name) or shared[name] or PRESETS[presets.get(name, presets[""])]
        preset, role = Precision(str(tolerance)) if tolerance in PRESETS.values() else None, roles.get(name)
        is_asked = not {*SHOWN_FOR_SCORES, *TEXT_LIMITS}.isdisjoint(tolerance.limits()) and outputs[name].has_rows
        if is_asked and not (role and role.kind in CLASS_SCORES):
            axes = axes_for_classes(graph, name, [sample.outputs[name] for sample in samples])
            role = Role("classes", "the limit that you gave", axes=axes, is_certain=False)
        task = _task(role, preset, is_generated, bool(criteria.inputs.audio and criteria.inputs.generate))
        needs_task = bool(task and preset and preset.is_quantized and not is_generated)
        plans[name] = OutputPlan(tolerance, role, preset, not (named.get(name) or shared[name]), task, needs_task)
    return plans


@dataclass(frozen=True)
class _Limit:
    """One limit of a tolerance, with the outputs that it can apply to."""

    key: str
    needs: str
    fits: Callable[[Output], bool]
    suited: Callable[[list[Output]], list[Output]] = list


def _limits(tolerance: Tolerance) -> Iterator[_Limit]:
    for key in tolerance.limits():
        if key in METRICS:
            yield _Limit(key, (metric := METRICS[key]()).needs, metric.fits, metric.suited)
        else:
            yield _Limit(
                key, "floats (for labels use agree, and for 8-bit images psnr)", lambda output: output.kind == "float"
            )
    yield from (_Limit(metric_name(own), "another kind of output", UserMetric(own).fits) for own in tolerance.metrics)


def _share(tolerance: Tolerance, outputs: Mapping[str, Output], names: Sequence[str]) -> dict[str, Tolerance | None]:
    """Give each limit of a tolerance without a name to those of `names` that it suits. Leave out outputs with none."""
    limits, metrics = tolerance.limits(), iter(tolerance.metrics)
    given: dict[str, dict[str, Any]] = {name: {} for name in names}
    for limit in _limits(tolerance):
        suited = limit.suited([outputs[name] for name in names if limit.fits(outputs[name])])
        if not suited and (limit.key in METRICS or (names and not any(map(limit.fits, outputs.values())))):
            found = ", ".join(str(outputs[name]) for name in names[:6]) or "none that lacks a tolerance of its own"
            advice = " To apply it to one anyway, give that output's name and role." if limit.key in METRICS else ""
            raise InputError(f"{limit.key} needs {limit.needs}, and fits no output: the model has {found}.{advice}")
        metric = None if limit.key in limits else next(metrics)
        for own in (given[output.name] for output in suited):
            own |= {limit.key: limits[limit.key]} if metric is None else {"metrics": [*own.get("metrics", ()), metric]}
    is_default_like = not set(CLOSENESS_LIMITS).isdisjoint(limits)
    return {name: Tolerance(**own) if own else _EXACT for name, own in given.items() if own or is_default_like}


def _role_hint(output: Output) -> str:
    return f" Its role is {output.role} ({output.role.evidence}), unless you give another." if output.role else ""
