"""Rounding weights to integers, with a scale for each block of a row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxchain.loaders.graph.dtypes import Array

_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78)
"""The shares of a block's range that are tried. At 4 bits, clipping the largest weights often pays."""
_DAMPING = 0.01
"""The share of the mean input energy that is added to each channel's, so that the Hessian can be factored."""
_BATCH = 64
"""This many channels are corrected in one matrix product. It affects only speed."""


@dataclass(frozen=True)
class Grid:
    """The number format of a weight: the integers that it is rounded to, and which of them share a scale."""

    bits: int = 8
    block: int | None = None
    """How many neighbours in a row share a scale. None means the whole row."""
    is_symmetric: bool = True
    """Whether the middle integer stands for zero. Otherwise each block has its own zero point."""
    per_tensor: bool = False
    """Whether all rows share one scale."""
    min_scale: float = 0.0
    """The least scale of a row, where a bias must fit into 32 bits in units of it."""

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def fit(self, blocks: Array, dtype: np.dtype[np.floating], shrink: float) -> tuple[Array, Array]:
        """Return the scales and zero points that span a share of each block's range."""
        low, high = np.minimum(blocks.min(-1), 0) * shrink, np.maximum(blocks.max(-1), 0) * shrink
        top = 2 * self.middle - 1
        if self.is_symmetric:
            scales = np.maximum(-low / (self.middle - (self.bits > 4)), high / (self.middle - 1))
        else:
            scales = (high - low) / top
        scales = (
            np.maximum(scales, max(float(np.finfo(dtype).smallest_subnormal), 1e-30)).astype(dtype).astype(np.float32)
        )
        return scales, np.full_like(scales, self.middle) if self.is_symmetric else np.clip(
            np.rint(-low / scales), 0, top
        )

    def encode(self, values: Array, scales: Array, zeros: Array) -> Array:
        """Return the code of the number that is nearest to each value."""
        codes = np.rint(values / scales)
        codes += zeros
        lowest = self.is_symmetric and self.bits > 4  # backends expect 8-bit weights within -127 to 127
        return np.asarray(np.minimum(np.maximum(codes, lowest, out=codes), 2 * self.middle - 1, out=codes))


@dataclass(frozen=True)
class Rounded:
    """Rows of weights as `(codes - zeros) * scales`. The last block of a row is padded."""

    codes: Array
    """Unsigned integers of the shape [rows, blocks, block size]."""
    scales: Array
    """Of the shape [rows, blocks], as is `zeros`."""
    zeros: Array

    def values(self, width: int) -> Array:
        result = (self.codes - self.zeros[..., None].astype(np.float32)) * self.scales[..., None]
        return np.asarray(result.reshape(len(result), -1)[:, :width])


def round_rows(
    rows: Array,
    grid: Grid,
    dtype: np.dtype[np.floating],
    hessian: list[Array] | None = None,
    energy: Array | None = None,
) -> Rounded:
    """Round rows of weights. Scales are exact in `dtype`.

    `hessian` has the diagonal blocks of `X'X`, for the inputs `X` of the layer. With it, each weight's error is
    made up for by those that are rounded after it (Frantar et al., GPTQ), so that the layer's outputs change the least.
    Without it, the `energy` of each input channel can still guide the choice of scales.
    """
    width = rows.shape[1]
    size = grid.block or width
    blocks = np.pad(rows, ((0, 0), (0, -width % size))).reshape(len(rows), -1, size)
    scales, zeros = grid.fit(blocks, dtype, 1.0)
    scales = np.full_like(scales, scales.max()) if grid.per_tensor else scales
    if hessian is not None:
        energy = np.concatenate([np.diag(part) for part in hessian])
    if energy is not None:
        importance = np.pad(energy, (0, -width % size)).reshape(-1, size)
        scales, zeros = _best_fit(blocks, grid, dtype, importance + _DAMPING * np.median(importance))
    codes = grid.encode(blocks, scales[..., None], zeros[..., None]).reshape(len(rows), -1).astype(np.uint8)
    start = 0
    for part in hessian or ():
        columns = start + np.argsort(-np.diag(part), kind="stable")  # those that matter most come first
        feedback = _feedback(part[np.ix_(columns - start, columns - start)])
        codes[:, columns] = _round_in_turn(
            rows.T[columns], feedback, scales.T.copy(), zeros.T.copy(), columns // size, grid
        ).T
        start += len(part)
    return Rounded(codes.reshape(blocks.shape), scales, zeros.astype(np.uint8))


def widened(rounded: Rounded, min_scale: float) -> Rounded:
    """Round the blocks whose scale is below `min_scale` again, with that scale."""
    scales, zeros = np.maximum(rounded.scales, np.float32(min_scale)), rounded.zeros[..., None].astype(np.float32)
    codes = np.rint((rounded.codes - zeros) * (rounded.scales / scales)[..., None]) + zeros
    return Rounded(codes.astype(np.uint8), scales, rounded.zeros)


def _best_fit(blocks: Array, grid: Grid, dtype: np.dtype[np.floating], importance: Array) -> tuple[Array, Array]:
    """Try narrower ranges too, and keep for each block the one with the least error on the inputs that are large."""
    fits = [grid.fit(blocks, dtype, shrink) for shrink in (_SHRINKS if grid.bits < 8 else _SHRINKS[:1])]
    errors = []
    for scales, zeros in ((s[..., None], z[..., None]) for s, z in fits):
        gap = (grid.encode(blocks, scales, zeros) - zeros) * scales - blocks
        errors.append(np.einsum("nbk,nbk,bk->nb", gap, gap, importance.astype(np.float32)))
    best = np.argmin(errors, 0)
    return np.choose(best, [scales for scales, _ in fits]), np.choose(best, [zeros for _, zeros in fits])


def _feedback(hessian: Array) -> Array:
    """Return `F`, such that `hessian = F' D F` for a diagonal `D`. Row k of `F` weighs the errors before column k."""
    flipped = hessian[::-1, ::-1].astype(np.float64)
    flipped[np.diag_indices_from(flipped)] += _DAMPING * np.diag(flipped).mean() + 1e-30
    factor = np.linalg.cholesky(flipped)
    factor /= np.diag(factor).copy()
    return np.ascontiguousarray(factor[::-1, ::-1].T, np.float32)


def _round_in_turn(columns: Array, feedback: Array, scales: Array, zeros: Array, blocks: Array, grid: Grid) -> Array:
    """Round the input channels in turn. `columns` has a row for each, and `blocks` says which scales it takes."""
    errors, codes = np.zeros_like(columns), np.empty(columns.shape, np.uint8)
    for start in range(0, len(columns), _BATCH):
        wanted = columns[start : start + _BATCH] + feedback[start : start + _BATCH, :start] @ errors[:start]
        for k in range(start, min(start + _BATCH, len(columns))):
            scale, zero = scales[blocks[k]], zeros[blocks[k]]
            codes[k] = own = grid.encode(wanted[k - start] + feedback[k, start:k] @ errors[start:k], scale, zero)
            errors[k] = columns[k] - (own - zero) * scale
    return codes
