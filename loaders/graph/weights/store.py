"""The weight store, which keeps the data of a model's large tensors on disk."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.protos import all_tensors, clone
from onnxchain.loaders.graph.weights.file_ranges import JoinedRows, ScaledRows, ScratchFile, Span

LARGE_TENSOR_BYTES = 4096
"""A tensor with at least this many bytes is kept on disk, and the model holds a stub for it."""

_BLOCK_BYTES = 1 << 19

# Random, so that no file can hold a token by accident or by design. For ONNX's checker, # means "held in memory".
TOKEN_PREFIX = f"#{os.urandom(8).hex()}:"
_serial = itertools.count()


@dataclass(frozen=True, slots=True)
class Weight:
    """The location of a stub's data, and the details needed to restore the original `TensorProto` exactly."""

    span: Span
    field: int = TensorProto.RAW_DATA_FIELD_NUMBER
    """The `TensorProto` field that held the data. Packed floats and doubles have the same layout as raw data."""
    states_location: bool = False
    """Whether the original tensor set `data_location` explicitly, so that restoring it sets the field too."""


class WeightStore:
    """Maps the stubs of a model, and of its copies, to their data on disk.

    A *stub* is a `TensorProto` whose data has been left out. It keeps its name, type and shape, and is marked as
    external data whose location is a unique token instead of a path. The token survives any copy of the message, and
    the store maps it to the span of a file that holds the data.
    """

    def __init__(self) -> None:
        self._weights: dict[str, Weight] = {}
        self._scratch: ScratchFile | None = None

    def attach(self, tensor: TensorProto, weight: Weight) -> None:
        """Turn a tensor that holds no data into a stub for `weight`."""
        token = f"{TOKEN_PREFIX}{next(_serial):08x}"
        self._weights[token] = weight
        set_external_data(tensor, token)

    def include(self, other: WeightStore) -> None:
        """Accept the stubs of another store too. Tokens are unique across all stores."""
        self._weights |= other._weights

    def find(self, tensor: TensorProto) -> Weight | None:
        """Return the weight that a stub refers to, or None if the tensor is not a stub of this store."""
        return self._weights.get(tensor.external_data[0].value) if tensor.external_data else None

    def is_absent(self, tensor: TensorProto) -> bool:
        """Whether the tensor refers to external data that was not opened."""
        return tensor.data_location == TensorProto.EXTERNAL and self.find(tensor) is None

    def absent_locations(self, model: ModelProto) -> set[str]:
        """Return the locations of the external data that a model refers to and that was not opened."""
        return {external_entries(t).get("location", "") for t, _ in all_tensors(model) if self.is_absent(t)}

    def require_present(self, model: ModelProto) -> None:
        """Raise if the model refers to external data that was not opened."""
        for tensor, _ in all_tensors(model):
            if self.is_absent(tensor):
                raise _absent_error(tensor)

    def spill(self, data: memoryview) -> Span:
        """Write bytes to the store's scratch file, and return their span."""
        return self.spill_parts([data], data.nbytes)

    def spill_parts(self, parts: Iterable[memoryview], length: int) -> Span:
        """Like `spill`, for `length` bytes that come in parts."""
        scratch = self._scratch = self._scratch or ScratchFile()
        return scratch.append(parts, length)

    def lift(self, tensor: TensorProto) -> None:
        """If a tensor's raw data is large, move it to disk and turn the tensor into a stub."""
        if tensor.data_location != TensorProto.EXTERNAL and len(data := tensor.raw_data) >= LARGE_TENSOR_BYTES:
            weight = Weight(self.spill(memoryview(data)), states_location=tensor.HasField("data_location"))
            tensor.ClearField("raw_data")
            self.attach(tensor, weight)

    def make_tensor(self, value: Array, name: str = "") -> TensorProto:
        """Convert an array to a `TensorProto`, which is a stub if the array is large."""
        dtype = dtypes.from_numpy(value.dtype)
        if value.nbytes < LARGE_TENSOR_BYTES or not dtypes.is_plain(dtype):
            tensor = numpy_helper.from_array(value, name)
            self.lift(tensor)
            return tensor
        tensor = TensorProto(name=name, data_type=dtype, dims=value.shape)
        # In blocks, so that a transposed or broadcast view is never copied whole.
        blocks = np.array_split(value, min(len(value), value.nbytes // _BLOCK_BYTES + 1))
        self.attach(tensor, Weight(self.spill_parts(map(dtypes.raw_bytes, blocks), value.nbytes)))
        return tensor

    def join_columns(self, matrices: Sequence[TensorProto]) -> TensorProto:
        """Concatenate matrices horizontally. If all of them are stubs, no data is read.

        The matrices must have the same height and the same type, for which `dtypes.is_plain` must hold.
        """
        spans = [weight.span for matrix in matrices if (weight := self.find(matrix))]
        if len(spans) < len(matrices):
            return self.make_tensor(np.hstack([self.read(matrix) for matrix in matrices]))
        height, width = matrices[0].dims[0], sum(matrix.dims[1] for matrix in matrices)
        tensor = TensorProto(data_type=matrices[0].data_type, dims=[height, width])
        self.attach(tensor, Weight(Span(JoinedRows(spans, height), 0, sum(map(len, spans)))))
        return tensor

    def scale_rows(self, tensor: TensorProto, factors: Array) -> TensorProto | None:
        """Multiply a float32 stub along its first axis, without storing the result.

        Return None for any other tensor, and where the result may not be finite.
        """
        if not (weight := self.find(tensor)) or tensor.data_type != TensorProto.FLOAT or not weight.span.length:
            return None
        if weight.span.length > len(factors) * _BLOCK_BYTES:  # each read of a part computes whole rows
            return None
        limit = float(np.finfo(np.float32).max) / max(float(np.abs(factors).max()), 1)
        chunks = (np.frombuffer(chunk, np.float32) for chunk in weight.span.chunks())
        if not all(-limit < chunk.min() and chunk.max() < limit for chunk in chunks):
            return None
        result = TensorProto(data_type=tensor.data_type, dims=tensor.dims)
        self.attach(result, Weight(Span(ScaledRows(weight.span, factors.astype(np.float32)), 0, weight.span.length)))
        return result

    def read(self, tensor: TensorProto) -> Array:
        """Return a tensor's values as an array. Strings are `str`, or `bytes` if they are not UTF-8."""
        if self.is_absent(tensor):
            raise _absent_error(tensor)
        weight = self.find(tensor)
        if tensor.data_type == TensorProto.STRING:
            return np.array([decode_if_text(item) for item in tensor.string_data], dtype=object).reshape(tensor.dims)
        if weight is None:
            return numpy_helper.to_array(tensor)
        if dtypes.is_plain(tensor.data_type):
            return np.frombuffer(weight.span.read(), dtypes.to_numpy(tensor.data_type)).reshape(tensor.dims)
        whole = clone(tensor)
        self.fill(whole)
        return numpy_helper.to_array(whole)

    def fill(self, tensor: TensorProto) -> None:
        """Load a stub's data into it, making it an ordinary tensor. Any other tensor is left unchanged."""
        if weight := self.find(tensor):
            clear_stub(tensor, weight)
            data = weight.span.read()
            if weight.field == TensorProto.RAW_DATA_FIELD_NUMBER:
                tensor.raw_data = bytes(data)
            elif weight.field == TensorProto.FLOAT_DATA_FIELD_NUMBER:
                tensor.float_data.extend(np.frombuffer(data, np.float32))
            else:
                tensor.double_data.extend(np.frombuffer(data, np.float64))


def decode_if_text(data: bytes) -> str | bytes:
    """Decode bytes as UTF-8, or return them unchanged if they are not valid UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def clear_stub(tensor: TensorProto, weight: Weight) -> None:
    """Remove the external data fields that mark a tensor as a stub. This does not load its data."""
    tensor.ClearField("external_data")
    if weight.states_location:
        tensor.data_location = TensorProto.DEFAULT
    else:
        tensor.ClearField("data_location")


def set_external_data(tensor: TensorProto, location: str, **entries: int) -> None:
    """Mark a tensor as external data."""
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    tensor.external_data.add(key="location", value=location)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def external_entries(tensor: TensorProto) -> dict[str, str]:
    """Return a tensor's `external_data` entries, such as `location` and `offset`, as a dict."""
    return {entry.key: entry.value for entry in tensor.external_data}


def _absent_error(tensor: TensorProto) -> InputError:
    return InputError(
        f"the values of {tensor.name!r} are in {external_entries(tensor).get('location')!r}, which was not opened. "
        "Load the model from its path, without ignore_external_data."
    )
