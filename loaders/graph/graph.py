"""`Graph`, the in-memory model that each step passes to the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.edit_methods import EditMethods
from onnxchain.loaders.graph.edit_session import EditSession
from onnxchain.loaders.graph.ir import Index, Node, Port, Tensor, build_index, edits, find_faults, mend, to_dot
from onnxchain.loaders.graph.weights import WeightStore
from onnxchain.notes import WarningNote


@dataclass(frozen=True)
class Origin:
    """Where a model came from and which outputs it lost, as far as later steps and checks need to know."""

    path: Path | None = None
    """The file that the model was read from."""
    external_data: bool = False
    """Whether that file stored its weights as external data."""
    dropped_outputs: frozenset[str] = frozenset()
    """Outputs that a step removed on purpose."""
    tuned_on: frozenset[str] = frozenset()
    """The digests of the feeds that a step has fitted the model to."""


class Graph(EditMethods):
    """An ONNX model whose large tensors stay on disk.

    A graph consists of a *skeleton* and a `WeightStore`. The skeleton is the model's `ModelProto` with each large
    tensor replaced by a stub (see `WeightStore`), so it is small and cheap to copy. Nodes and tensors are inspected and
    edited through an `Index`, which is built from the skeleton on first use.
    """

    def __init__(self, skeleton: ModelProto, weights: WeightStore, origin: Origin | None = None) -> None:
        self._skeleton = skeleton
        self._index: Index | None = None
        self.weights = weights
        self.origin = origin or Origin()
        self.notes: list[str] = []
        """Messages from the running step to the user, such as why it left something unchanged."""

    @classmethod
    def from_onnx(cls, model: ModelProto) -> Graph:
        """Create a graph from a `ModelProto`, which is not modified."""
        skeleton, weights = protos.clone(model), WeightStore()
        for tensor, holder in protos.all_tensors(skeleton):
            if holder is not None:
                weights.lift(tensor)
        # Copy again, because protobuf frees the memory of a cleared field only with the whole message.
        return cls(protos.clone(skeleton), weights)

    def to_onnx(self) -> ModelProto:
        """Return the model as a plain `ModelProto`, with all of its weights in memory."""
        model = protos.without_links(self.skeleton())
        for tensor, _ in protos.all_tensors(model):
            self.weights.fill(tensor)
        return model

    def warn(self, text: str) -> None:
        """Add a note at the level of a warning. Reports mark it, and a Python caller gets it through `logging`."""
        self.notes.append(WarningNote(text))

    def to_dot(self) -> str:
        """Return a drawing of the model in Graphviz's DOT language."""
        return to_dot(self.index)

    def validate(self) -> None:
        """Raise `InputError` for a cycle, a tensor defined twice or never, or data that does not match its shape.

        Harmless flaws, such as a weight that is listed twice, are mended instead, with a note.
        """
        self.notes += mend(self.index)
        for fault in find_faults(self.index):
            raise InputError(fault)

    def skeleton(self) -> ModelProto:
        """Return a new copy of the skeleton, including all edits made so far. An edited graph is sorted."""
        self._finalize_edits()
        model = protos.clone(self._skeleton)
        if self._index is not None and self._index.edited:
            edits.make_results_unique(self._index)
            self._index.main.write_to(model.graph)
        return model

    def finish_editing(self) -> None:
        """Finalize and close the edit session, if one is open. Evaluating a chain calls this after each step."""
        try:
            self._finalize_edits()
        finally:
            if self._index is not None:
                self._index.observer = None

    def _finalize_edits(self) -> None:
        if self._index is not None and isinstance(self._index.observer, EditSession):
            self._index.observer.finalize()

    def snapshot(self) -> ModelProto:
        """Return a read-only view of the skeleton, which avoids a copy where possible. An edit invalidates it."""
        return self.skeleton() if self._index is not None and self._index.edited else self._skeleton

    def adopt(self, skeleton: ModelProto) -> None:
        """Replace the model with another skeleton, whose stubs must belong to this graph's weight store."""
        self._skeleton, self._index = skeleton, None

    def copy(self) -> Graph:
        """Return an independent copy of the graph. The weights' bytes are shared, not copied."""
        return Graph(self.skeleton(), self.weights, self.origin)

    @property
    def header(self) -> ModelProto:
        """The graph's own `ModelProto`, not a copy, for opsets, functions and metadata. Its `graph` may be stale."""
        return self._skeleton

    @property
    def index(self) -> Index:
        """The index of the model's nodes and tensors, built on first use."""
        if self._index is None:
            self._index = build_index(self._skeleton, self.weights)
        return self._index

    @property
    def opsets(self) -> dict[str, int]:
        """The opset version of each imported domain. The standard domain is `""`."""
        return protos.opsets(self._skeleton)

    def nodes(self) -> Iterator[Node]:
        """Iterate over all nodes, including those in subgraphs. It is safe to edit the graph while iterating."""
        return iter(self.index.nodes())

    def tensor(self, name: str) -> Tensor:
        """Return the tensor of the main graph with this name. Raise `InputError` if there is none."""
        tensors = self.index.main.tensors
        if name in tensors and tensors[name].is_defined:
            return tensors[name]
        if any(name in scope.tensors for scope in self.index.main.walk() if scope.owner):
            raise InputError(f"tensor {name!r} lives inside a subgraph, where nothing outside can reach it.")
        known = (name for name, tensor in tensors.items() if tensor.is_defined)
        raise InputError(f"unknown tensor {name!r}.{did_you_mean(name, known)}")

    def choose_outputs(self, ports: list[Port]) -> None:
        """Replace the model's outputs, and record in `origin` that the omitted ones were dropped on purpose."""
        main = self.index.main
        dropped = self.origin.dropped_outputs.union(tensor.name for tensor in main.outputs)
        edits.set_outputs(main, ports)
        self.origin = replace(self.origin, dropped_outputs=dropped.difference(t.name for t in main.outputs))


@dataclass(frozen=True)
class GraphSize:
    """The size of a model, in nodes and in bytes."""

    nodes: int
    """The number of nodes, including those in subgraphs and functions."""
    bytes: int
    """The serialized size, including external data. It is off by a few dozen bytes for each weight."""


def graph_size(graph: Graph) -> GraphSize:
    """Measure a model without reading its weights."""
    model = graph.snapshot()
    weights = filter(None, (graph.weights.find(tensor) for tensor, _ in protos.all_tensors(model)))
    nodes = sum(1 for _ in protos.all_nodes(model))
    return GraphSize(nodes, model.ByteSize() + sum(weight.span.length for weight in weights))
