"""Find the factors by which a quantizer has scaled the channels of activations, to move outliers into weights."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxchain.comparators.diff.quantizers import is_qdq
from onnxchain.comparators.locate.layer_errors import is_float
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.runners.tracing.trace import Trace

_BROKEN = 0.35
"""The relative L2 error beyond which a quantized tensor has lost its resemblance to the reference's."""
_MIN_SAMPLES = 4
"""With fewer values in a channel, a factor would fit any error."""
_NEIGHBOURS = 16
"""About one block of a network, over which the error of a sound model changes little."""
_MIN_ERROR = 0.02
"""Rounding to 8 bits alone gives this much, so no factors are looked for below it."""
_MIN_SPREAD = 1.15
"""Factors that differ less among the channels are one wrong scale, and no smoothing."""
_SOME_GAIN = 0.8
"""Fitting factors to noise removes less than a fifth of the error."""
_CLEAR_GAIN = 1 / 3
"""A model counts as smoothed only if the factors of some tensor leave at most this share of its error."""
_JUMP = 4
"""A tensor breaks if it has this many times the error of those before it, and those after it keep half of that."""


@dataclass(frozen=True)
class _Fit:
    factors: Array | None
    error: float
    remaining: float
    """The relative L2 error that is left when the factors are taken out."""


def find_channel_scales(
    reference: Trace, candidate: Trace, pairs: Mapping[Tensor, Tensor]
) -> tuple[dict[Tensor, Array], Tensor | None]:
    """Return the factors of each scaled tensor, and the first tensor that breaks, after which they cannot be found.

    Unlike these factors, a wrong scale is the same for all channels, or takes values out of the next Q node's range.
    """
    floats = (new for new, old in pairs.items() if is_float(candidate, new) and is_float(reference, old))
    fits = {new: _fit(reference[pairs[new]], candidate[new]) for new in floats}
    scales = {
        tensor: fit.factors
        for tensor, fit in fits.items()
        if fit.factors is not None and fit.remaining < min(_SOME_GAIN * fit.error, _BROKEN) and not tensor.is_output
    }
    if not any(fits[tensor].remaining < fits[tensor].error * _CLEAR_GAIN for tensor in scales):
        return {}, None
    tensors = list(fits)
    errors = [fit.remaining if t in scales else fit.error for t, fit in fits.items()]
    for position, error in enumerate(errors):
        usual = statistics.median(errors[max(position - _NEIGHBOURS, 0) : position] or [0])
        later = statistics.median(errors[position : position + _NEIGHBOURS])
        if error > max(_BROKEN / 2, _JUMP * usual) and later > _JUMP / 2 * usual:
            break
    else:
        return scales, None
    scales = {tensor: scales[tensor] for tensor in tensors[:position] if tensor in scales}
    broken = tensor = tensors[position]
    # What breaks at a Q node was too large before it, so the factors of the layer before are not the quantizer's.
    while (node := tensor.producer) and (is_qdq(node) or node.op in ("Relu", "Clip")):
        if scales.pop(tensor := node.inputs[0], None) is not None:
            broken = tensor
    return scales, broken


def _fit(reference: Array, candidate: Array) -> _Fit:
    """Fit a factor to each channel, whether channels come first or last. Nearly equal factors count as none."""
    exact, actual = (np.where(np.abs(x) < 1e18, x, 0).astype(np.float32) for x in (reference, candidate))
    if exact.shape != actual.shape or not (size := float(np.linalg.norm(exact))):
        return _Fit(None, 0, 0)
    error = float(np.linalg.norm(actual - exact)) / size
    best = _Fit(None, error, error)
    for axis in {1, exact.ndim - 1} if exact.ndim > 1 and error > _MIN_ERROR else ():
        others = tuple(other for other in range(exact.ndim) if other != axis)
        energy = (exact * exact).sum(others, keepdims=True)
        factors = (exact * actual).sum(others, keepdims=True) / np.maximum(energy, 1e-30)
        is_known = (energy > 0) & (factors > 1e-3)
        if exact.size < _MIN_SAMPLES * exact.shape[axis] or not is_known.any():
            continue
        low, high = np.percentile(factors[is_known], [5, 95])
        factors = np.where(is_known, factors, np.median(factors[is_known]))
        remaining = float(np.linalg.norm(actual / factors - exact)) / size
        if remaining < best.remaining:
            best = _Fit(factors if high > _MIN_SPREAD * low else None, error, remaining)
    return best
