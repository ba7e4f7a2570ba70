"""The model that steps hand each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.edit_methods import EditMethods
from onnxchain.loaders.graph.edit_session import EditSession
from onnxchain.loaders.graph.ir import Index, Node, Port, Tensor, build_index, edits, export_model, find_faults, to_dot
from onnxchain.loaders.graph.weights import WeightStore


@dataclass(frozen=True)
class Origin:
    """What later steps and checks need to know of a model's past."""

    path: Path | None = None
    """The file that it was read from."""
    external_data: bool = False
    """Whether that file kept weights in other files."""
    dropped_outputs: frozenset[str] = frozenset()
    """Outputs that a step removed on purpose."""


class Graph(EditMethods):
    """An ONNX model whose large tensors stay on disk."""

    def __init__(self, skeleton: ModelProto, weights: WeightStore, origin: Origin | None = None) -> None:
        self._skeleton = skeleton
        self._index: Index | None = None
        self.weights = weights
        self.origin = origin or Origin()
        self.notes: list[str] = []
        """What the running step has to tell the user, such as why it left something alone."""

    @classmethod
    def from_onnx(cls, model: ModelProto) -> Graph:
        """A graph with the model's content. The model itself is left as it is."""
        skeleton, weights = protos.clone(model), WeightStore()
        for tensor, holder in protos.all_tensors(skeleton):
            if holder is not None:
                weights.lift(tensor)
        # Protobuf keeps the memory of a cleared field until the whole message goes.
        return cls(protos.clone(skeleton), weights)

    def to_onnx(self) -> ModelProto:
        """A plain model with all its weights in memory."""
        model = self.skeleton()
        for tensor, _ in protos.all_tensors(model):
            self.weights.fill(tensor)
        return model

    def to_dot(self) -> str:
        """A drawing of the model in Graphviz's DOT language."""
        return to_dot(self.index)

    def validate(self) -> None:
        """Raise `InputError` for a cycle, a tensor that is defined twice or never, or data that misfits its shape."""
        for fault in find_faults(self.index):
            raise InputError(fault)

    def skeleton(self) -> ModelProto:
        """A new message for the model, with stubs in place of its large tensors."""
        self._finalize_edits()
        return protos.clone(self._skeleton) if self._index is None else export_model(self._index)

    def finish_editing(self) -> None:
        """Finalize and close the edit session, if one is open. The evaluation calls this after each step."""
        try:
            self._finalize_edits()
        finally:
            if self._index is not None:
                self._index.observer = None

    def _finalize_edits(self) -> None:
        if self._index is not None and isinstance(self._index.observer, EditSession):
            self._index.observer.finalize()

    def snapshot(self) -> ModelProto:
        """The same, only to be read, and only until the next edit."""
        return self.skeleton() if self._index is not None and self._index.edited else self._skeleton

    def adopt(self, skeleton: ModelProto) -> None:
        """Become another model, whose stubs are this graph's."""
        self._skeleton, self._index = skeleton, None

    def copy(self) -> Graph:
        """An independent graph that shares the bytes of the weights."""
        return Graph(self.skeleton(), self.weights, self.origin)

    @property
    def header(self) -> ModelProto:
        """The live message, for all but its `graph`: opsets, functions, metadata."""
        return self._skeleton

    @property
    def index(self) -> Index:
        if self._index is None:
            self._index = build_index(self._skeleton, self.weights)
        return self._index

    @property
    def opsets(self) -> dict[str, int]:
        """The version of each domain. The standard one is `""`."""
        return protos.opsets(self._skeleton)

    def nodes(self) -> Iterator[Node]:
        """Every node, in subgraphs too. It is safe to edit on the way."""
        return iter(self.index.nodes())

    def tensor(self, name: str) -> Tensor:
        """A tensor of the main graph."""
        tensors = self.index.main.tensors
        if name in tensors and tensors[name].is_defined:
            return tensors[name]
        if any(name in scope.tensors for scope in self.index.main.walk() if scope.owner):
            raise InputError(f"tensor {name!r} lives inside a subgraph, where nothing outside can reach it.")
        raise InputError(
            f"unknown tensor {name!r}.{did_you_mean(name, (n for n, t in tensors.items() if t.is_defined))}"
        )

    def choose_outputs(self, ports: list[Port]) -> None:
        """Replace the outputs, and remember that those left out were meant to go."""
        main = self.index.main
        dropped = self.origin.dropped_outputs.union(tensor.name for tensor in main.outputs)
        edits.set_outputs(main, ports)
        self.origin = replace(self.origin, dropped_outputs=dropped.difference(t.name for t in main.outputs))


@dataclass(frozen=True)
class GraphSize:
    nodes: int
    """With those of subgraphs and functions."""
    bytes: int
    """With external data. It is off by a few dozen bytes for each weight."""


def graph_size(graph: Graph) -> GraphSize:
    model = graph.snapshot()
    weights = filter(None, (graph.weights.find(tensor) for tensor, _ in protos.all_tensors(model)))
    nodes = sum(1 for _ in protos.all_nodes(model))
    return GraphSize(nodes, model.ByteSize() + sum(weight.span.length for weight in weights))
