"""Deciding whether an error could be one more draw of the noise that rounding makes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

_MODEL_SLACK = 1.3
"""A quantizer may clip a few weights, and so leave somewhat more error than plain rounding."""
_SIGMAS = 3.5
"""How many standard deviations of chance an error may lie above the draws."""
_EARLY_CHANCE = 1.15
"""An error that exceeds the first draws by more than this, and the slack, needs further draws."""
_NEW_DIRECTION = 2.5
"""One more draw exceeds six others by this factor in less than 1% of all cases, even if the noise is one number."""
_LEAST_NEW = 0.5
"""A part of the error that is smaller than this share of the spread may come from the curvature of the model."""
_MIN_DRAWS, _MIN_VALUES = 6, 64
_CHANNEL_SLACK = 8
"""Rounding shifts a channel by about one normal variable, and the worst of thousands must pass."""
_MIN_BREADTH = 5
"""An error in fewer values is a single event, such as a class that flips, and says nothing about its channel."""
_FLOAT_NOISE = 1e-4
_SKETCH_VALUES = 1 << 14


@dataclass
class Squares:
    """The sums of squares of some arrays, as a whole and by channel, and a sample of their values."""

    total: float = 0.0
    channels: dict[tuple[int, int], Array] = field(default_factory=dict)
    """The sums of squares and of fourth powers, by the axis (1 or the last) and its size."""
    sketch: list[Array] = field(default_factory=list)

    def add(self, values: Array) -> None:
        squares = np.square(values, dtype=float)
        self.total += float(squares.sum())
        self.sketch.append(values.ravel()[:: (values.size // _SKETCH_VALUES) | 1].astype(float))
        for axis in {1, values.ndim - 1} if values.ndim > 1 and values.size else ():
            rows = squares.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
            key = -1 if axis == values.ndim - 1 else axis, values.shape[axis]
            sums = [rows.sum((0, 2)), np.einsum("ijk,ijk->j", rows, rows)]
            self.channels[key] = self.channels.get(key, 0) + np.array(sums)

    def norms(self, key: tuple[int, int] | None = None) -> Array:
        return np.asarray(np.sqrt(self.total if key is None else self.channels[key][0]))

    def breadths(self, key: tuple[int, int]) -> Array:
        """Return over how many values, in effect, each channel's sum is spread."""
        squares, fourths = self.channels[key]
        return np.asarray(squares**2 / (fourths + 1e-300))


