"""Compare two constant tensors chunk by chunk, so that large weights need little memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.weights import Span, WeightStore

_CHUNK_SIZE = 1 << 18
_MAX_VALUES_SHOWN = 8


@dataclass(frozen=True)
class StoredTensor:
    """A `TensorProto`, together with the weight store that holds its data."""

    message: TensorProto
    weights: WeightStore

    @property
    def size(self) -> int:
        return math.prod(self.message.dims)

    @property
    def type(self) -> str:
        return f"{dtypes.name_of(self.message.data_type)}{list(self.message.dims)}"

    def __str__(self) -> str:
        """Show the values of a small tensor, or the type and shape of a larger one."""
        if self.size > _MAX_VALUES_SHOWN:
            return self.type
        values = self.weights.read(self.message)
        text = ", ".join(map(str, values.flat))
        return f"[{text}]" if values.ndim else text

    def parts(self) -> Iterator[Array]:
        """Yield the flattened values in chunks."""
        weight, dtype = self.weights.find(self.message), self.message.data_type
        if weight is None or not dtypes.is_plain(dtype):
            whole = self.weights.read(self.message).ravel()
            yield from (whole[start : start + _CHUNK_SIZE] for start in range(0, whole.size, _CHUNK_SIZE))
            return
        span, step = weight.span, _CHUNK_SIZE * dtypes.to_numpy(dtype).itemsize
        for start in range(0, span.length, step):
            part = Span(span.file, span.offset + start, min(step, span.length - start))
            yield np.frombuffer(part.read(), dtypes.to_numpy(dtype))


def constant_change(old: StoredTensor, new: StoredTensor) -> str | None:
    """Describe how a constant changed, or return None if the two are bitwise identical.

    The text continues a sentence whose subject is the tensor, such as "is 2.0, was 1.0".
    """
    retyped = f"is {new.type}, was {old.type}" if new.type != old.type else None
    has_text = TensorProto.STRING in (old.message.data_type, new.message.data_type)
    if retyped and (has_text or list(old.message.dims) != list(new.message.dims)):
        return retyped
    count, first, error = 0, 0, 0.0
    for number, (a, b) in enumerate(zip(old.parts(), new.parts(), strict=True)):
        wrong = np.flatnonzero(_unequal(a, b))
        if wrong.size and not count:
            first = number * _CHUNK_SIZE + int(wrong[0])
        count += wrong.size
        if wrong.size and not has_text:
            error += _squared_distance(_wide(a[wrong]), _wide(b[wrong]))
    if not count:
        return retyped and f"{retyped}, with the same values"
    if new.size <= _MAX_VALUES_SHOWN and not retyped:
        return f"is {new}, was {old}"
    place = [int(index) for index in np.unravel_index(first, tuple(new.message.dims))]
    text = f"differs in {count:,} of {new.size:,} values, first at {place}"
    if not has_text and (norm := sum(_squared_distance(_wide(part), np.zeros(1)) for part in old.parts())):
        text += f" (relative L2 {math.sqrt(error / norm):.2g})"
    return f"{retyped}, and {text}" if retyped else text


def _unequal(a: Array, b: Array) -> Array:
    if a.dtype.kind == "O":
        return np.asarray(a != b)
    if a.dtype != b.dtype:
        return np.asarray(_wide(a) != _wide(b))
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
    return np.asarray(a.view(bits) != b.view(bits))


def _wide(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _squared_distance(a: Array, b: Array) -> float:
    """Return the sum of the squared differences."""
    with np.errstate(all="ignore"):
        return float(np.square(np.abs(a - b)).sum())
