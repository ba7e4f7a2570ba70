"""`TensorMetadata`: the names, types and shapes of tensors, in the form that the public API takes and returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from onnx import TensorProto

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import dtypes


@dataclass
class TensorSpec:
    """The type and shape of a tensor. It unpacks as `dtype, shape`."""

    dtype: Any = None
    """A NumPy dtype, its name, or a `TensorProto.DataType` value. None if the type is unknown."""
    shape: Sequence[int | str | None] | None = None
    """The dimensions, of which a dynamic one is a string, None or -1. The shape is None if the rank is unknown."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.dtype, self.shape))


class TensorMetadata(OrderedDict[str, TensorSpec]):
    """An ordered mapping from tensor names to mutable entries, each with a `dtype` and a `shape`."""

    def add(self, name: str, dtype: Any = None, shape: Iterable[int | str | None] | None = None) -> Self:
        """Add or replace an entry, and return the mapping, so that calls can be chained."""
        self[name] = TensorSpec(dtype, None if shape is None else tuple(shape))
        return self

    @classmethod
    def from_feed_dict(cls, feed_dict: Mapping[str, Any]) -> Self:
        """Build metadata from the dtypes and shapes of the arrays in a feed dict."""
        return cls((name, TensorSpec(np.asarray(value).dtype, np.shape(value))) for name, value in feed_dict.items())


def as_specs(given: Iterable[str] | Mapping[str, Any] | None) -> dict[str, TensorSpec]:
    """Normalize a user's description of tensors to a `TensorSpec` for each name.

    `given` is a name, a list of names, or a mapping whose values are a `TensorSpec`, a `(dtype, shape)` pair, a
    `{dtype, shape}` mapping or None.
    """
    if not isinstance(given, Mapping):
        return {name: TensorSpec() for name in as_list(given)}
    return {name: _as_spec(name, entry) for name, entry in given.items()}


def _as_spec(name: str, entry: Any) -> TensorSpec:
    try:
        spec = TensorSpec(**entry) if isinstance(entry, Mapping) else TensorSpec(*(() if entry is None else entry))
        if isinstance(entry, str) or isinstance(spec.shape, str):
            raise TypeError
        return TensorSpec(spec.dtype, None if spec.shape is None else tuple(spec.shape))
    except TypeError:
        raise InputError(f"the metadata of {name!r} must be a dtype and a shape, not {entry!r}.") from None


def element_type(dtype: Any) -> int:
    """Return the `TensorProto.DataType` value for a NumPy dtype, a type name, or such a value itself."""
    by_name = {dtypes.name_of(number): number for number in TensorProto.DataType.values() if dtypes.is_known(number)}
    if isinstance(dtype, int) and dtypes.is_known(dtype):
        return dtype
    if isinstance(dtype, str | int):
        if dtype not in by_name:
            raise InputError(f"unknown element type {dtype!r}.{did_you_mean(str(dtype), by_name)}")
        return by_name[str(dtype)]
    return dtypes.from_numpy(np.dtype(dtype.numpy() if hasattr(dtype, "numpy") else dtype))
