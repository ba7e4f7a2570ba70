"""Finding, reading and writing files of feeds."""

from __future__ import annotations

import glob
import io
import mimetypes
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from onnxchain.errors import InputError, first_few, listed, one_line
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import dtypes
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.real import polygraphy_json
from onnxchain.runners.inputs.real.source import FeedLog

_FIRST_INPUT = "input_0.pb"


def find_feed_files(
    patterns: Iterable[FilePath], suffixes: Collection[str] = (".npz",), what: str = "feed", log: FeedLog | None = None
) -> list[Path]:
    """Expand paths, folders and glob patterns into a list of files. Raise `InputError` for one that gives no file.

    A folder gives the files in and below it that have one of the `suffixes`, with `9.npz` before `10.npz`. `log` gets a
    warning about others that seem to be of the same kind. Of ONNX's test data, each set is given by its first input.
    """
    found: list[Path] = []
    for pattern in (os.path.expanduser(pattern) for pattern in patterns):
        if os.path.isdir(pattern):
            inside = sorted(map(Path, _matches(Path(pattern), "**/*")), key=_natural_order)
        else:
            # An existing folder is taken literally, even if its name contains glob characters.
            folder = next((folder for folder in Path(pattern).parents if folder.is_dir()), Path())
            inside = (
                [Path(pattern)]
                if os.path.isfile(pattern)
                else sorted(_matches(folder, str(Path(pattern).relative_to(folder))))
            )
            inside = [path / _FIRST_INPUT if (path / _FIRST_INPUT).is_file() else path for path in inside]
        matches = files = [path for path in inside if path.is_file()]
        if os.path.isdir(pattern):
            matches = [p for p in files if p.suffix.lower() in suffixes or (what == "feed" and p.name == _FIRST_INPUT)]
            others = set(files).difference(matches)
            if log and (
                skipped := sorted(str(p) for p in others if (mimetypes.guess_type(p)[0] or "").startswith(what))
            ):
                log.warnings[pattern] = f"left out {listed(skipped, 3)}, whose format cannot be read"
        if not matches:
            if os.path.isdir(pattern):
                raise InputError(f"the folder {pattern} has no {what} files ({first_few(sorted(suffixes), 12)}).")
            raise InputError(f"no {what} file matches {pattern}.")
        found += matches
    return found


def _matches(folder: Path, pattern: str) -> Iterator[Path]:
    return (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]


def read_feeds(path: Path, names: Sequence[str] = ()) -> list[Feed]:
    """Read the feed in an `.npz` file or in a set of ONNX's test data, or all in a `.json` file of Polygraphy's.

    `names` are the model's inputs, which test data may give by position alone.
    """
    if path.name == _FIRST_INPUT:
        files = sorted(path.parent.glob("input_*.pb"), key=_natural_order)
        return [dict(_read_test_input(file, names[n] if n < len(names) else "", names) for n, file in enumerate(files))]
    return polygraphy_json.read_inputs(path) if path.suffix == ".json" else [read_feed(path)]


def _read_test_input(path: Path, default: str, names: Sequence[str]) -> tuple[str, Any]:
    try:
        tensor = TensorProto.FromString(path.read_bytes())
        if tensor.external_data:
            raise ValueError("its values are in another file")
        return tensor.name if tensor.name in names else default or tensor.name, numpy_helper.to_array(tensor)
    except (OSError, DecodeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path} as a tensor: {one_line(error)}") from error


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
