"""`BytesFromOnnx`: serialize a model."""

from __future__ import annotations

import io
from dataclasses import dataclass

from onnxchain.errors import StepError
from onnxchain.loaders.base import ModelLoader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io import PROTOBUF_LIMIT, iter_bytes, serialize, serialized_size


@dataclass(frozen=True)
class BytesFromOnnx(ModelLoader[bytes]):
    """Serialize a model to bytes, including all its weights. The model must not exceed 2 GB."""

    model: ModelSource
    """The model to serialize."""

    def load(self, upstream: Upstream) -> bytes:
        graph = upstream.graph(self.model)
        pieces = serialize(graph.skeleton(), graph.weights)
        if serialized_size(pieces) > PROTOBUF_LIMIT:
            raise StepError("a model above 2 GB has no serialized form. Use SaveOnnx, which writes external data.")
        buffer = io.BytesIO()
        buffer.writelines(iter_bytes(pieces))
        return buffer.getvalue()


bytes_from_onnx = immediate(BytesFromOnnx)
