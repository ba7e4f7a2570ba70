"""Reading a model without loading its weights."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from onnxchain.errors import InputError, did_you_mean, one_line
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.graph import Graph, Origin
from onnxchain.loaders.graph.io import wire_format
from onnxchain.loaders.graph.io.text_formats import parse_text, text_format
from onnxchain.loaders.graph.weights import (
    LARGE_TENSOR_BYTES,
    MAX_OPEN_FILES,
    TOKEN_PREFIX,
    DataFile,
    SourceFile,
    Span,
    Weight,
    WeightStore,
    external_entries,
)

_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_TYPE_OF_PACKED = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}
_HUB_REPOSITORY = re.compile(r"(model|dataset|space|kernel)s--")
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"<ir_version": "the text of one. Give the file the suffix .onnxtxt",
    b"<": "an HTML or XML page. Download the file itself, not the page about it",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export or unpack the model first",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint. Export the model with torch.onnx.export",
    b"\x80\x04": "a pickle. Export the model to ONNX first",
}


def read_model(path: Path, external_data_dir: Path | None = None, ignore_external_data: bool = False) -> Graph:
    """Read a model from a file, leaving its large tensors on disk."""
    require_file(path)
    weights = WeightStore()
    try:
        file = SourceFile(path)
        if not file.size:
            raise InputError(f"{path} is empty, not an ONNX model.")
        with file.opened() as descriptor, mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as buffer:
            # No text starts with the tag of the IR version, so a binary model opens under any name.
            if (name := text_format(path)) and buffer[:1] != b"\x08":
                parsed = Graph.from_onnx(parse_text(path, name))
                skeleton, weights = parsed.header, parsed.weights
            else:
                skeleton = _parse(buffer, file, weights, str(path))
        file.check_unchanged()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error

    external = None if ignore_external_data else _ExternalData(external_data_dir or path.parent, file.path)
    return _link_external_data(skeleton, weights, external, path.absolute())


def read_bytes(data: bytes) -> Graph:
    """Read a model from its serialized bytes. External data that it refers to is not opened."""
    weights = WeightStore()
    # This is the first write to the store's scratch file, so offsets in `data` are also offsets in that file.
    file = weights.spill(memoryview(data)).file
    return _link_external_data(_parse(data, file, weights, "the data"), weights, None, None)


def open_external_data(graph: Graph, folder: Path) -> None:
    """Open the external data that a model refers to and that is not open yet. Locations are relative to `folder`."""
    skeleton, external = graph.skeleton(), _ExternalData(folder, folder.resolve() / "model")
    for tensor, holder in protos.all_tensors(skeleton):
        if graph.weights.is_absent(tensor):
            external.link(tensor, holder, graph.weights)
    graph.adopt(skeleton)


def require_file(path: Path) -> None:
    """Raise `InputError` unless the path is an existing file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a file.")
    if not path.is_file():
        siblings = (other.name for other in path.parent.glob("*") if other.suffix == path.suffix)
        hint = did_you_mean(path.name, siblings)
        raise InputError(f"{path}: no such file.{hint if 'mean' in hint else ''}")


def _parse(buffer: wire_format.Buffer, file: DataFile, weights: WeightStore, label: str) -> ModelProto:
    """Parse a serialized model into a skeleton whose stubs point into `file`."""

    def to_stub(start: int, end: int) -> list[wire_format.Piece]:
        return [_tensor_to_stub(buffer, start, end, file, weights)]

    try:
        pieces = wire_format.rewrite_tensors(buffer, lambda start, end: end - start >= LARGE_TENSOR_BYTES, to_stub)
        model = ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
    except (wire_format.WireError, DecodeError) as error:
        raise _not_onnx_error(buffer[:256], label, one_line(error)) from error
    if not model.HasField("graph"):
        raise _not_onnx_error(buffer[:256], label, "it holds no graph")
    return model


def _tensor_to_stub(buffer: wire_format.Buffer, start: int, end: int, file: DataFile, weights: WeightStore) -> bytes:
    """Return a serialized tensor as a stub, or unchanged if its data is not one large, contiguous run of bytes."""
    found = [f for f in wire_format.fields(buffer, start, end) if f.number in (_RAW_DATA, *_TYPE_OF_PACKED)]
    data = found[0] if len(found) == 1 else None
    if data and data.wire_type == wire_format.DELIMITED and data.end - data.body >= LARGE_TENSOR_BYTES:
        span = Span(file, data.body, data.end - data.body)
        tensor = TensorProto.FromString(buffer[start : data.start] + buffer[data.end : end])
        like_raw = data.number == _RAW_DATA or (
            tensor.data_type == _TYPE_OF_PACKED[data.number]
            and span.length == dtypes.byte_size(tensor.data_type, tensor.dims)
        )
        if like_raw and tensor.data_location != TensorProto.EXTERNAL and not tensor.external_data:
            weights.attach(tensor, Weight(span, data.number, tensor.HasField("data_location")))
            return tensor.SerializeToString()
    return buffer[start:end]


