"""Reading a model from a file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.sources import open_model


@dataclass(frozen=True)
class OnnxFromPath(Loader[ModelProto]):
    """Read a model. Its weights stay in the file until a step needs them."""

    path: FilePath
    """A file, or `hf://owner/repo/file` (with the extra `hub`)."""
    external_data_dir: FilePath | None = None
    """The folder of its external data, if that is not beside the model."""
    ignore_external_data: bool | None = None
    """Leave external data closed. Those tensors stay marked as external, and no step can read them."""

    def load(self, upstream: Upstream) -> Graph:
        folder = Path(self.external_data_dir).expanduser() if self.external_data_dir else None
        return open_model(self.path, folder, bool(self.ignore_external_data))


onnx_from_path = immediate(OnnxFromPath)
