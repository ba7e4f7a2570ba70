"""The geometry of the page's charts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from onnxchain.comparators.culprit import Culprit, LayerError
from onnxchain.comparators.metrics.distance import ERROR_BINS

WIDTH, HEIGHT = 900, 150
"""Of the area in which the errors along the layers are drawn."""
_MAX_DOTS = 400
_FLOOR = -9


@dataclass(frozen=True)
class Bar:
    bound: str
    count: int
    height: float
    """From 0 to 1, on a log scale, so that one bad value among millions shows."""


def bars(histogram: Mapping[str, int]) -> list[Bar]:
    most = math.log1p(max(histogram.values()))
    return [Bar(bound, count := histogram.get(bound, 0), math.log1p(count) / most) for bound in ERROR_BINS]


@dataclass(frozen=True)
class Dot:
    layer: LayerError
    x: float
    y: float
    own_y: float


@dataclass(frozen=True)
class Curve:
    dots: list[Dot]
    culprit: Dot | None
    ticks: list[tuple[str, float]]


def curve(culprit: Culprit) -> Curve:
    """Errors on a log scale, with zero below it and infinity above. Of many layers, each dot is the worst of some."""
    layers = culprit.layers
    powers = [math.log10(e) for layer in layers for e in (layer.error, layer.own_error) if 0 < e < math.inf]
    low = max(math.floor(min(powers, default=-1)), _FLOOR)
    high = max(math.ceil(max(powers, default=0)), low + 1)
    margin = HEIGHT / 8

    def level(power: float) -> float:
        return round(HEIGHT - margin - (max(power, low) - low) / (high - low) * (HEIGHT - 2 * margin), 1)

    def y(error: float) -> float:
        return HEIGHT if error == 0 else level(math.log10(error)) if error < math.inf else 0

    span = math.ceil(len(layers) / _MAX_DOTS)
    starts = range(0, len(layers), span)
    shown = {max(range(start, min(start + span, len(layers))), key=lambda n: layers[n].error) for start in starts}
    blamed = next((n for n, layer in enumerate(layers) if layer.tensor == culprit.tensor), None)
    dots = {
        n: Dot(layers[n], round((n + 0.5) / len(layers) * WIDTH, 1), y(layers[n].error), y(layers[n].own_error))
        for n in sorted(shown if blamed is None else shown | {blamed})
    }
    decades = [(f"1e{power}", level(power)) for power in range(high, low - 1, -math.ceil((high - low) / 5))]
    return Curve(list(dots.values()), None if blamed is None else dots[blamed], [("∞", 0), *decades, ("0", HEIGHT)])
