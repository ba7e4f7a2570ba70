"""A `DataLoader` that generates random feeds as Polygraphy's does."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata, TensorSpec
from onnxchain.name_patterns import by_name
from onnxchain.runners.inputs.feeds import fits, is_fixed

_log = logging.getLogger(__name__)
NO_INPUT = "the model has no input {}."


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
        """`input_metadata` overrides types and shapes. `val_range` is `(low, high)`, or a dict of these by input.

        A name may be a pattern, such as `past.*`.
        """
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
        given = self.val_range if isinstance(self.val_range, dict) else {"": self.val_range}
        ranges = by_name({name: span for name, span in given.items() if name}, inputs, NO_INPUT)
        overrides, random = by_name(self._overrides, inputs, NO_INPUT), np.random.RandomState(self.seed + index)
        feed: OrderedDict[str, Any] = OrderedDict()
        for name, spec in inputs.items():
            span = ranges.get(name) or given.get("") or (None, None)
            feed[name] = self._generate(name, spec, overrides.get(name, TensorSpec()), span, random, index)
        return feed

    @staticmethod
    def _generate(
        name: str, spec: TensorSpec, override: TensorSpec, span: Any, random: np.random.RandomState, index: int
    ) -> Any:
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
        low, high = span
        low, high = 0 if low is None else low, 1 if high is None else high
        if dtypes.is_float(dtype):
            return np.asarray(random.random_sample(shape) * (high - low) + low).astype(dtype)
        drawn = dtype if dtype.kind in "iub" else np.int64  # the type decides how the random bits are used
        return np.asarray(random.randint(int(low), int(high) + 1, shape, drawn)).astype(dtype)
