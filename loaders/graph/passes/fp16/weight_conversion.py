"""Float32 constants: how far they reach, and their float16 copies. Both go a part at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.weights import DataFile, Span, Weight, WeightStore

FP16_MAX = 65504.0
FP16_MIN_ACCURATE = 6e-6
"""Below this, float16 is off by more than half a percent."""


@dataclass(frozen=True)
class MagnitudeRange:
    peak: float
    """The largest finite magnitude."""
    fill: float | None = None
    """The one value that is out of range, if there is no other: what a mask is made of."""

    @property
    def is_huge(self) -> bool:
        return self.peak > FP16_MAX

    @property
    def is_tiny(self) -> bool:
        return 0 < self.peak < FP16_MIN_ACCURATE


def magnitude_range(weights: WeightStore, tensor: TensorProto) -> MagnitudeRange:
    peak, beyond = 0.0, set[float]()
    for part in _parts(weights, tensor):
        top = max(-float(part.min(initial=0)), float(part.max(initial=0)))
        if not top <= FP16_MAX:
            beyond.update(np.unique(part[np.abs(part) > FP16_MAX])[:2].tolist())
            top = float(np.abs(part[np.isfinite(part)]).max(initial=0))
        peak = max(peak, top)
    return MagnitudeRange(peak, beyond.pop() if beyond in ({-peak}, {peak}) else None)


def min_magnitude(weights: WeightStore, tensor: TensorProto) -> float:
    return min((float(np.abs(part).min(initial=np.inf)) for part in _parts(weights, tensor)), default=np.inf)


def to_fp16(weights: WeightStore, tensor: TensorProto) -> TensorProto:
    """The tensor in float16, where what is out of range becomes an infinity.

    A lone number becomes the largest finite one instead. It is a limit, and may be there to catch infinities.
    """
    weight = weights.find(tensor)
    if weight is None:
        values = weights.read(tensor)
        if values.size == 1 and np.isfinite(values).all():
            values = np.asarray(values.clip(-FP16_MAX, FP16_MAX))
        result = weights.make_tensor(_to_half(values), tensor.name)
    else:
        result = TensorProto(name=tensor.name, data_type=TensorProto.FLOAT16, dims=tensor.dims)
        weights.attach(result, Weight(Span(_HalvedFile(weight.span), 0, weight.span.length // 2)))
    if tensor.doc_string:
        result.doc_string = tensor.doc_string
    result.metadata_props.extend(tensor.metadata_props)
    return result


class _HalvedFile(DataFile):
    """Float16 values that are converted as they are read, and so take no room anywhere."""

    def __init__(self, source: Span) -> None:
        self._source = source

    def read_into(self, buffer: memoryview, offset: int) -> None:
        source, done = self._source, 0
        target = np.frombuffer(buffer, np.float16)
        for chunk in Span(source.file, source.offset + 2 * offset, 2 * buffer.nbytes).chunks():
            part = np.frombuffer(chunk, np.float32)
            target[done : done + part.size] = _to_half(part)
            done += part.size


def _to_half(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float16)


def _parts(weights: WeightStore, tensor: TensorProto) -> Iterator[Array]:
    if weight := weights.find(tensor):
        yield from (np.frombuffer(chunk, np.float32) for chunk in weight.span.chunks())
    else:
        yield weights.read(tensor).ravel()
