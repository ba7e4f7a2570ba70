"""Measuring the range of float32 constants and converting them to float16, one chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.weights import DataFile, Span, Weight, WeightStore

_BF16_MAX = (2 - 2**-7) * 2.0**127
FP16_MAX = 65504.0
FP16_MIN_ACCURATE = 6e-6
"""Below this magnitude, the rounding error of float16 can exceed half a percent."""


@dataclass(frozen=True)
class MagnitudeRange:
    """How large the values of a constant get, compared with the range of float16."""

    peak: float
    """The largest finite magnitude."""
    fill: float | None = None
    """The value that overflows float16, if there is only one distinct such value, as in a mask."""

    @property
    def is_huge(self) -> bool:
        return self.peak > FP16_MAX

    @property
    def is_tiny(self) -> bool:
        return 0 < self.peak < FP16_MIN_ACCURATE


def magnitude_range(weights: WeightStore, tensor: TensorProto) -> MagnitudeRange:
    """Measure the peak magnitude of a float32 tensor, and its fill value if it is a mask."""
    peak = 0.0
    overflowing: set[float] = set()
    for part in _chunks(weights, tensor):
        chunk_peak = max(-float(part.min(initial=0)), float(part.max(initial=0)))
        if not chunk_peak <= FP16_MAX:
            overflowing.update(np.unique(part[np.abs(part) > FP16_MAX])[:2].tolist())
            chunk_peak = float(np.abs(part[np.isfinite(part)]).max(initial=0))
        peak = max(peak, chunk_peak)
    return MagnitudeRange(peak, overflowing.pop() if overflowing in ({-peak}, {peak}) else None)


def min_magnitude(weights: WeightStore, tensor: TensorProto) -> float:
    return min((float(np.abs(part).min(initial=np.inf)) for part in _chunks(weights, tensor)), default=np.inf)


def to_fp16(weights: WeightStore, tensor: TensorProto, dtype: int) -> TensorProto:
    """Return a copy of a tensor in a 16-bit type, in which values that overflow become infinities.

    A single-element tensor is clamped to the finite range instead: it is usually a bound, and may be there to catch
    infinities. In bfloat16, the lowest float32 of a mask is clamped too.
    """
    largest = _BF16_MAX if dtype == TensorProto.BFLOAT16 else FP16_MAX
    clamps = dtype == TensorProto.BFLOAT16 or math.prod(tensor.dims) == 1
    return converted(weights, tensor, dtype, largest if clamps else None)


def converted(weights: WeightStore, tensor: TensorProto, dtype: int, largest: float | None = None) -> TensorProto:
    """Return a copy of a tensor in another float type, with finite values clamped to `largest`."""
    source, target = dtypes.to_numpy(tensor.data_type), dtypes.to_numpy(dtype)
    if weight := weights.find(tensor):
        result = TensorProto(name=tensor.name, data_type=dtype, dims=tensor.dims)
        view = _ConvertedView(weight.span, source, target, largest)
        weights.attach(result, Weight(Span(view, 0, dtypes.byte_size(dtype, tensor.dims))))
    else:
        result = weights.make_tensor(_cast(weights.read(tensor), target, largest), tensor.name)
    if tensor.doc_string:
        result.doc_string = tensor.doc_string
    result.metadata_props.extend(tensor.metadata_props)
    return result


class _ConvertedView(DataFile):
    """Float data in another type. Values are converted as they are read, so they need no storage."""

    def __init__(self, span: Span, source: np.dtype[Any], target: np.dtype[Any], largest: float | None) -> None:
        self._span, self._source, self._target, self._largest = span, source, target, largest

    def read_into(self, buffer: memoryview, offset: int) -> None:
        target = np.frombuffer(buffer, self._target)
        size = self._source.itemsize
        done = 0
        for chunk in self._span.slice(offset // self._target.itemsize * size, target.size * size).chunks():
            part = np.frombuffer(chunk, self._source)
            target[done : done + part.size] = _cast(part, self._target, self._largest)
            done += part.size


def _cast(values: Array, dtype: np.dtype[Any], largest: float | None) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        if largest is not None:
            values = np.where(np.isinf(values), values, values.clip(-largest, largest))
        return values.astype(dtype)


def _chunks(weights: WeightStore, tensor: TensorProto) -> Iterator[Array]:
    if weight := weights.find(tensor):
        yield from (np.frombuffer(chunk, np.float32) for chunk in weight.span.chunks())
    else:
        yield weights.read(tensor).ravel()
