"""Saving a model atomically: at every moment, the path holds either the complete old model or the complete new one."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from onnxchain.errors import InputError, StepError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io.reader import data_locations
from onnxchain.loaders.graph.io.serialization import PROTOBUF_LIMIT, serialize, serialized_size
from onnxchain.loaders.graph.io.text_formats import text_format, to_text
from onnxchain.loaders.graph.io.wire_format import Piece
from onnxchain.loaders.graph.weights import (
    TEMPORARY_PREFIX,
    SourceFile,
    Span,
    Staging,
    external_entries,
    set_external_data,
    staging,
)

_log = logging.getLogger(__name__)
_PAGE_SIZE = 4096  # a backend can memory-map a tensor that is page-aligned
# The IR version, followed by anything but the fields with which a serialized `TensorProto` would continue.
_MODEL_START = re.compile(rb"\x08[\x00-\x7f][^\x08\x10]")
_OPS_WITH_FLOAT_SHAPE_INPUTS = frozenset({"OneHot", "Range", "Resize", "Upsample"})
"""Shape inference reads the small inputs of these ops whatever their type, and fails on one that is external."""


@dataclass(frozen=True)
class WeightLayout:
    """How a saved model stores its weights: in the model file, or as external data in one or several files."""

    data_name: str | None = None
    """The data file's name. `""` picks the default. None uses external data only if the model needs or had it."""
    size_threshold: int = 1024
    one_file: bool = True


def write_model(graph: Graph, path: Path, layout: WeightLayout) -> None:
    """Save a graph to `path` atomically, with its weights stored as `layout` says."""
    if path.suffix.lower() == ".ort":
        raise InputError(
            f"cannot write {path}: .ort is ONNX Runtime's own format. Save an .onnx file, and convert that with "
            "`python -m onnxruntime.tools.convert_onnx_models_to_ort`."
        )
    skeleton = protos.without_links(graph.skeleton())
    for location in sorted(graph.weights.absent_locations(skeleton)):
        if not (path.parent / location).is_file():
            _log.warning("%s refers to %r, which was not read. Copy that file beside it.", path, location)
    # An fsync can take longer than the save itself, so it is done only when overwriting the source, the only copy.
    over_source = graph.origin.path is not None and graph.origin.path.resolve() == path.resolve()
    with staging(path, lambda: _referenced_data_files(path), durable=over_source) as stage:
        if path.suffix != ".onnx" and path.exists():
            _refuse_to_overwrite_data(path)
        if name := text_format(path):
            if layout.data_name is not None:
                raise InputError(f"{path} is a text file, which holds its weights. Leave out external_data_path.")
            stage.publish(stage.write([to_text(graph.to_onnx(), name)]), path)
            return
        if layout.data_name is None and not graph.origin.external_data:
            pieces = serialize(skeleton, graph.weights)
            if serialized_size(pieces) <= PROTOBUF_LIMIT:
                stage.publish(stage.write(pieces), path)
                return
        _write_with_data(graph, skeleton, path, layout, stage)


