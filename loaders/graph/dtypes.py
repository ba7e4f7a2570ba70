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


def is_known(dtype: int) -> bool:
    return dtype in _known()


@functools.cache
def to_numpy(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> int:
    return TensorProto.STRING if dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(dtype))


def name_of(dtype: int) -> str:
    """The type as numpy users know it: `float32`, `int64`, `string`."""
    if not is_known(dtype):
        return "unknown"
    return "string" if dtype == TensorProto.STRING else to_numpy(dtype).name


def shape_text(shape: Iterable[int | str | None] | None) -> str:
    """Such as `[batch, ?, 8]`. It is empty for an unknown rank."""
    return "" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


@functools.cache
def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether the type is a real floating-point one, those that numpy lacks included."""
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


@functools.cache
def bits(dtype: int) -> int:
    """The room that one element takes in a file."""
    name = name_of(dtype).split("_")[0]
    packed = name.removeprefix("u").removeprefix("int").removeprefix("float")
    return int(packed) if packed in ("2", "4", "6") else 8 * to_numpy(dtype).itemsize


def byte_size(dtype: int, shape: Iterable[int]) -> int:
    """The length of a tensor's raw data."""
    return (math.prod(shape) * bits(dtype) + 7) // 8


def raw_bytes(value: Array) -> memoryview:
    """An array's elements in row order, without a copy if they lie so already."""
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def is_plain(dtype: int) -> bool:
    """Whether a tensor's raw data is laid out as numpy holds it."""
    return dtype != TensorProto.STRING and bits(dtype) >= 8


@functools.cache
def _known() -> frozenset[int]:
    return frozenset(helper.get_all_tensor_dtypes())