def _not_onnx_error(head: bytes, label: str, reason: str) -> InputError:
    """Build the error for a file that is not a valid model, guessing from its first bytes what it is instead."""
    for magic, kind in _OTHER_FORMATS.items():
        if re.sub(rb"^\s*(<)?\s*", rb"\1", head).startswith(magic):
            return InputError(f"{label} is not an ONNX model but {kind}.")
    if head[4:8] == b"ORTM":
        return InputError(f"{label} is in ONNX Runtime's own format, which only it can read. Use the original model.")
    if head.startswith(b"\x08"):  # a model starts with the tag of its IR version
        return InputError(f"{label} is cut off or damaged: {reason}. Copy or download it again.")
    return InputError(f"{label} is not an ONNX model.")


def _link_external_data(
    skeleton: ModelProto, weights: WeightStore, external: _ExternalData | None, path: Path | None
) -> Graph:
    """Turn the tensors with external data into stubs, unless `external` is None, and return the graph."""
    has_external = False
    for tensor, holder in protos.all_tensors(skeleton):
        if not tensor.external_data:
            continue
        if any(entry.value.startswith(TOKEN_PREFIX) for entry in tensor.external_data):
            # Protobuf merges a tensor that is written in two parts, but the stub covers only one of them.
            merged = len(tensor.external_data) > 1 or tensor.data_location != TensorProto.EXTERNAL
            if merged or tensor.HasField("raw_data") or tensor.float_data or tensor.double_data:
                raise InputError(f"{path or 'the model'} is damaged: tensor {tensor.name!r} holds its data twice.")
        elif tensor.data_location == TensorProto.EXTERNAL:
            has_external = True
            if external is not None:
                external.link(tensor, holder, weights)
    return Graph(skeleton, weights, Origin(path, has_external and external is not None))


class _ExternalData:
    """Opens and validates the external data files of one model."""

    def __init__(self, folder: Path, model: Path) -> None:
        self._folder = folder
        self._allowed = (folder.resolve(), model.parent, *_hub_blob_folders(folder.resolve()))
        self._files: dict[str, SourceFile] = {}

    def link(self, tensor: TensorProto, holder: protos.Holder, weights: WeightStore) -> None:
        """Turn a tensor into a stub for its external data. Where no stub is allowed, load the data into the tensor."""
        weights.attach(tensor, Weight(self._span(tensor), states_location=True))
        if holder is None:
            weights.fill(tensor)

    def _span(self, tensor: TensorProto) -> Span:
        entries = external_entries(tensor)
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._open(location, tensor.name)
        file = self._files[location]
        numbers = [entries.get("offset", "0"), entries.get("length", "0")]
        if not all(number.isdecimal() for number in numbers) or not dtypes.is_known(tensor.data_type):
            raise InputError(f"tensor {tensor.name!r} has a damaged reference to external data: {entries}.")
        offset, length = map(int, numbers)
        length = length or dtypes.byte_size(tensor.data_type, tensor.dims)
        if offset + length > file.size:
            raise InputError(
                f"{self._folder / location} is too short: it has {file.size:,} bytes, and tensor {tensor.name!r} "
                f"ends at byte {offset + length:,}. Copy or download it again."
            )
        return Span(file, offset, length)

    def _open(self, location: str, tensor: str) -> SourceFile:
        location = _local_form(location, self._folder)
        path = self._folder / location
        escapes = os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if escapes or not any(path.resolve().is_relative_to(folder) for folder in self._allowed):
            raise InputError(
                f"the external data of {tensor!r} is at {location!r}, which leads out of the model's folder. "
                "Move the file beside the model, or name its real folder as external_data_dir."
            )
        if not path.is_file():
            raise InputError(
                f"{path}, the external data of {tensor!r}, is missing. "
                "Put it beside the model, or name its folder as external_data_dir."
            )
        try:
            return SourceFile(path, hold=len(self._files) < MAX_OPEN_FILES)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error


def _hub_blob_folders(folder: Path) -> list[Path]:
    """For a folder of a snapshot in the Hugging Face cache, return the folders that its files are symlinks into.

    These are the repository's own blobs, and with Xet storage also the blobs that all repositories share.
    """
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and _HUB_REPOSITORY.match(snapshots.parent.name):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []


def _local_form(location: str, folder: Path) -> str:
    """Return a location with the backslashes that Windows tools write as slashes, unless a file has that very name."""
    return location if "\\" not in location or os.path.lexists(folder / location) else location.replace("\\", "/")


def data_locations(path: Path) -> set[str]:
    """Return the paths of the external data files that a model refers to, relative to its folder and with slashes."""
    graph = read_model(path, ignore_external_data=True)
    locations = graph.weights.absent_locations(graph.header)
    return {Path(os.path.normpath(_local_form(location, path.parent))).as_posix() for location in locations}
