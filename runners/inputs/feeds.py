"""A model's inputs, and validating and adapting feeds to them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxchain.errors import InputError, did_you_mean, first_few, listed
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Port
from onnxchain.loaders.tensor_metadata import TensorMetadata, TensorSpec

_FIRST_FEEDS = 8
Feed: TypeAlias = dict[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""


def model_inputs(graph: Graph, with_default: bool = False) -> TensorMetadata:
    """Return the required inputs or, if `with_default` is set, only the inputs that have a default (an initializer).

    The dtype is None for an input that is not a tensor.
    """
    metadata, analysis = TensorMetadata(), functools.cache(lambda: Analysis(graph.index, TRUST_DECLARATIONS))
    for port in graph.index.main.input_ports:
        if port.tensor.is_fed and port.tensor.is_stored == with_default:
            dtype = port.info.type.tensor_type.elem_type
            numpy_type = dtypes.to_numpy(dtype) if dtypes.is_known(dtype) else None
            metadata.add(port.tensor.name, numpy_type, _shape(port, analysis))
    return metadata


def _shape(port: Port, analysis: Callable[[], Analysis]) -> Sequence[int | str | None] | None:
    """Return an input's shape. A cache may name the width of its heads, though its attention takes only one."""
    shape = protos.declared_shape(port.info)
    if not shape or len(shape) != 4 or is_fixed(shape[3]):
        return shape
    for node in (node for node in port.tensor.readers if node.op == "com.microsoft::GroupQueryAttention"):
        heads = node.attribute("num_heads") + (0 if node.inputs[1] else 2 * node.attribute("kv_num_heads"))
        if isinstance(width := (analysis()[node.inputs[0]].shape or [None])[-1], int):
            return (*shape[:3], width // heads)
    return shape


def all_inputs(graph: Graph) -> TensorMetadata:
    """Return all inputs of the model, with or without a default value."""
    return TensorMetadata(model_inputs(graph) | model_inputs(graph, with_default=True))


def optional_inputs(graph: Graph) -> list[str]:
    """Return the inputs of an optional type. A feed leaves one out by giving None for it."""
    return [port.tensor.name for port in graph.index.main.input_ports if port.info.type.HasField("optional_type")]


def feed_shapes(feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a feed. Other values, such as sequences, are left out."""
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}


def accept_feed(feed: Mapping[str, Any], required: TensorMetadata, optional: TensorMetadata, label: str) -> Feed:
    """Convert a user's feed to the form that runners take, and validate it. Error messages start with `label`."""
    specs = {**required, **optional}
    accepted = {name: _as_array(value, specs[name].dtype) if name in specs else value for name, value in feed.items()}
    try:
        check_feed(accepted, required, optional)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    return accepted


def check_feed(feed: Mapping[str, Any], required: TensorMetadata, optional: TensorMetadata) -> None:
    """Raise `InputError` if an input is unknown or missing, or has a type or shape that the model does not accept."""
    specs = {**required, **optional}
    for name in feed:
        if name not in specs:
            raise InputError(f"the model has no input {name!r}.{did_you_mean(name, specs)}")
    if missing := [name for name in required if name not in feed]:
        raise InputError(f"the feed lacks {listed(missing)}.")
    for name, value in feed.items():
        if isinstance(value, np.ndarray):
            _check_array(name, value, specs[name])


def fits(shape: tuple[int, ...], declared: Iterable[int | str | None] | None) -> bool:
    """Return whether a concrete shape matches a declared one. A dynamic dimension matches any size, None any shape."""
    if declared is None:
        return True
    sizes = list(declared)
    return len(sizes) == len(shape) and all(n == m or not is_fixed(m) for n, m in zip(shape, sizes, strict=True))


def is_fixed(size: int | str | None) -> bool:
    """Return whether a declared dimension is static, as opposed to symbolic, unknown or negative."""
    return isinstance(size, int) and size >= 0


def _check_array(name: str, value: dtypes.Array, spec: TensorSpec) -> None:
    if spec.dtype is not None:
        wanted = np.dtype(spec.dtype)
        if value.dtype != wanted and not (value.dtype.kind in "OUS" and wanted.kind in "OUS"):
            raise InputError(f"input {name!r} must be {wanted.name.replace('object', 'string')}, not {value.dtype}.")
    if not fits(value.shape, spec.shape):
        raise InputError(f"input {name!r} must have the shape {list(spec.shape or ())}, not {list(value.shape)}.")


def _as_array(value: Any, dtype: np.dtype[Any] | None) -> Any:
    if dtype is None or value is None:
        return value
    array = np.asarray(value)
    if array.dtype.kind in "US":
        return array.astype(str).astype(object)
    # For a type that numpy lacks, such as bfloat16, an .npz file stores raw bytes and only the item size.
    if array.dtype == np.dtype(("V", dtype.itemsize)) and dtype.isbuiltin == 2:
        return array.view(dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def spanning_feeds(feeds: Iterable[Feed]) -> list[Feed]:
    """Return a few of the feeds: the first ones, and those with the lowest and the highest size on each axis.

    The values of short integer inputs count like sizes, since a backend may take them for a shape.
    """
    kept: dict[object, tuple[int, int, Feed]] = {}
    for number, feed in enumerate(feeds):
        if number < _FIRST_FEEDS:
            kept[number] = 0, number, feed
        for name, shape in feed_shapes(feed).items():
            is_shape = feed[name].dtype.kind == "i" and len(shape) < 2 and feed[name].size <= 8
            for (place, size), sign in itertools.product(
                enumerate([*shape, *(feed[name].flat if is_shape else ())]), (1, -1)
            ):
                if (name, place, sign) not in kept or sign * int(size) > kept[name, place, sign][0]:
                    kept[name, place, sign] = sign * int(size), number, feed
    return [feed for _, feed in sorted({number: feed for _, number, feed in kept.values()}.items())]


def adapt_to(feed: Feed, inputs: Mapping[str, TensorSpec]) -> Feed:
    """Return the entries of a feed that `inputs` names, cast to their types. Raise `InputError` if one cannot be."""
    adapted = {}
    for name, (dtype, _) in inputs.items():
        if name in feed:
            value = adapted[name] = feed[name]
            if isinstance(value, np.ndarray) and dtype is not None and value.dtype != dtype:
                adapted[name] = _converted(name, value, np.dtype(dtype))
    return adapted


def _converted(name: str, value: dtypes.Array, dtype: np.dtype[np.generic]) -> dtypes.Array:
    if value.dtype.kind in "OUS" and dtype.kind == "O":
        return value.astype(str).astype(object)
    if dtypes.is_float(value.dtype) and dtypes.is_float(dtype):
        return value.astype(dtype)
    if dtypes.is_integer(value.dtype) and dtypes.is_integer(dtype) and np.array_equal(value.astype(dtype), value):
        return value.astype(dtype)
    raise InputError(f"input {name!r} is {dtype.name}, which cannot hold the reference's {value.dtype.name} values.")


def describe_shapes(feed: Mapping[str, Any]) -> str:
    """Return the shapes of a feed's first few inputs, for a message."""
    return first_few([f"{name} {list(shape)}" for name, shape in feed_shapes(feed).items()], 4)


def dimension_names(shapes: Iterable[Sequence[int | str | None] | None]) -> list[str]:
    """Return the names of the symbolic dimensions in the shapes, in order and without duplicates."""
    return list(dict.fromkeys(size for shape in shapes for size in shape or () if isinstance(size, str)))


def input_names(graph: Graph) -> frozenset[str]:
    """Return the names of a model's inputs and of their dynamic dimensions."""
    inputs = model_inputs(graph)
    return frozenset({*inputs, *dimension_names(spec.shape for spec in inputs.values())})
