"""Measuring the range of float32 constants and converting them to float16, one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.weights import DataFile, Span, Weight, WeightStore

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
    peak, overflowing = 0.0, set[float]()
    for part in _chunks(weights, tensor):
        chunk_peak = max(-float(part.min(initial=0)), float(part.max(initial=0)))
        if not chunk_peak <= FP16_MAX:
            overflowing.update(np.unique(part[np.abs(part) > FP16_MAX])[:2].tolist())
            chunk_peak = float(np.abs(part[np.isfinite(part)]).max(initial=0))
        peak = max(peak, chunk_peak)
    return MagnitudeRange(peak, overflowing.pop() if overflowing in ({-peak}, {peak}) else None)


def min_magnitude(weights: WeightStore, tensor: TensorProto) -> float:
    return min((float(np.abs(part).min(initial=np.inf)) for part in _chunks(weights, tensor)), default=np.inf)


def to_fp16(weights: WeightStore, tensor: TensorProto) -> TensorProto:
    """Return a float16 copy of a tensor, in which values that overflow become infinities.

    A single-element tensor is clamped to the finite range instead: it is usually a bound, and may be there to catch
    infinities.
    """
    weight = weights.find(tensor)
    if weight is None:
        values = weights.read(tensor)
        if values.size == 1 and np.isfinite(values).all():
            values = np.asarray(values.clip(-FP16_MAX, FP16_MAX))
        result = weights.make_tensor(_cast_to_fp16(values), tensor.name)
    else:
        result = TensorProto(name=tensor.name, data_type=TensorProto.FLOAT16, dims=tensor.dims)
        weights.attach(result, Weight(Span(_Fp16View(weight.span), 0, weight.span.length // 2)))
    if tensor.doc_string:
        result.doc_string = tensor.doc_string
    result.metadata_props.extend(tensor.metadata_props)
    return result


class _Fp16View(DataFile):
    """A float16 view of float32 data. Values are converted as they are read, so they need no storage."""

    def __init__(self, source: Span) -> None:
        self._source = source

    def read_into(self, buffer: memoryview, offset: int) -> None:
        source, done = self._source, 0
        target = np.frombuffer(buffer, np.float16)
        for chunk in Span(source.file, source.offset + 2 * offset, 2 * buffer.nbytes).chunks():
            part = np.frombuffer(chunk, np.float32)
            target[done : done + part.size] = _cast_to_fp16(part)
            done += part.size


def _cast_to_fp16(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float16)


def _chunks(weights: WeightStore, tensor: TensorProto) -> Iterator[Array]:
    if weight := weights.find(tensor):
        yield from (np.frombuffer(chunk, np.float32) for chunk in weight.span.chunks())
    else:
        yield weights.read(tensor).ravel()
