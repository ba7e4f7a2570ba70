"""Detections compared as sets, so that their order and a few boxes near the score threshold do not matter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from onnxchain.comparators.metrics.metric import Metric, Observation, Output
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.task_metric import ENOUGH_DECISIONS, TaskMetric, share_slack
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.roles.role import KINDS, Role

_MIN_SCORE_RATIO = 2 / 3
"""The lower score of two partners is at least this share of the higher one."""
_HEAD_MIN_SCORE = 0.25
_HEAD_OVERLAP = 0.45
"""YOLO's own defaults for the least score, and for the overlap at which a box suppresses another."""
_MAX_HEAD_BOXES = 3000


@dataclass(frozen=True)
class Detections:
    """The outputs of a detector, and when two sets of detections count as the same."""

    boxes: str | None = None
    """The output with four numbers for each detection. Its [role](comparing.md#roles) says their format."""
    scores: str | None = None
    labels: str | None = None
    """The output with each detection's class. Leave it out for a detector of one class."""
    iou: float = 0.5
    """The least intersection over union of two partners."""
    min_score: float = 0.0
    """A detection with a lower score needs no partner, although it can be one. For a raw head, 0 stands for 0.25."""
    matched: float = 0.95
    """The least share of each side's detections that must find a partner on the other."""
    output: str | None = None
    """In place of `boxes` and `scores`, a raw head, which is judged after non-maximum suppression."""
    layout: Literal["yolo", "yolo_objectness"] | None = None
    """The channels of that head: a centre, a size and the class scores, which an objectness may precede."""

    def __post_init__(self) -> None:
        if not (
            self.boxes and self.scores and not self.layout
            if self.output is None
            else not self.boxes and not self.scores
        ):
            raise InputError(
                "detections needs either `boxes` and `scores`, or the `output` and `layout` of a raw head."
            )
        if self.layout not in (None, *(KINDS["head"] or ())):
            raise InputError(f"unknown layout {self.layout!r}.{did_you_mean(str(self.layout), KINDS['head'] or ())}")
        for name in ("iou", "matched"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{name} of detections must be above 0 and at most 1, not {getattr(self, name)}.")

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, [self.boxes, self.scores, self.labels, self.output]))


@dataclass(frozen=True)
class Found:
    """The detections in one image."""

    corners: Array
    scores: Array
    labels: Array
    places: Array
    """Where each is in the outputs, as an index over the batch and the detections together."""


