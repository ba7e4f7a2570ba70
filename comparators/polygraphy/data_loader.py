"""A `DataLoader` that generates random feeds as Polygraphy's does."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxchain.comparators.polygraphy.compare_funcs import option_for
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata, TensorSpec
from onnxchain.runners.inputs.feeds import fits, is_fixed

_log = logging.getLogger(__name__)


class DataLoader:
    """Generates uniform random feeds. By default there is one, with values from 0 to 1 and dynamic sizes of 1.

    The values take no account of the graph. `generate_feeds(model)` does, and exercises the model far better.
    """

    def __init__(
        self,
        seed: int | None = None,
        iterations: int | None = None,
        input_metadata: TensorMetadata | None = None,
        val_range: Any = None,
    ) -> None:
        """`input_metadata` overrides types and shapes. `val_range` is `(low, high)`, or a dict of these by input."""
        self.seed = 1 if seed is None else seed
        self.iterations = 1 if iterations is None else iterations
        self.val_range = val_range
        self.input_metadata: TensorMetadata | None = None
        """The model's inputs, which `Comparator.run` sets."""
        self._overrides = input_metadata or TensorMetadata()

    def __len__(self) -> int:
        return self.iterations

    def __iter__(self) -> Iterator[OrderedDict[str, Any]]:
        return (self[index] for index in range(self.iterations))

    def __getitem__(self, index: int) -> OrderedDict[str, Any]:
        if not 0 <= index < self.iterations:
            raise IndexError(index)
        inputs = self._overrides if self.input_metadata is None else self.input_metadata
        for name in (*self._overrides, *(self.val_range if isinstance(self.val_range, dict) else ())):
            if name and name not in inputs:
                raise InputError(f"the model has no input {name!r}.{did_you_mean(name, inputs)}")
        random = np.random.RandomState(self.seed + index)
        return OrderedDict((name, self._generate(name, spec, random, index)) for name, spec in inputs.items())

    def _generate(self, name: str, spec: TensorSpec, random: np.random.RandomState, index: int) -> Any:
        override = self._overrides.get(name, TensorSpec())
        kind = spec.dtype if override.dtype is None else override.dtype
        if kind is None or (dtype := dtypes.to_numpy(kind) if isinstance(kind, int) else np.dtype(kind)).kind in "OUS":
            raise InputError(
                f"DataLoader generates only numbers, and input {name!r} is not numeric. Use generate_feeds(model)."
            )
        sizes = list(spec.shape or () if override.shape is None else override.shape)
        shape = tuple(int(size) if is_fixed(size) else 1 for size in sizes)  # type: ignore[arg-type]
        if dtypes.is_integer(dtype) and not fits(shape, spec.shape) and fits((len(shape),), spec.shape):
            return np.array(shape, dtype)  # for a shape tensor, the requested shape is its value
        if not index and not all(map(is_fixed, sizes)):
            _log.warning(
                "Input %r gets the shape %s. For other sizes, give input_metadata or --input-shapes.", name, list(shape)
            )
        low, high = option_for(name, self.val_range, (None, None))
        low, high = 0 if low is None else low, 1 if high is None else high
        if dtypes.is_float(dtype):
            return np.asarray(random.random_sample(shape) * (high - low) + low).astype(dtype)
        return np.asarray(random.randint(int(low), int(high) + 1, shape, np.int64)).astype(dtype)
