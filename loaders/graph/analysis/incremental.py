"""Shape inference for a graph that is being edited."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.shape_inference import Analysis
from onnxchain.loaders.graph.analysis.tensor_info import TensorInfo
from onnxchain.loaders.graph.analysis.value_info import TRUST_DECLARATIONS
from onnxchain.loaders.graph.ir import Index, Node, Tensor, sort_topologically


class IncrementalAnalysis:
    """Shape inference that stays correct under edits. A lookup re-analyses only the changed nodes it depends on."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._restart()

    def __getitem__(self, tensor: Tensor) -> TensorInfo:
        if self._opsets != protos.opsets(self._index.model):
            self._restart()
        for node in sort_topologically(self._stale_producers([tensor]), self._stale_inputs):
            self._analysis.visit(node)
            self._stale.remove(node)
        return self._analysis[tensor]

    def shape(self, tensor: Tensor) -> list[int | str | None] | None:
        """Return a shape as a model declares it: a number, name or None for each axis, or None for an unknown rank."""
        shape = self[tensor].shape
        return None if shape is None else [self._analysis.symbols.declarable(size) for size in shape]

    def node_changed(self, node: Node) -> None:
        """Mark a node and everything downstream of it as stale."""
        main = self._index.main
        pending = [node.holder_in(main)]
        while pending:
            if (stale := pending.pop()) not in self._stale:
                self._stale.add(stale)
                pending += (reader.holder_in(main) for tensor in stale.outputs for reader in tensor.readers)

    def constant_changed(self, tensor: Tensor) -> None:
        """Drop the cached value of a constant, and mark the nodes that produce, hold or consume it as stale."""
        self._analysis.forget(tensor)
        for node in filter(None, [tensor.producer, tensor.scope.owner, *tensor.readers]):
            self.node_changed(node)

    def _restart(self) -> None:
        self._opsets = protos.opsets(self._index.model)
        self._analysis = Analysis(self._index, TRUST_DECLARATIONS)
        self._stale: set[Node] = set()
        """Nodes of the main graph to analyse again. Every node downstream of a stale node is stale too."""

    def _stale_inputs(self, node: Node) -> Iterator[Node]:
        return self._stale_producers(node.dependencies())

    def _stale_producers(self, tensors: Iterable[Tensor]) -> Iterator[Node]:
        for tensor in tensors:
            source = tensor.scope.owner or tensor.producer
            if source is not None and (node := source.holder_in(self._index.main)) in self._stale:
                yield node
