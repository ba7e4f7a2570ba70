"""Converting the values that steps accept (paths, bytes, `ModelProto`, `gs.Graph`) to a `Graph` or to bytes."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxchain.errors import InputError
from onnxchain.loaders import hub
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import from_surgeon, is_surgeon_graph, read_bytes, read_model
from onnxchain.loaders.pretrained import folders


def to_graph(value: object) -> Graph:
    """Convert a model in any supported form to a `Graph`.

    A `Graph` is returned as is. For any other form, editing the result does not affect the original.
    """
    if isinstance(value, Graph):
        return value
    if isinstance(value, ModelProto):
        return Graph.from_onnx(value)
    if isinstance(value, str | os.PathLike):
        return open_model(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return read_bytes(bytes(value))
    if is_surgeon_graph(value):
        return from_surgeon(value)
    if is_module(value):
        raise InputError("a PyTorch module can be the reference of a check. To get a model, add OnnxFromTorch.")
    raise InputError(
        f"expected a model, not {type(value).__name__}. Give a loader, a callable, a path, a ModelProto or a gs.Graph."
    )


def open_model(
    location: str | os.PathLike[str], external_data_dir: Path | None = None, ignore_external_data: bool = False
) -> Graph:
    """Load the model at a path or an `hf://` address, which may be a folder or a repository."""
    if folders.needs_export(location):
        from onnxchain.loaders.pretrained.export import export_pretrained

        return export_pretrained(folders.fetch_weights(location), None)
    if folders.is_folder(location):
        return folders.read_folder(location, with_data=not ignore_external_data)
    if hub.is_address(location):
        path = hub.fetch_model(os.fspath(location), with_data=not (ignore_external_data or external_data_dir))
    else:
        path = Path(location).expanduser()
    return read_model(path, external_data_dir, ignore_external_data)


def to_bytes(value: Any) -> bytes:
    """Convert a bytes-like value to `bytes`. Any other value raises an `InputError`."""
    try:
        return value if isinstance(value, bytes) else bytes(memoryview(value))
    except TypeError:
        is_model = isinstance(value, Graph | ModelProto)
        found = "a model. Put BytesFromOnnx before this step" if is_model else type(value).__name__
        raise InputError(f"expected bytes, not {found}.") from None


def is_module(value: object) -> bool:
    """Return whether a value is a `torch.nn.Module`, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)
