"""The real samples on which a candidate is furthest off."""

from __future__ import annotations

import base64
import importlib.util
import io
from dataclasses import replace

import numpy as np

from onnxchain.comparators.metrics.detections import DetectionMatching
from onnxchain.comparators.reference.baseline import Sample
from onnxchain.comparators.results import WorstSample
from onnxchain.errors import import_extra
from onnxchain.loaders.graph.dtypes import Array

_COUNT = 3
_PICTURE_SIDE = 320


class WorstSamples:
    """Keeps the few worst samples of a check."""

    def __init__(self, image_input: str | None) -> None:
        self._image_input = image_input
        self._kept: list[tuple[WorstSample, Array | None, list[Array]]] = []

    def update(self, sample: Sample, error: float, matching: DetectionMatching | None) -> None:
        if (
            sample.name is None
            or sample.name == f"feed {sample.number}"
            or not (error or (matching and matching.missed))
        ):
            return
        least = matching.settings.min_score if matching else 0
        boxes = [found.corners[found.scores >= least] for found in (matching.shown if matching else ())]
        worst = WorstSample(
            name=sample.name, feed=sample.number, error=error, missed=matching.missed if matching else 0
        )
        ranked = sorted(
            [*self._kept, (worst, sample.feed.get(self._image_input or ""), boxes)],
            key=lambda each: (each[0].missed, each[0].error),
        )
        self._kept = list({each[0].name: each for each in ranked}.values())
        self._kept = sorted(self._kept, key=lambda each: (-each[0].missed, -each[0].error))[:_COUNT]

    def result(self) -> tuple[WorstSample, ...]:
        can_draw = importlib.util.find_spec("PIL")
        return tuple(
            replace(worst, picture=_picture(pixels, boxes)) if can_draw and pixels is not None else worst
            for worst, pixels, boxes in self._kept
        )


def _picture(pixels: Array, boxes: list[Array]) -> str:
    pillow, drawing = import_extra("PIL.Image", "images"), import_extra("PIL.ImageDraw", "images")
    values = (pixels[0] if pixels.ndim == 4 else pixels).astype(float)
    values = np.moveaxis(values, 0, -1) if len(values) <= 4 else values
    values = np.broadcast_to(values[..., :3], (*values.shape[:2], 3))
    image = pillow.fromarray(np.uint8((values - values.min()) * (255 / (np.ptp(values) or 1))))
    pen, is_relative = drawing.Draw(image), all(each.max(initial=0) <= 2 for each in boxes)
    for own, colour, width in zip(boxes, ("lime", "red"), (3, 1), strict=False):
        for corners in np.nan_to_num(own * (image.size * 2 if is_relative else 1)):
            pen.rectangle(
                np.sort(corners.reshape(2, 2), 0).ravel().tolist(),
                outline=colour,
                width=width * max(image.width // _PICTURE_SIDE, 1),
            )
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
