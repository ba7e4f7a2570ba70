"""`OnnxFromPath`: load a model from a file or from the Hugging Face Hub."""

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
    """Load a model from a file. Its weights stay on disk until a step needs them."""

    path: FilePath
    """The model file, or `hf://owner/repo/file` for a model on the Hugging Face Hub (needs the `hub` extra). A folder
    or a repository in the layout of optimum, transformers.js or onnxruntime-genai is one model."""
    external_data_dir: FilePath | None = None
    """The folder that holds the model's external data. The default is the model's own folder."""
    ignore_external_data: bool | None = None
    """If True, do not open external data files. Their tensors stay marked as external, and no step can read them."""

    def load(self, upstream: Upstream) -> Graph:
        folder = Path(self.external_data_dir).expanduser() if self.external_data_dir else None
        return open_model(self.path, folder, bool(self.ignore_external_data))


onnx_from_path = immediate(OnnxFromPath)
