"""The base class for runners that are created from an ONNX model, not from a session or an engine."""

from __future__ import annotations

from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import model_inputs


class ModelRunner(BaseRunner):
    """A runner that takes its input metadata from the model's graph. A subclass loads the graph in `load_impl`."""

    def __init__(self, model: ModelSource, name: str | None, prefix: str) -> None:
        super().__init__(name, prefix)
        self.model = model
        self._required, self._optional = TensorMetadata(), TensorMetadata()

    def activate_impl(self) -> None:
        graph = Evaluation([self.model]).graph(self.model)
        self._required, self._optional = model_inputs(graph), model_inputs(graph, with_default=True)
        self.load_impl(graph)

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._required

    def get_optional_input_metadata(self) -> TensorMetadata:
        return self._optional

    def load_impl(self, graph: Graph) -> None:
        raise NotImplementedError
