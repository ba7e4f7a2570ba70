"""Converting an index back to a `ModelProto`."""

from __future__ import annotations

from onnx import ModelProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Index


def export_model(index: Index) -> ModelProto:
    """Return a new `ModelProto` with the current state of the index. An edited graph is sorted topologically."""
    model = protos.clone(index.model)
    if index.edited:
        edits.make_results_unique(index)
        index.main.write_to(model.graph)
    return model
