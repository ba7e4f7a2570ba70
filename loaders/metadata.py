"""Names, types and shapes of tensors, as users give and get them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass
class TensorSpec:
    """The type and shape of a tensor. It unpacks as `dtype, shape`."""

    dtype: Any = None
    """A numpy type, its name or ONNX's number for it. None if it is unknown."""
    shape: Sequence[int | str | None] | None = None
    """A dynamic size is a name, None or -1. None if not even the rank is known."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.dtype, self.shape))


class TensorMetadata(OrderedDict[str, TensorSpec]):
    """An ordered mapping from names to entries with a `dtype` and a `shape`, which can be changed."""

    def add(self, name: str, dtype: Any = None, shape: Iterable[int | str | None] | None = None) -> Self:
        """Add or replace an entry, and return the mapping, so that calls can be chained."""
        self[name] = TensorSpec(dtype, None if shape is None else tuple(shape))
        return self

    @classmethod
    def from_feed_dict(cls, feed_dict: Mapping[str, Any]) -> Self:
        return cls((name, TensorSpec(np.asarray(value).dtype, np.shape(value))) for name, value in feed_dict.items())
