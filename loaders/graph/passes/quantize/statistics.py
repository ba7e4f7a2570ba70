"""What calibration learns about a tensor. Each statistic takes in values one feed at a time, and keeps none of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

Method = Literal["mse", "percentile", "minmax"]
_BINS = 2048
"""Eight bins for each 8-bit step, so that a range that is clipped to an eighth still has one for each."""
_CLIPPED_SHARE = 1e-5
"""What the method `percentile` cuts off at each end."""
_OUTLIER_WEIGHT = 6
"""Before a MatMul, clipping does more harm than its squared error says, since a transformer relies on its outliers."""
_MAX_HESSIAN_WIDTH = 4096
"""A block of this width takes 64 MB."""
_CONV_HESSIAN_WIDTH = 1152
"""A 3 by 3 kernel on 128 channels. A convolution is seen on too few patches to estimate more correlations."""
_PATCHES = 256
"""How many places of each image are sampled. Neighbouring patches add little."""
_SHRINKAGE = 0.5
"""With as many rows as channels, this share is added to the diagonal, so that chance correlations are not followed."""
_ROWS_AT_ONCE = 512
"""Multiplying fewer rows at a time would be bound by the speed of memory."""


class Channels:
    """The range, mean and mean square of each channel."""

    def __init__(self, axis: int | None) -> None:
        """With `axis` None, the whole tensor counts as one channel."""
        self.axis, self.count = axis, 0
        self.low = self.high = self._sum = self._squares = np.zeros(1)

    def update(self, value: Array) -> None:
        rows = value.reshape(1, 1, -1) if self.axis is None else _by_channel(value, self.axis)
        self.low, self.high = np.minimum(self.low, rows.min((0, 2))), np.maximum(self.high, rows.max((0, 2)))
        self._sum = self._sum + rows.sum((0, 2))
        self._squares = self._squares + np.einsum("ijk,ijk->j", rows, rows)
        self.count += rows[:, 0].size

    @property
    def mean(self) -> Array:
        return self._sum / max(self.count, 1)

    @property
    def mean_square(self) -> Array:
        return self._squares / max(self.count, 1)

    def divide(self, factors: Array) -> None:
        """Account for a change to the model that divides each channel by a factor."""
        self.low, self.high, self._sum = self.low / factors, self.high / factors, self._sum / factors
        self._squares = self._squares / factors**2


def _by_channel(value: Array, axis: int) -> Array:
    return value.reshape(int(np.prod(value.shape[:axis])), value.shape[axis], -1)


class Histogram:
    """The distribution of a tensor's values within a known range."""

    def __init__(self, low: float, high: float) -> None:
        self._low, self._high = low, max(high, low + 1e-12)
        self._counts = np.zeros(_BINS + 1, np.int64)

    def update(self, value: Array) -> None:
        density = np.float32(_BINS / (self._high - self._low))
        places = (value.ravel() - np.float32(self._low)) * density + np.float32(0.5)
        self._counts += np.bincount(np.clip(places, 0, _BINS, out=places).astype(np.intp), minlength=_BINS + 1)

    def best_range(self, method: Method, is_symmetric: bool, keeps_outliers: bool) -> tuple[float, float]:
        """Return the range to quantize to. It includes zero."""
        values, total = np.linspace(self._low, self._high, _BINS + 1), self._counts.sum()
        if method == "minmax" or not total:
            return self._low, self._high
        if method == "percentile":
            ranks = [_CLIPPED_SHARE * total, (1 - _CLIPPED_SHARE) * total]
            low, high = values[np.searchsorted(np.cumsum(self._counts), ranks)]
            return min(low, 0), max(high, 0)
        shares = np.geomspace(0.05, 1, 48)
        lows, highs = self._low * shares, self._high * shares
        if is_symmetric:
            lows = -(highs := np.maximum(-lows, highs))
        below = np.maximum(lows[:, None] - values, 0) ** 2 @ self._counts
        above = np.maximum(values - highs[:, None], 0) ** 2 @ self._counts
        rounded = total - self._counts[np.abs(values).argmin()]  # zero is exact
        clipping = (_OUTLIER_WEIGHT if keeps_outliers else 1) * (below[:, None] + above)
        errors = clipping + rounded * ((highs - lows[:, None]) / 255) ** 2 / 12
        i, j = (np.diag(errors).argmin(),) * 2 if is_symmetric else np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[i]), float(highs[j])


class Hessian:
    """`X'X` for the inputs `X` of a layer. Of a very wide one, only blocks along the diagonal are kept."""

    def __init__(self, width: int, kernel: Sequence[int] = ()) -> None:
        """With the `kernel` of a convolution, the rows of `X` are a sample of the patches that it sees."""
        self._kernel, self._random = tuple(kernel), np.random.default_rng(0)
        widest = _CONV_HESSIAN_WIDTH if kernel else _MAX_HESSIAN_WIDTH
        self._edges = np.linspace(0, width, -(-width // widest) + 1).astype(int)
        self.blocks: list[Array] = []
        self.nbytes = int(4 * (np.diff(self._edges) ** 2).sum())
        self.count = 0
        self._pending: list[Array] = []

    def update(self, value: Array) -> None:
        self._pending.append((self._patches(value) if self._kernel else value).reshape(-1, self._edges[-1]))
        self.count += len(self._pending[-1])
        if sum(map(len, self._pending)) >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            rows, self._pending = np.concatenate(self._pending), []
            for number, part in enumerate(np.split(rows, self._edges[1:-1], 1)):
                product = part.T @ part
                if number < len(self.blocks):
                    self.blocks[number] += product
                else:
                    self.blocks.append(product)

    def estimate(self) -> list[Array]:
        """Return the blocks, and forget them. The fewer rows there were, the less their correlations are believed."""
        self.flush()
        blocks, self.blocks = self.blocks, []
        for block in blocks:
            doubt = _SHRINKAGE * len(block) / self.count
            block[np.diag_indices_from(block)] += doubt * (np.diag(block) + np.median(np.diag(block)))
        return blocks

    def _patches(self, value: Array) -> Array:
        margins = [(0, 0), (0, 0), *((size // 2, size // 2) for size in self._kernel)]
        padded, axes = np.pad(value, margins) if max(self._kernel) > 1 else value, tuple(range(2, value.ndim))
        windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, self._kernel, axes), 1, value.ndim - 1)
        places = windows.shape[: value.ndim - 1]
        chosen = self._random.permutation(int(np.prod(places)))[: _PATCHES * len(value)]
        return np.asarray(windows[np.unravel_index(chosen, places)])
