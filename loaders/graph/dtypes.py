"""ONNX's element types: their names, their sizes and their numpy counterparts."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array: TypeAlias = NDArray[Any]


@functools.cache
def is_known(dtype: int) -> bool:
    """Whether the installed onnx knows this element type."""
    return dtype in helper.get_all_tensor_dtypes()


@functools.cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    return TensorProto.STRING if dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(dtype))


def name_of(dtype: int) -> str:
    """Return numpy's name for an element type, such as `float32` or `int64`. Strings are `string`."""
    if not is_known(dtype):
        return "unknown"
    return "string" if dtype == TensorProto.STRING else to_numpy(dtype).name


def shape_text(shape: Iterable[int | str | None] | None) -> str:
    """Format a shape, as in `[batch, ?, 8]`. An unknown rank gives an empty string."""
    return "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


@functools.cache
def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is floating-point and not complex. Types from ml_dtypes, such as bfloat16, count too."""
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: np.dtype[Any]) -> bool:
    """Whether a type is a signed or unsigned integer. Types from ml_dtypes, such as int4, count too."""
    return "int" in dtype.name


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether a type is one of numpy's own booleans, integers or floats, and not from ml_dtypes."""
    return dtype.isbuiltin != 2 and dtype.kind in "biuf"


@functools.cache
def bits(dtype: int) -> int:
    """Return the number of bits that one element takes in a file."""
    name = name_of(dtype).split("_")[0]
    packed = name.removeprefix("u").removeprefix("int").removeprefix("float")
    return int(packed) if packed in ("2", "4", "6") else 8 * to_numpy(dtype).itemsize


def byte_size(dtype: int, shape: Iterable[int]) -> int:
    """Return the length in bytes of the raw data of a tensor with this type and shape."""
    return (math.prod(shape) * bits(dtype) + 7) // 8


def raw_bytes(value: Array) -> memoryview:
    """Return an array's bytes in row-major order. A C-contiguous array is not copied."""
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def is_plain(dtype: int) -> bool:
    """Whether a type's raw data has the same layout as a numpy array. False for strings and sub-byte types."""
    return dtype != TensorProto.STRING and bits(dtype) >= 8
