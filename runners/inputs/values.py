"""Values for one input, fit for its role."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.roles import Role

_WORDS = np.array(["the", "a", "cat", "dog", "Monday", "runs", "fast", "naïve", "42", "two words"], object)


@dataclass(frozen=True)
class ValueGenerator:
    """What all inputs of one feed share."""

    rng: np.random.Generator
    number: int
    shortest: int
    """The smallest size of any axis of the feed."""
    steps: int
    """The length of the feed's sequences, as far as it can be told."""
    tame: bool
    """Keep to small positive values, which nearly any model can take."""
    switches: Mapping[str, int]
    """The values of the inputs that choose among branches."""

    def values(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], role: Role) -> Array:
        if dtype.kind == "O":
            values = self.rng.choice(_WORDS, shape)
        elif name in self.switches and (dtype.kind == "b" or not self.tame):
            values = np.full(shape, self.switches[name])
        elif role.is_mask:
            # In a padding mask it is the padding that is marked.
            values = self._mask(shape) ^ ("pad" in name.lower())
        elif role.rows is not None:
            values = self._spanning(role.rows.start, min(role.rows.stop - 1, _limits(dtype)[1]), shape)
        elif dtype.kind == "b":
            values = self.rng.random(shape) < 0.5
        elif dtypes.is_integer(dtype):
            values = self._integers(dtype, shape, role)
        elif role.is_positive or self.tame:
            values = self.rng.uniform(0.5, 1.0 if self.tame else 1.5, shape)
        else:
            values = self.rng.standard_normal(shape, np.float64 if dtype == np.float64 else np.float32)
        return np.asarray(values).astype(dtype, copy=False)

    def within(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], low: float, high: float) -> Array:
        if dtypes.is_float(dtype):
            return np.asarray(self.rng.uniform(low, high, shape)).astype(dtype)
        least, most = _limits(dtype)
        if dtype.kind == "O" or not least <= math.ceil(low) <= math.floor(high) <= most:
            raise InputError(f"input {name!r} is {dtype.name}, and cannot go from {low} to {high}.")
        return self._spanning(math.ceil(low), math.floor(high), shape).astype(dtype)

    def _spanning(self, low: int, high: int, shape: tuple[int, ...]) -> Array:
        values = self.rng.integers(low, high, shape, endpoint=True)
        if values.size >= 4:
            values.flat[1], values.flat[2] = high, low
        return values

    def _integers(self, dtype: np.dtype[Any], shape: tuple[int, ...], role: Role) -> Array:
        least, most = _limits(dtype)
        if role.is_length:
            return self._lengths(self.steps, math.prod(shape)).reshape(shape)
        if role.indexes_dynamic_axis:
            return self._spanning(0, min(max(self.shortest - 1, 0), most), shape)
        if role.is_count:
            return self._spanning(1, 1 if self.tame else 4, shape)
        if self.tame:
            return self._spanning(int(role.is_positive), 1, shape)
        low, high = (least, most) if dtype.itemsize == 1 else (max(least, -100), 100)
        return self._spanning(1 if role.is_positive else low, high, shape)

    def _lengths(self, full: int, count: int) -> Array:
        """The first is full, and the others fall short of it by up to a half."""
        lengths = self.rng.integers((full + 1) // 2, max(full - 1, (full + 1) // 2), count, endpoint=True)
        lengths[:1] = full
        return lengths

    def _mask(self, shape: tuple[int, ...]) -> Array:
        rows = math.prod(shape[:-1])
        # A lone row is padded in every other feed.
        lengths = self._lengths(shape[-1], 2)[[1 - self.number % 2]] if rows == 1 else self._lengths(shape[-1], rows)
        return np.arange(shape[-1]) < lengths.reshape(*shape[:-1], 1)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    if not dtypes.is_integer(dtype):
        return -(2**24), 2**24
    bits = dtypes.bits(dtypes.from_numpy(dtype))
    return (0, min(2**bits, 2**63) - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
