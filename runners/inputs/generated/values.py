"""Generate random values for an input that suit its use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.input_uses import InputUse

_WORDS = np.array(["the", "a", "cat", "dog", "Monday", "runs", "fast", "naïve", "42", "two words"], object)


@dataclass(frozen=True)
class ValueGenerator:
    """Generates the values of one feed. The fields are the state that all inputs of that feed share."""

    rng: np.random.Generator
    number: int
    """The index of the feed."""
    shortest: int
    """The smallest size of any axis of the feed."""
    steps: int
    """The feed's sequence length, as far as the shapes reveal it."""
    tame: bool
    """Use only small positive values, which nearly any model accepts."""
    switches: Mapping[str, int]
    """The values of the inputs that select a branch."""

    def values(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], use: InputUse) -> Array:
        """Generate an array for an input, with values that suit its use."""
        if dtype.kind == "O":
            values = self.rng.choice(_WORDS, shape)
        elif use.is_position:
            values = self._positions(shape, use.rows or range(shape[-1]))
        elif name in self.switches and (dtype.kind == "b" or not self.tame):
            values = np.full(shape, self.switches[name])
        elif use.is_mask:
            values = self._mask(shape) ^ use.is_inverted
        elif use.rows is not None:
            values = self._sample_integers(use.rows.start, min(use.rows.stop - 1, _limits(dtype)[1]), shape)
        elif dtype.kind == "b":
            values = self.rng.random(shape) < 0.5
        elif dtypes.is_integer(dtype):
            values = self._integers(dtype, shape, use)
        elif use.is_positive or self.tame:
            values = self.rng.uniform(0.5, 1.0 if self.tame else 1.5, shape)
        else:
            values = self.rng.standard_normal(shape, np.float64 if dtype == np.float64 else np.float32)
        return np.asarray(values).astype(dtype, copy=False)

    def within(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], low: float, high: float) -> Array:
        """Generate an array with values from `low` to `high`, the range that the user gave for the input."""
        if dtypes.is_float(dtype):
            return np.asarray(self.rng.uniform(low, high, shape)).astype(dtype)
        least, most = _limits(dtype)
        if dtype.kind == "O" or not least <= math.ceil(low) <= math.floor(high) <= most:
            raise InputError(f"input {name!r} is {dtype.name}, and cannot take the range {low} to {high}.")
        return self._sample_integers(math.ceil(low), math.floor(high), shape).astype(dtype)

    def _sample_integers(self, low: int, high: int, shape: tuple[int, ...]) -> Array:
        """Sample integers from `low` to `high` inclusive. An array of 4 or more elements contains both bounds."""
        values = self.rng.integers(low, high, shape, endpoint=True)
        if values.size >= 4:
            values.flat[1], values.flat[2] = high, low
        return values

    def _integers(self, dtype: np.dtype[Any], shape: tuple[int, ...], use: InputUse) -> Array:
        least, most = _limits(dtype)
        if use.is_length:
            return self._lengths(self.steps, math.prod(shape)).reshape(shape)
        if use.indexes_dynamic_axis:
            return self._sample_integers(0, min(max(self.shortest - 1, 0), most), shape)
        if use.is_count:
            return self._sample_integers(1, 1 if self.tame else 4, shape)
        if self.tame:
            return self._sample_integers(int(use.is_positive), 1, shape)
        low, high = (least, most) if dtype.itemsize == 1 else (max(least, -100), 100)
        return self._sample_integers(1 if use.is_positive else low, high, shape)

    def _lengths(self, full: int, count: int) -> Array:
        """Sample `count` sequence lengths. The first is `full`, and the others are shorter by up to a half."""
        lengths = self.rng.integers((full + 1) // 2, max(full - 1, (full + 1) // 2), count, endpoint=True)
        lengths[:1] = full
        return lengths

    def _positions(self, shape: tuple[int, ...], rows: range) -> Array:
        """Count up along the last axis. Every other feed ends at the last row of the position table."""
        first = max(len(rows) - shape[-1], 0) if self.number % 2 else 0
        return np.broadcast_to(rows.start + (first + np.arange(shape[-1])) % max(len(rows), 1), shape)

    def _mask(self, shape: tuple[int, ...]) -> Array:
        rows = math.prod(shape[:-1])
        # A mask with a single row alternates between padded and full from feed to feed.
        lengths = self._lengths(shape[-1], 2)[[1 - self.number % 2]] if rows == 1 else self._lengths(shape[-1], rows)
        return np.arange(shape[-1]) < lengths.reshape(*shape[:-1], 1)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the lowest and the highest integer that may be generated for a dtype."""
    if dtype.kind == "b":
        return 0, 1
    if not dtypes.is_integer(dtype):
        return -(2**24), 2**24
    bits = dtypes.bits(dtypes.from_numpy(dtype))
    return (0, min(2**bits, 2**63) - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
