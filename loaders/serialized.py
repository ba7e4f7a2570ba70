"""Models and other things as bytes."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from onnx import ModelProto

from onnxchain.errors import InputError, StepError
from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io import serialization
from onnxchain.loaders.graph.io.reader import read_bytes, require_file
from onnxchain.loaders.graph.weights.atomic_write import write_file


@dataclass(frozen=True)
class OnnxFromBytes(Loader[ModelProto]):
    """Read a model from its serialized form."""

    _continues: ClassVar[bool] = True

    serialized_onnx: bytes | Callable[[], bytes]
    """The bytes, or a loader or callable that gives them."""

    def sources(self) -> tuple[Any, ...]:
        return (self.serialized_onnx,)

    def load(self, upstream: Upstream) -> Graph:
        return read_bytes(_as_bytes(upstream.value(self.serialized_onnx)))


@dataclass(frozen=True)
class BytesFromOnnx(Loader[bytes]):
    """Serialize a model of up to 2 GB, with all its weights."""

    _continues: ClassVar[bool] = True

    model: ModelSource
    """The model."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> bytes:
        graph = upstream.graph(self.model)
        pieces = serialization.serialize(graph.skeleton(), graph.weights)
        if serialization.length(pieces) > serialization.PROTOBUF_LIMIT:
            raise StepError("a model above 2 GB has no serialized form. Use SaveOnnx, which writes external data.")
        buffer = io.BytesIO()
        buffer.writelines(serialization.stream(pieces))
        return buffer.getvalue()


@dataclass(frozen=True)
class BytesFromPath(Loader[bytes]):
    """Read a file."""

    path: FilePath
    """The file."""

    def load(self, upstream: Upstream) -> bytes:
        path = Path(self.path).expanduser()
        require_file(path)
        return path.read_bytes()


@dataclass(frozen=True)
class SaveBytes(Loader[bytes]):
    """Write bytes to a file, whole or not at all, and hand them on."""

    _continues: ClassVar[bool] = True

    obj: bytes | Callable[[], bytes]
    """The bytes, or a loader or callable that gives them."""
    path: FilePath
    """The file to write."""

    def sources(self) -> tuple[Any, ...]:
        return (self.obj,)

    def load(self, upstream: Upstream) -> bytes:
        data = _as_bytes(upstream.value(self.obj))
        write_file(Path(self.path).expanduser(), [data])
        return data


onnx_from_bytes = immediate(OnnxFromBytes)
bytes_from_onnx = immediate(BytesFromOnnx)
bytes_from_path = immediate(BytesFromPath)
save_bytes = immediate(SaveBytes)


def _as_bytes(value: Any) -> bytes:
    try:
        return value if isinstance(value, bytes) else bytes(memoryview(value))
    except TypeError:
        is_model = isinstance(value, Graph | ModelProto)
        found = "a model. Put BytesFromOnnx before this step" if is_model else type(value).__name__
        raise InputError(f"expected bytes, not {found}.") from None
