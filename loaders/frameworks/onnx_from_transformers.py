"""`OnnxFromTransformers`: export a model of the library transformers. It needs the extra `transformers`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx

from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.pretrained.export import export_pretrained
from onnxchain.loaders.pretrained.folders import fetch_weights


@dataclass(frozen=True)
class OnnxFromTransformers(Loader[onnx.ModelProto]):
    """Export an encoder, a decoder or an encoder-decoder in float32, with its cache and dynamic axes.

    It needs no example, and leaves the weights on disk. A `Verify` later in the chain takes the module as its
    reference. A chain that starts with `hf://OWNER/REPO`, or with a folder of such weights, starts with this step.
    """

    uses_framework: ClassVar[bool] = True

    name: FilePath
    """`hf://OWNER/REPO`, or a folder with a `config.json` and `.safetensors` weights."""
    task: str | None = None
    """The head, by the name that transformers' pipelines have for it, such as `feature-extraction`,
    `text-classification` or `text-generation`. The default is the one that the model was saved with."""

    def load(self, upstream: Upstream) -> Graph:
        return export_pretrained(fetch_weights(self.name), self.task)

    def origin_path(self) -> Path:
        """Return a file beside which the result's configs and tokenizer lie."""
        return fetch_weights(self.name) / "config.json"


onnx_from_transformers = immediate(OnnxFromTransformers)
