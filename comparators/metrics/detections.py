"""Detections compared as sets, so that their order and a few boxes near the score threshold do not matter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.task_metrics import judged_figure
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError
from onnxchain.loaders.graph.dtypes import Array

_MIN_SCORE_RATIO = 2 / 3
"""The lower score of two partners is at least this share of the higher one."""
_Image = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Detections:
    """The outputs of a detector, and when two sets of detections count as the same."""

    boxes: str
    """The output with four numbers for each detection: two corners, or a centre and a size."""
    scores: str
    labels: str | None = None
    """The output with each detection's class. Leave it out for a detector of one class."""
    iou: float = 0.5
    """The least intersection over union of two partners."""
    min_score: float = 0.0
    """A detection with a lower score needs no partner, although it can be one."""
    matched: float = 0.95
    """The least share of each side's detections that must find a partner on the other."""

    def __post_init__(self) -> None:
        for name in ("iou", "matched"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{name} of detections must be above 0 and at most 1, not {getattr(self, name)}.")

    @property
    def outputs(self) -> list[str]:
        return [self.boxes, self.scores, *([self.labels] if self.labels else [])]


class DetectionMatching(Metric):
    """Pairs the detections of each image greedily, by score. Its observations hold all outputs, by name."""

    def __init__(self, settings: Detections) -> None:
        self._settings = settings
        self._found, self._total = np.zeros(2, int), np.zeros(2, int)
        self._worst: tuple[int, int | None] = 0, None
        self._malformed: OutputResult | None = None

    def update(self, observation: Observation) -> None:
        expected = list(self._images(observation.reference))
        try:
            pairs = list(zip(expected, self._images(observation.candidate), strict=True))
        except (InputError, ValueError):
            reason = "the candidate's outputs do not have the form of the reference's detections"
            self._malformed = self._malformed or OutputResult(
                verdict=Verdict.MISMATCH, reason=reason, feed=observation.number
            )
            return
        for images in pairs:
            counts = [~(scores < self._settings.min_score) & (scores != 0) for _, scores, _ in images]
            found = [np.count_nonzero(count & has) for count, has in zip(counts, self._match(*images), strict=True)]
            total = list(map(np.count_nonzero, counts))
            self._found, self._total = self._found + found, self._total + total
            if (missed := int(sum(total) - sum(found))) > self._worst[0]:
                self._worst = missed, observation.number

    def result(self) -> OutputResult:
        shares = [found / total for found, total in zip(self._found, self._total, strict=True) if total]
        basis = "{:,} of the reference's {:,} and {:,} of the candidate's {:,}".format(
            *np.stack([self._found, self._total], 1).flat
        )
        result = judged_figure("matched", min(shares, default=None), basis, self._settings.matched)
        return self._malformed or (
            replace(result, worst_feed=self._worst[1]) if result.verdict is Verdict.MISMATCH else result
        )

    def _images(self, outputs: Mapping[str, Any]) -> Iterator[_Image]:
        """Yield the boxes, scores and labels of each image of a batch."""
        names = self._settings
        boxes, scores = np.asarray(outputs[names.boxes]).astype(float), np.asarray(outputs[names.scores]).astype(float)
        labels = np.asarray(outputs[names.labels]) if names.labels else np.zeros(scores.shape)
        if boxes.shape[-1:] != (4,) or not boxes.size // 4 == scores.size == labels.size:
            shapes = ", ".join(f"{name!r} {list(np.shape(outputs[name]))}" for name in names.outputs)
            raise InputError(
                f"detections needs a box of 4 numbers, a score and a label for each, and the model has {shapes}."
            )
        batch = int(np.prod(boxes.shape[:-2]))
        count = scores.size // max(batch, 1)
        yield from zip(
            boxes.reshape(batch, count, 4), scores.reshape(batch, count), labels.reshape(batch, count), strict=True
        )

    def _match(self, expected: _Image, actual: _Image) -> tuple[Array, Array]:
        """Return, for each side, which of its detections have a partner."""
        (a, a_scores, a_labels), (b, b_scores, b_labels) = expected, actual
        if (a[:, 2:] < a[:, :2]).any():  # the second pair of numbers is no corner, so it is a size
            a, b = (np.concatenate([x[:, :2] - x[:, 2:] / 2, x[:, :2] + x[:, 2:] / 2], 1) for x in (a, b))
        has_partner, is_taken = np.zeros(len(a), bool), np.zeros(len(b), bool)
        for i in np.argsort(-a_scores, kind="stable") if len(b) else ():
            if a_scores[i] < self._settings.min_score * _MIN_SCORE_RATIO:
                break
            gap = np.abs(b_scores - a_scores[i])
            is_alike = gap <= (1 - _MIN_SCORE_RATIO) * np.maximum(np.abs(b_scores), abs(a_scores[i]))
            overlap = np.where(is_alike & (b_labels == a_labels[i]) & ~is_taken, _iou(a[i], b), 0)
            if overlap[best := overlap.argmax()] >= self._settings.iou:
                has_partner[i] = is_taken[best] = True
        return has_partner, is_taken


def _iou(box: Array, others: Array) -> Array:
    shared = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.where(union > 0, shared / union, np.isclose(others, box, 1e-2).all(1))))
