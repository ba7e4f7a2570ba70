"""Optimization profiles: the ranges of input shapes that an engine is built for."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from onnxchain.errors import BackendError, InputError
from onnxchain.name_patterns import by_name
from onnxchain.runners.inputs.feeds import Feed, fits

_log = logging.getLogger(__name__)


class ShapeRange(NamedTuple):
    """The minimum, optimal and maximum shape of one input."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


class Profile(dict[str, ShapeRange]):
    """The minimum, optimal and maximum shape of each input. For a shape tensor, they are its values instead."""

    def add(self, name: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> Self:
        """Set an input's range, and return the profile, so that calls can be chained."""
        shapes = ShapeRange(*(tuple(map(int, shape)) for shape in (min, opt, max)))
        if len(set(map(len, shapes))) > 1 or any(not a <= b <= c for a, b, c in zip(*shapes, strict=True)):
            text = ", ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"the profile of {name!r} needs min <= opt <= max on every axis, not {text}.")
        self[name] = shapes
        return self

    def expanded(self, inputs: Collection[str]) -> dict[str, ShapeRange]:
        """Return the range of each input that a name or a pattern covers. TensorRT would ignore a wrong name."""
        return by_name(self, inputs, "the profile names {}, which is not an input.")

    def fill_defaults(self, network: Any, default_shape_value: int | None = None) -> Self:
        """Give each dynamic input without a range one fixed shape, and return the profile.

        Its dynamic sizes become `default_shape_value`, or 1 by default.
        """
        size, ranges = 1 if default_shape_value is None else default_shape_value, self.expanded(_inputs(network))
        for name, tensor in _inputs(network).items():
            if name not in ranges and _needs_range(tensor):
                shape = [size if n < 0 else n for n in tensor.shape]
                shape = [size] * math.prod(shape) if tensor.is_shape_tensor else shape
                _log.warning("No profile covers input %r, so the engine takes only %s for it.", name, shape)
                self.add(name, shape, shape, shape)
        return self

    def to_trt(self, builder: Any, network: Any) -> Any:
        """Convert the profile to an `IOptimizationProfile` for a network."""
        profile, inputs = builder.create_optimization_profile(), _inputs(network)
        for name, shapes in self.expanded(inputs).items():
            tensor = inputs[name]
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *map(list, shapes))
            elif all(fits(shape, tensor.shape) for shape in shapes):
                profile.set_shape(tensor.name, *shapes)
            else:
                raise InputError(f"the profile of {name!r} does not fit its shape {list(tensor.shape)}.")
        return profile


def model_name(name: str, outputs: Collection[str]) -> str:
    """Return the ONNX name of a TensorRT input. TensorRT prefixes `__` to an input that is also an output."""
    return name[2:] if name.startswith("__") and name[2:] in outputs else name


def profile_for(network: Any, feeds: Sequence[Feed], given: Profile | None = None) -> Profile:
    """Return the narrowest profile that covers all the feeds, optimized for the largest feed.

    The ranges in `given` take precedence, and have to cover the feeds too.
    """
    profile = Profile()
    by_size = sorted(feeds, key=lambda feed: sum(np.size(value) for value in feed.values()))
    for name, tensor in _inputs(network).items():
        values = [feed[name] for feed in by_size if name in feed]
        if mismatches := [np.shape(value) for value in values if not fits(np.shape(value), tensor.shape)]:
            raise BackendError(
                f"TensorRT gives {name!r} the shape {list(tensor.shape)}, and a feed has {list(mismatches[0])}. "
                "It treats an input of unknown rank as a scalar: declare the shape with SetInputShapes."
            )
        if values and _needs_range(tensor):
            rows = [np.ravel(value) if tensor.is_shape_tensor else np.shape(value) for value in values]
            profile.add(name, np.min(rows, axis=0), rows[-1], np.max(rows, axis=0))
    for name, wanted in (given or Profile()).expanded(_inputs(network)).items():
        needed = profile.get(name, wanted)
        has_same_rank = len(needed.min) == len(wanted.min)
        if not has_same_rank or np.any(np.less(needed.min, wanted.min) | np.greater(needed.max, wanted.max)):
            raise InputError(
                f"the feeds give {name!r} shapes from {list(needed.min)} to {list(needed.max)}, "
                f"but the engine is to take only {list(wanted.min)} to {list(wanted.max)}."
            )
        profile[name] = wanted
    return profile


def _inputs(network: Any) -> dict[str, Any]:
    outputs = {network.get_output(i).name for i in range(network.num_outputs)}
    return {model_name(tensor.name, outputs): tensor for tensor in map(network.get_input, range(network.num_inputs))}


def _needs_range(tensor: Any) -> bool:
    return bool(tensor.is_shape_tensor or any(size < 0 for size in tensor.shape))
