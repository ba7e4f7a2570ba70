"""From the index back to ONNX's messages."""

from __future__ import annotations

from onnx import ModelProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Index


def export_model(index: Index) -> ModelProto:
    """A new message for the model as it is now. An edited graph comes out sorted."""
    model = protos.clone(index.model)
    if index.edited:
        edits.make_results_unique(index)
        index.main.write_to(model.graph)
    return model
