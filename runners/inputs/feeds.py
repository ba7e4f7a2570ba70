"""Read and write feed files, and validate feeds against a model's inputs."""

from __future__ import annotations

import glob
import io
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np

from onnxchain.errors import InputError, did_you_mean, listed, one_line
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.tensor_metadata import TensorMetadata, TensorSpec
from onnxchain.runners.inputs import polygraphy_json

_FIRST_FEEDS = 8
_T = TypeVar("_T")
Feed: TypeAlias = dict[str, Any]
"""A value for each input: an array, or a list of arrays for a sequence."""


def model_inputs(graph: Graph, with_default: bool = False) -> TensorMetadata:
    """Return the required inputs or, if `with_default` is set, only the inputs that have a default (an initializer).

    The dtype is None for an input that is not a tensor.
    """
    metadata = TensorMetadata()
    for port in graph.index.main.input_ports:
        if port.tensor.is_fed and port.tensor.is_stored == with_default:
            dtype = port.info.type.tensor_type.elem_type
            numpy_type = dtypes.to_numpy(dtype) if dtypes.is_known(dtype) else None
            metadata.add(port.tensor.name, numpy_type, protos.declared_shape(port.info))
    return metadata


def all_inputs(graph: Graph) -> TensorMetadata:
    """Return all inputs of the model, with or without a default value."""
    return TensorMetadata(model_inputs(graph) | model_inputs(graph, with_default=True))


def optional_inputs(graph: Graph) -> list[str]:
    """Return the inputs of an optional type. A feed leaves one out by giving None for it."""
    return [port.tensor.name for port in graph.index.main.input_ports if port.info.type.HasField("optional_type")]


def feed_shapes(feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in a feed. Other values, such as sequences, are left out."""
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}


def find_feed_files(
    patterns: Iterable[FilePath], suffixes: Collection[str] = (".npz",), what: str = "feed"
) -> list[Path]:
    """Expand paths, folders and glob patterns into a list of files. Raise `InputError` for one that gives no file.

    A folder gives the files in and below it that have one of the `suffixes`, with `9.npz` before `10.npz`.
    """
    found: list[Path] = []
    for pattern in (os.path.expanduser(pattern) for pattern in patterns):
        if os.path.isdir(pattern):
            inside = (path for path in Path(pattern).rglob("*") if path.suffix.lower() in suffixes)
            visible = (path for path in inside if not any(p.startswith(".") for p in path.relative_to(pattern).parts))
            matches = sorted(visible, key=_natural_order)
        else:
            # An existing folder is taken literally, even if its name contains glob characters.
            folder = next((folder for folder in Path(pattern).parents if folder.is_dir()), Path())
            names = glob.glob(str(Path(pattern).relative_to(folder)), root_dir=folder)
            matches = [Path(pattern)] if os.path.isfile(pattern) else [folder / name for name in sorted(names)]
        if not (matches := [path for path in matches if path.is_file()]):
            if os.path.isdir(pattern):
                raise InputError(f"the folder {pattern} has no {what} files ({', '.join(suffixes)}).")
            raise InputError(f"no {what} file matches {pattern}.")
        found += matches
    return found


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]


def read_feeds(path: Path) -> list[Feed]:
    """Read the single feed in an `.npz` file, or all feeds in a `.json` file that Polygraphy saved."""
    return polygraphy_json.read_inputs(path) if path.suffix == ".json" else [read_feed(path)]


def read_feed(path: Path) -> Feed:
    """Read the arrays of an `.npz` file. Pickled objects are rejected."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file. Save a feed with numpy.savez(path, input_name=array).")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds pickled objects, which could run code. Save plain arrays.") from error
        raise InputError(f"cannot read {path}: {one_line(error)}") from error


def write_arrays(file: IO[bytes], arrays: Iterable[tuple[str, Any]], compress: bool = False) -> None:
    """Write (name, array) pairs as an `.npz` file without timestamps, so that equal arrays give equal bytes.

    Unlike `numpy.savez`, whose parameter names are reserved, this accepts any name for an array.
    """
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def feed_file(feed: Mapping[str, dtypes.Array]) -> bytes:
    """Serialize a feed as an `.npz` file, from which `read_feed` followed by `accept_feed` restores it."""
    buffer = io.BytesIO()
    strings = {name: value.astype(str) for name, value in feed.items() if value.dtype.kind == "O"}
    non_numpy = {name: value.view(f"V{value.itemsize}") for name, value in feed.items() if value.dtype.isbuiltin == 2}
    write_arrays(buffer, {**feed, **strings, **non_numpy}.items())
    return buffer.getvalue()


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


def full_batches(items: Iterable[_T], size: int) -> Iterator[list[_T]]:
    """Group samples for a model with a fixed batch size. The last group is filled up by repeating its samples."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield (batch * size)[:size]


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
    shapes = [f"{name} {list(shape)}" for name, shape in feed_shapes(feed).items()]
    return ", ".join(shapes[:4]) + ", …" * (len(shapes) > 4)


def dimension_names(shapes: Iterable[Sequence[int | str | None] | None]) -> list[str]:
    """Return the names of the symbolic dimensions in the shapes, in order and without duplicates."""
    return list(dict.fromkeys(size for shape in shapes for size in shape or () if isinstance(size, str)))