class DetectionMatching(TaskMetric):
    """Pairs the detections of each image greedily, by score. Its observations hold all outputs, by name."""

    key = "matched"
    label = "share of matched detections"
    needs = "the raw head of a detector"
    is_minimum = True

    def __init__(self, settings: Detections, role: Role | None, lenient: bool = False) -> None:
        """`role` is that of the boxes, or of the head."""
        super().__init__(settings.matched, role, lenient)
        self.settings = replace(settings, min_score=settings.min_score or (_HEAD_MIN_SCORE if settings.output else 0))
        self._found, self._counts = np.zeros(2, int), np.zeros(2, int)
        self._worst: tuple[int, int | None] = 0, None
        self._malformed: OutputResult | None = None
        self._first_extra = 0
        self.partners = np.zeros((0, 2), int)
        """The places of the latest run's partners, on each side."""
        self.missed = 0
        """How many of the latest run's detections have no partner."""
        self.shown: list[Found] = []
        """What each side has found in the first image of the latest run."""

    def update(self, observation: Observation) -> None:
        expected, partners, self.missed = list(self._images(observation.reference)), [], 0
        try:
            pairs = list(zip(expected, self._images(observation.candidate), strict=True))
        except (InputError, ValueError):
            reason = "the candidate's outputs do not have the form of the reference's detections"
            self._malformed = self._malformed or OutputResult(
                verdict=Verdict.MISMATCH, reason=reason, feed=observation.number
            )
            pairs = []
        for ours, theirs in pairs:
            counts = [~(each.scores < self.settings.min_score) & (each.scores != 0) for each in (ours, theirs)]
            matches = self._match(ours, theirs)
            found = [int(count[matches[:, side]].sum()) for side, count in enumerate(counts)]
            total = list(map(np.count_nonzero, counts))
            self._found, self._counts = self._found + found, self._counts + total
            self.missed += int(sum(total) - sum(found))
            partners += [(ours.places[i], theirs.places[j]) for i, j in matches if counts[0][i]]
        self.count, self.partners = int(self._counts.max()), np.array(partners, int).reshape(-1, 2)
        self.shown = list(pairs[0]) if pairs else []
        if self.missed > self._worst[0]:
            self._worst = self.missed, observation.number

    def value(self) -> float | None:
        return min(
            (found / total for found, total in zip(self._found, self._counts, strict=True) if total), default=None
        )

    def basis(self) -> str:
        (ours, theirs), total = self._found, self._counts
        return f"{ours:,} of the reference's {total[0]:,} and {theirs:,} of the candidate's {total[1]:,}"

    def cost(self) -> float | None:
        """Return how far the partners are apart in place and score. A detection without one counts as 1."""
        return float((self.total + (self._counts - self._found).sum()) / max(self._counts.sum(), 1))

    def chance(self) -> float:
        return share_slack((self.value() or 0) * self.count, self.count)

    def result(self) -> OutputResult:
        result = super().result()
        return self._malformed or (
            replace(result, worst_feed=self._worst[1]) if result.verdict is Verdict.MISMATCH else result
        )

    def after_the_prompt(self) -> Metric | None:
        return None

    def anchors(self, head: Array) -> Array:
        """Return a head as [image, anchor, channel]."""
        return np.moveaxis(head, self.role.axes[0] if self.role else -2, -1)

    def _images(self, outputs: Mapping[str, Any]) -> Iterator[Found]:
        names = self.settings
        if names.output:
            yield from self._of_head(np.asarray(outputs[names.output]))
            return
        boxes, scores = (np.asarray(outputs[str(name)]).astype(float) for name in (names.boxes, names.scores))
        labels = np.asarray(outputs[names.labels]) if names.labels else np.zeros(scores.shape)
        if boxes.shape[-1:] != (4,) or not boxes.size // 4 == scores.size == labels.size:
            shapes = ", ".join(f"{name!r} {list(np.shape(outputs[name]))}" for name in names.outputs)
            raise InputError(
                f"detections needs a box of 4 numbers, a score and a label for each, and the model has {shapes}."
            )
        corners = _corners(boxes.reshape(-1, 4), self.role.form if self.role else None)
        for places in np.split(np.arange(scores.size), max(int(np.prod(boxes.shape[:-2])), 1)):
            yield Found(corners[places], scores.ravel()[places], labels.ravel()[places], places)

    def _of_head(self, head: Array) -> Iterator[Found]:
        if head.ndim != 3 or self.anchors(head).shape[-1] < 5:
            raise InputError(f"a head has a box and scores for each anchor, and this one is {list(head.shape)}.")
        for number, rows in enumerate(self.anchors(head).astype(np.float32)):
            scores = rows[:, 4 : self.first_extra(rows)]
            if self.role and self.role.form == "yolo_objectness" and scores.shape[1] > 1:
                scores = scores[:, :1] * scores[:, 1:]
            labels, best = scores.argmax(1), np.nan_to_num(scores.max(1))
            order = np.argsort(-best, kind="stable")[:_MAX_HEAD_BOXES]
            order = order[best[order] >= self.settings.min_score * _MIN_SCORE_RATIO]
            corners, kept = _corners(rows[:, :4], "centre"), []
            while order.size:
                kept.append(first := order[0])
                is_apart = (labels[order] != labels[first]) | (_iou(corners[first], corners[order]) <= _HEAD_OVERLAP)
                order = order[1:][is_apart[1:]]
            yield Found(corners[kept], best[kept], labels[kept], np.array(kept, int) + number * len(rows))

    def first_extra(self, rows: Array) -> int:
        """Return the first channel of a head after its scores, such as a landmark, as the first run shows it."""
        if not self._first_extra:
            others = [c for c in range(5, rows.shape[-1]) if rows[..., c].min() < 0 or rows[..., c].max() > 1]
            self._first_extra = min(others, default=rows.shape[-1])
        return self._first_extra

    def _match(self, ours: Found, theirs: Found) -> Array:
        """Return the indices of the partners, on each side."""
        is_taken, matches = np.zeros(len(theirs.scores), bool), []
        for i in np.argsort(-ours.scores, kind="stable") if len(is_taken) else ():
            if (score := ours.scores[i]) < self.settings.min_score * _MIN_SCORE_RATIO:
                break
            gap = np.abs(theirs.scores - score)
            is_alike = gap <= (1 - _MIN_SCORE_RATIO) * np.maximum(np.abs(theirs.scores), abs(score))
            overlap = np.where(
                is_alike & (theirs.labels == ours.labels[i]) & ~is_taken, _iou(ours.corners[i], theirs.corners), 0
            )
            if overlap[best := overlap.argmax()] >= self.settings.iou:
                is_taken[best] = True
                matches.append((i, best))
                self.total += (1 - overlap[best]) ** 2 + (gap[best] / (abs(score) or 1)) ** 2
        return np.array(matches, int).reshape(-1, 2)


class HeadMatching(DetectionMatching):
    """The limit `matched`, for one output that is a raw head."""

    least_count = ENOUGH_DECISIONS

    def __init__(self, limit: float | None = None, role: Role | None = None, lenient: bool = False) -> None:
        super().__init__(Detections(output="head", matched=limit or 1), role, lenient)

    def fits(self, output: Output) -> bool:
        return output.is_surely("head")

    def update(self, observation: Observation) -> None:
        super().update(
            replace(observation, reference={"head": observation.reference}, candidate={"head": observation.candidate})
        )


def _corners(boxes: Array, form: str | None) -> Array:
    first, second = boxes[:, :2], boxes[:, 2:]
    if form == "centre":
        return np.concatenate([first - second / 2, first + second / 2], 1)
    return np.concatenate([first, first + second], 1) if form == "corner_and_size" else boxes


def _iou(box: Array, others: Array) -> Array:
    shared = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.where(union > 0, shared / union, np.isclose(others, box, 1e-2).all(1))))
