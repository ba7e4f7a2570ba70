"""Computing the coordinates of the charts in the HTML report."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.comparators.culprit import Culprit, LayerError
from onnxchain.comparators.metrics.distance import ERROR_BINS
from onnxchain.notes import Tried

# The size of the plot area in the chart of per-layer errors.
WIDTH = 900
HEIGHT = 150
PLOT_HEIGHT = 240
_LINE, _LABEL_WIDTH = 13, 220
_MAX_DOTS = 400
_MIN_EXPONENT = -9
_ROUNDING = 1e-7


@dataclass(frozen=True)
class Bar:
    """One bar of the histogram of absolute errors. `bound` is the upper bound of its bin."""

    bound: str
    count: int
    height: float
    """From 0 to 1, on a log scale, so that one bad value among millions is still visible."""


def bars(histogram: Mapping[str, int]) -> list[Bar]:
    most = math.log1p(max(histogram.values()))
    return [Bar(bound, count := histogram.get(bound, 0), math.log1p(count) / most) for bound in ERROR_BINS]


@dataclass(frozen=True)
class Dot:
    """One layer in the chart. `y` is the position of its total error, and `own_y` that of its own error."""

    layer: LayerError
    x: float
    y: float
    own_y: float


@dataclass(frozen=True)
class Curve:
    """The chart of per-layer errors. `ticks` has the label and the position of each tick on the y axis."""

    dots: list[Dot]
    culprit: Dot | None
    ticks: list[tuple[str, float]]
    jump: tuple[Dot, float] | None
    """The layer at which the total error rises the most above all before it, and that earlier error."""


def curve(culprit: Culprit) -> Curve:
    """Lay out the per-layer errors on a log scale, with zero at the bottom and infinity at the top.

    If there are too many layers to draw, each dot shows the worst of several consecutive layers.
    """
    layers = culprit.layers
    powers = [math.log10(e) for layer in layers for e in (layer.error, layer.own_error) if 0 < e < math.inf]
    low = max(math.floor(min(powers, default=-1)), _MIN_EXPONENT)
    high = max(math.ceil(max(powers, default=0)), low + 1)
    margin = HEIGHT / 8

    def level(power: float) -> float:
        return round(HEIGHT - margin - (max(power, low) - low) / (high - low) * (HEIGHT - 2 * margin), 1)

    def y(error: float) -> float:
        return HEIGHT if error == 0 else level(math.log10(error)) if error < math.inf else 0

    layers_per_dot = math.ceil(len(layers) / _MAX_DOTS)
    numbers = range(len(layers))
    groups = (numbers[start : start + layers_per_dot] for start in numbers[::layers_per_dot])
    shown = {max(group, key=lambda n: layers[n].error) for group in groups}
    culprit_index = next((n for n, layer in enumerate(layers) if layer.tensor == culprit.tensor), None)
    jump = _largest_jump([layer.error for layer in layers])
    marked = {n for n in (culprit_index, jump and jump[0]) if n is not None}
    dots = {
        n: Dot(layers[n], round((n + 0.5) / len(layers) * WIDTH, 1), y(layers[n].error), y(layers[n].own_error))
        for n in sorted(shown | marked)
    }
    decades = [(f"1e{power}", level(power)) for power in range(high, low - 1, -math.ceil((high - low) / 5))]
    culprit_dot = None if culprit_index is None else dots[culprit_index]
    ticks = [("∞", 0), *decades, ("0", HEIGHT)]
    return Curve(list(dots.values()), culprit_dot, ticks, jump and (dots[jump[0]], jump[1]))


def _largest_jump(errors: list[float]) -> tuple[int, float] | None:
    """Return where the error exceeds all earlier ones by the largest factor, and the largest earlier error."""
    before = [0.0, *itertools.accumulate(errors, max)]
    # The step from exactly 0 to the first rounding error is no jump.
    factors = {n: error / max(before[n], _ROUNDING) for n, error in enumerate(errors) if error > before[n]}
    position = max(factors, key=factors.__getitem__, default=None)
    return None if position is None else (position, before[position])


@dataclass(frozen=True)
class Point:
    row: Tried
    x: float
    y: float
    label_y: float


@dataclass(frozen=True)
class Plot:
    """The chart of error against latency, with the value and the position of each tick."""

    points: list[Point]
    errors: list[tuple[str, float]]
    latencies: list[tuple[float, float]]


def plot(rows: Sequence[Tried]) -> Plot:
    """Lay out the forms that were both timed and judged. The error has a log scale, with zero at the bottom."""
    known = [(row, row.seconds, row.error) for row in rows if row.seconds and row.error is not None]
    powers = [math.log10(error) for _, _, error in known if 0 < error < math.inf]
    low = max(math.floor(min(powers, default=-1)), _MIN_EXPONENT)
    high = max(math.ceil(max(powers, default=0)), low + 1)
    longest = 1.05 * max((seconds for _, seconds, _ in known), default=1)

    def y(error: float) -> float:
        share = (min(max(math.log10(error), low), high) - low) / (high - low) if error else -1 / 7
        return round(PLOT_HEIGHT * 7 / 8 * (1 - share), 1)

    points: list[Point] = []
    for row, seconds, error in sorted(known, key=lambda each: -y(each[2])):
        x = round(seconds / longest * WIDTH, 1)
        taken = (point.label_y - _LINE for point in points if abs(point.x - x) < _LABEL_WIDTH)
        points.append(Point(row, x, y(error), min([y(error) - 5, *taken])))
    decades = [(f"1e{power}", y(10.0**power)) for power in range(high, low - 1, -math.ceil((high - low) / 6))]
    return Plot(points, [*decades, ("0", y(0))], [(longest * n / 5, WIDTH * n / 5) for n in range(5)])
