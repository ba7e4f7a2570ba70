"""The built-in metrics by key. Each key is a field of `Tolerance`."""

from __future__ import annotations

from dataclasses import replace

from onnxchain.comparators.metrics.class_scores import AccuracyDrop, KlDivergence, PerplexityRatio, Top1
from onnxchain.comparators.metrics.detections import HeadMatching
from onnxchain.comparators.metrics.task_metric import TaskMetric
from onnxchain.comparators.metrics.task_metrics import Agreement, MeanCosine, Overlap, Psnr
from onnxchain.comparators.metrics.texts import CharacterErrorRate, SameText, WordErrorRate
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.runners.roles.role import CLASS_SCORES, Role

_KINDS = (Top1, KlDivergence, MeanCosine, Agreement, Psnr, AccuracyDrop, PerplexityRatio, Overlap, HeadMatching)
_OF_TEXT = (SameText, WordErrorRate, CharacterErrorRate)
METRICS: dict[str, type[TaskMetric]] = {kind.key: kind for kind in (*_KINDS, *_OF_TEXT)}
SHOWN_FOR_SCORES = (Top1.key, KlDivergence.key, AccuracyDrop.key)
"""The figures that class scores get even without a limit."""


def built_in_metrics(tolerance: Tolerance, role: Role | None, lenient: bool = False) -> list[TaskMetric]:
    """Return a new metric for each task limit of a tolerance, followed by those that are only shown.

    If the classes may lie along several axes, each reading gets its own metrics.
    """
    limits: dict[str, float | None] = {key: limit for key, limit in tolerance.limits().items() if key in METRICS}
    if role is None or role.kind not in CLASS_SCORES:
        return [METRICS[key](limit, role, lenient) for key, limit in limits.items()]
    limits |= {key: None for key in (*SHOWN_FOR_SCORES, SameText.key, WordErrorRate.key) if key not in limits}
    first, *others = (replace(role, axes=(axis,)) for axis in role.axes or [-1])
    metrics = [METRICS[key](limit, first, lenient) for key, limit in limits.items()]
    return metrics + [
        METRICS[key](limits[key], other, lenient) for other in others for key in (Top1.key, KlDivergence.key)
    ]


def label_of(key: str) -> str:
    """Return the name of a figure in text."""
    return METRICS[key].label if key in METRICS else key
