"""Building the index of a model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx import ModelProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.core import Node, Port, Scope, Tensor
from onnxchain.loaders.graph.weights.store import WeightStore

if TYPE_CHECKING:
    from onnxchain.loaders.graph.edit_session import Loan


class Index:
    """All scopes of a model."""

    def __init__(self, model: ModelProto, weights: WeightStore | None = None) -> None:
        self.model = model
        self.weights = weights or WeightStore()
        self.loan: Loan | None = None
        """Set while a user's code may be editing the graph."""
        self.edited = False
        """Whether the structure differs from that of `model`."""
        self.names: set[str] = set()
        """Every tensor name that any scope has had."""
        self.defined_twice: list[str] = []
        self._node_names: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self.main = Scope(self, model.graph)
        self.omitted = Tensor("", self.main)
        self._populate(self.main)

    def opset(self, domain: str) -> int:
        """The version of a domain that the model imports, or 0."""
        names = (domain or "ai.onnx", domain)
        return next((entry.version for entry in self.model.opset_import if entry.domain in names), 0)

    def import_domain(self, domain: str) -> None:
        """Import a custom domain at version 1, unless the model has it."""
        if domain and not self.opset(domain):
            self.model.opset_import.add(domain=domain, version=1)

    def fresh_name(self, stem: str) -> str:
        """A tensor name that no scope uses, as near to `stem` as can be."""
        name = stem
        while not name or name in self.names:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.names.add(name)
        return name

    def fresh_node_name(self, stem: str) -> str:
        while (name := self.fresh_name(stem)) in self._node_names:
            pass
        return name

    def local(self, scope: Scope, name: str) -> Tensor:
        """The scope's own tensor of this name, made if there is none."""
        tensor = scope.tensors.get(name)
        if tensor is None:
            tensor = scope.tensors[name] = Tensor(name, scope)
            self.names.add(name)
        return tensor

    def resolve(self, scope: Scope, name: str) -> Tensor:
        """The tensor that a name means in a scope. An unknown name gets an undefined tensor in the main graph."""
        return (scope.find(name) or self.local(self.main, name)) if name else self.omitted

    def define_outputs(self, node: Node) -> None:
        """Enter a node, and the tensors that it makes, into its scope."""
        node.scope.nodes[node] = None
        self._node_names.add(node.name)
        if self.loan is not None:
            self.loan.enter(node)
        for name in node.proto.output:
            tensor = self.local(node.scope, name) if name else self.omitted
            if name:
                if tensor.is_defined:
                    self.defined_twice.append(name)
                tensor.producer = node
            node.outputs.append(tensor)

    def link_inputs(self, node: Node) -> None:
        """Connect a node to what it reads, and index its subgraphs."""
        for name in node.proto.input:
            tensor = self.resolve(node.scope, name)
            node.inputs.append(tensor)
            if name:
                tensor.readers[node] = None
        for attribute, graph in protos.subgraphs(node.proto):
            node.subgraphs.append(Scope(self, graph, node, attribute))
            self._populate(node.subgraphs[-1])

    def _populate(self, scope: Scope) -> None:
        self._define_sources(scope)
        # All definitions come first, because the nodes may be in any order.
        for proto in scope.proto.node:
            self.define_outputs(Node(proto, scope))
        for node in scope.nodes:
            self.link_inputs(node)
        for info in scope.proto.output:
            tensor = self.resolve(scope, info.name)
            tensor.output_count += 1
            scope.output_ports.append(Port(tensor, info))
        for info in scope.proto.value_info:
            if described := scope.find(info.name):
                scope.value_info[described] = info

    def _define_sources(self, scope: Scope) -> None:
        for info in scope.proto.input:
            tensor = self.local(scope, info.name)
            if tensor.is_input:
                self.defined_twice.append(info.name)
            tensor.is_input = True
            scope.input_ports.append(Port(tensor, info))
        for initializer in scope.proto.initializer:
            self._define_stored(scope, initializer.name).initializer = initializer
        for sparse in scope.proto.sparse_initializer:
            self._define_stored(scope, sparse.values.name).sparse = sparse

    def _define_stored(self, scope: Scope, name: str) -> Tensor:
        tensor = self.local(scope, name)
        if tensor.is_stored:
            self.defined_twice.append(name)
        scope.stored[tensor] = None
        return tensor