@dataclass
class Evidence:
    """What has been measured for one output, on some runs."""

    size: Squares = field(default_factory=Squares)
    error: Squares = field(default_factory=Squares)
    activations: Squares = field(default_factory=Squares)
    """The error from rounding and clipping activations."""
    rest: Squares = field(default_factory=Squares)
    """The error that remains without that. It is due to the rounding of weights, or to a fault."""
    draws: list[Squares] = field(default_factory=list)
    """How far the output moves each time that the weights are disturbed."""
    activation_share: float = 0.0
    """What remains is no fault if it is below this share of the error from activations."""
    may_compensate: bool = False
    """Whether the weights may have been fitted to the rounded activations."""

    def relative(self, norm: Any) -> float:
        return float(norm / (self.size.norms() or 1))

    def spread(self, key: tuple[int, int] | None = None) -> Array:
        return np.asarray(np.sqrt(np.mean([draw.norms(key) ** 2 for draw in self.draws], 0)))

    def objection(self, *, is_final: bool) -> str | None:
        """Say what rounding does not explain. Until it `is_final`, allow for only some chance."""
        rest, spread = self._uncompensated(), self.spread()
        chance = self._chance() if is_final else min(self._chance(), _EARLY_CHANCE)
        floor = max(self.activation_share * self.activations.norms(), _FLOAT_NOISE * self.size.norms())
        is_suspect = rest > max(_MODEL_SLACK * min(chance, _EARLY_CHANCE) * spread, floor)
        if is_suspect and (rest > _MODEL_SLACK * chance * spread or self._has_a_new_direction()):
            return self._describe(*self._main_channel())
        for key in (key for key in self.size.channels if key[1] > 1):
            own, sizes = self.spread(key), self.size.norms(key)
            typical = np.maximum(np.median(own), max(self.relative(spread), _FLOAT_NOISE) * sizes)
            limits = _CHANNEL_SLACK * max(chance / 2, 1) * np.maximum(own, typical)
            floors = 3 * self.activation_share * self.activations.norms(key) + 1e-7 * sizes.max()
            excess = self.rest.norms(key) / (np.maximum(limits, floors) + 1e-30)
            excess[self.rest.breadths(key) < _MIN_BREADTH] = 0
            if excess.max() > 1:
                return self._describe(key, int(excess.argmax()))
        return None

    def _uncompensated(self) -> float:
        """Return the norm of `rest`, less any part that cancels the activations' error, as a corrected bias does."""
        error, activations, rest = (float(part.norms()) for part in (self.error, self.activations, self.rest))
        return min(rest, math.sqrt(max(error**2 - activations**2, 0))) if self.may_compensate else rest

    def _has_a_new_direction(self) -> bool:
        """Return whether `rest` stands out once the directions of the draws are taken away.

        If a few weights cause most of the noise, its size says little. But those move the output in only a few ways.
        """
        *draws, rest = (np.concatenate(part.sketch) for part in (*self.draws, self.rest))
        if len(draws) < _MIN_DRAWS or np.count_nonzero(draws[0]) < _MIN_VALUES:
            return False
        left = []
        for i, draw in enumerate(draws):
            others, both = np.array(draws[:i] + draws[i + 1 :]).T, np.array([draw, rest]).T
            left.append(np.linalg.norm(both - others @ np.linalg.lstsq(others, both)[0], axis=0))
        of_draws, of_rest = np.array(left).T
        least = _LEAST_NEW * np.sqrt(np.square(draws).sum(1).mean())
        return bool(of_rest.mean() > max(_NEW_DIRECTION * of_draws.max(), least))

    def _main_channel(self) -> tuple[tuple[int, int] | None, int]:
        """Return the channel that has much of the error, if there is one among several."""
        for key, (squares, _) in self.rest.channels.items():
            if key[1] > 4 and squares.max() > 0.4 * self.rest.total and self.rest.breadths(key).max() >= _MIN_BREADTH:
                return key, int(squares.argmax())
        return None, 0

    def _chance(self) -> float:
        """Return the factor by which one draw may exceed the others. It is near 1 if the noise has many directions."""
        sketches = np.array([np.concatenate(draw.sketch) for draw in self.draws])
        norms = np.linalg.norm(sketches, axis=1)
        if len(norms) < 2 or not norms.all():
            return 1.0
        cosines = (sketches @ sketches.T / np.outer(norms, norms))[np.triu_indices(len(norms), 1)]
        by_directions = math.sqrt(np.mean(cosines**2) / 2 * (1 + 1 / len(norms)))
        deviation = min(max(by_directions, float(np.std(np.log([d.norms() for d in self.draws]), ddof=1))), 1)
        return 1 + _SIGMAS * deviation * (1 + deviation)

    def _describe(self, key: tuple[int, int] | None, index: int) -> str:
        parts = self.size, self.error, self.activations, self.rest
        size, error, activations, rest, spread = (
            float(np.ravel(n)[index]) for n in (*(p.norms(key) for p in parts), self.spread(key))
        )
        size, explained = size or error or 1, math.hypot(activations, spread)
        where = "" if key is None else f"in {'column' if key[0] == -1 else 'channel'} {index}, "
        if error < 1.5 * explained:
            where, error, explained = f"{where}with activations left unrounded, ", rest, spread
        return f"{where}error {error / size:.2g}, of which rounding explains {explained / size:.2g}"