class _PendingDataFile:
    """The content of an external data file that is yet to be written."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._ranges: list[tuple[TensorProto, int, int]] = []
        self._end = 0

    def add(self, tensor: TensorProto, data: Piece) -> None:
        padding = -self._end % (_PAGE_SIZE if len(data) >= _PAGE_SIZE else 64)
        self.pieces += [bytes(padding), data]
        self._ranges.append((tensor, self._end + padding, len(data)))
        self._end += padding + len(data)

    def point_tensors_to(self, location: str) -> None:
        for tensor, offset, size in self._ranges:
            tensor.ClearField("raw_data")
            set_external_data(tensor, location, offset=offset, length=size)


def _write_with_data(graph: Graph, skeleton: ModelProto, path: Path, layout: WeightLayout, stage: Staging) -> None:
    files: list[_PendingDataFile] = []
    readers = (node for node in protos.all_nodes(skeleton) if node.op_type in _OPS_WITH_FLOAT_SHAPE_INPUTS)
    shape_inputs = {name for node in readers for name in node.input}
    for tensor, holder in protos.all_tensors(skeleton):
        weight = graph.weights.find(tensor)
        data: Piece = weight.span if weight else tensor.raw_data
        names = holder.output if isinstance(holder, NodeProto) else [tensor.name]
        is_shape_input = len(tensor.dims) <= 1 and not shape_inputs.isdisjoint(names)
        if len(data) >= max(layout.size_threshold, 1) and protos.may_be_external(tensor, holder) and not is_shape_input:
            if not (files and layout.one_file):
                files.append(_PendingDataFile())
            files[-1].add(tensor, data)

    def stage_model(locations: list[str]) -> Path:
        for file, location in zip(files, locations, strict=True):
            file.point_tensors_to(location)
        pieces = serialize(skeleton, graph.weights)
        if serialized_size(pieces) > PROTOBUF_LIMIT:
            raise StepError("the model is above 2 GB even without its external data. Lower size_threshold.")
        return stage.write(pieces)

    names = _choose_names(graph, skeleton, path, layout, len(files))
    staged = [stage.write(file.pieces) for file in files]
    model = stage_model(names)
    if set(map(Path, _referenced_data_files(path))) & set(map(Path, names)):  # Windows ignores case
        # The old model uses these data files, and two files cannot be replaced atomically. So first publish an interim
        # model that refers to a temporary copy of the new data, which frees the final names.
        interim_model = stage_model([file.name for file in staged])
        staged = [stage.duplicate(file) for file in staged]
        stage.publish(interim_model, path, later=[path.parent / name for name in names])
    for file, name in zip(staged, names, strict=True):
        stage.publish(file, path.parent / name)
    stage.publish(model, path)


def _choose_names(graph: Graph, skeleton: ModelProto, path: Path, layout: WeightLayout, count: int) -> list[str]:
    """Choose names for the data files that do not overwrite a file that another model needs."""
    requested = layout.data_name and _inside_folder(layout.data_name, path)
    users: dict[Path, str] | None = None
    for attempt in itertools.count():
        stem = requested or (f"{path.name}.{attempt}.data" if attempt else f"{path.name}.data")
        names = [stem] if layout.one_file and count else [f"{stem}.{number}" for number in range(count)]
        existing = [path.parent / name for name in names if (path.parent / name).exists()]
        if existing and users is None:
            users = _data_in_use(graph, skeleton, path)
        taken = [file for file in existing if users and file.resolve() in users]
        if not taken:
            break
        if requested and users:
            raise InputError(f"{taken[0]} is needed by {users[taken[0].resolve()]}. Choose another external_data_path.")
    return names


def _refuse_to_overwrite_data(path: Path) -> None:
    """Raise if `path` is the external data of another model in its folder."""
    for other in _models_beside(path):
        if path in (other.parent / name for name in _referenced_data_files(other)):
            raise InputError(f"{path} holds the weights of {other}. Save under another name.")


def _inside_folder(name: str, path: Path) -> str:
    """Return `name` relative to the model's folder. Raise if it is outside that folder, or is the model itself."""
    relative = os.path.relpath(path.parent / name, path.parent)
    if Path(relative).parts[:1] in ((), ("..",)) or relative == path.name:
        raise InputError(f"external_data_path must name another file in the folder of {path}, not {name!r}.")
    return Path(relative).as_posix()


def _data_in_use(graph: Graph, skeleton: ModelProto, path: Path) -> dict[Path, str]:
    """Map each file that must not be overwritten to a description of what needs it, for error messages."""
    users: dict[Path, str] = {}
    others = [*_models_beside(path), *filter(None, [graph.origin.path])]
    for other in others:
        if (other.parent.resolve(), other.name) != (path.parent.resolve(), path.name):
            names = (other.name, *_referenced_data_files(other))
            users |= {(other.parent / name).resolve(): str(other) for name in names}
    own = {(path.parent / name).resolve() for name in _referenced_data_files(path)}
    for tensor, _ in protos.all_tensors(skeleton):
        if graph.weights.is_absent(tensor):
            users[(path.parent / external_entries(tensor).get("location", "")).resolve()] = "tensors that were not read"
        elif (weight := graph.weights.find(tensor)) and (file := _path_of(weight.span)) and file not in own:
            users.setdefault(file, "the source model")
    return users


def _models_beside(path: Path) -> Iterator[Path]:
    """Yield the other files in the folder whose first bytes look like an ONNX model, whatever their names."""
    for other in path.parent.iterdir():
        is_alias = other.is_symlink() and other.resolve() == path.parent.resolve() / path.name
        if other.name != path.name and not other.name.startswith(TEMPORARY_PREFIX) and not is_alias and other.is_file():
            with suppress(OSError), other.open("rb") as file:
                if _MODEL_START.match(file.read(3)):
                    yield other


def _path_of(span: Span) -> Path | None:
    return span.file.path if isinstance(span.file, SourceFile) else None


def _referenced_data_files(path: Path) -> set[str]:
    try:
        return data_locations(path) if path.exists() else set()
    except InputError:  # a file that is not a model has no external data
        return set()
