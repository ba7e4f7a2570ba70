"""Tensors, nodes, scopes and the index that holds them. They all refer to each other, so they share a module.

A tensor knows its producer and its readers, and a scope (a graph or subgraph) knows its parent. Nodes and ports wrap
the model's own protobuf messages, so whatever a step does not touch is preserved. Change the structure only through
the `edits` module, which keeps the links consistent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)
from onnx.defs import OpSchema

from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.attributes import Attributes, constant_value
from onnxchain.loaders.graph.ir.schemas import find_schema
from onnxchain.loaders.graph.ir.topological_sort import sort_topologically
from onnxchain.loaders.graph.weights import WeightStore


class Tensor:
    """A named value: an input, a stored constant or a node's output."""

    __slots__ = ("initializer", "is_input", "name", "output_count", "producer", "readers", "scope", "sparse")

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = name
        self.scope = scope
        self.producer: Node | None = None
        self.readers: dict[Node, None] = {}
        """The nodes that read it, in subgraphs too, as an ordered set."""
        self.initializer: TensorProto | None = None
        self.sparse: SparseTensorProto | None = None
        self.is_input = False
        self.output_count = 0

    def __bool__(self) -> bool:
        """False for an optional input or output that is left out."""
        return self.name != ""

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def is_output(self) -> bool:
        return self.output_count > 0

    @property
    def is_used(self) -> bool:
        return bool(self.readers or self.output_count)

    @property
    def is_stored(self) -> bool:
        return self.initializer is not None or self.sparse is not None

    @property
    def is_defined(self) -> bool:
        return self.producer is not None or self.is_input or self.is_stored

    @property
    def is_fed(self) -> bool:
        """Whether a caller can give it a value. Before IR 4, weights were listed as inputs but were fixed."""
        return self.is_input and not (self.is_stored and self.scope.index.model.ir_version < 4)

    def get_tensor_value(self, as_list: bool = True) -> Any:
        """The value of a constant: a Python scalar or nested lists, or with `as_list=False` an array."""
        stored = stored_value(self)
        if stored is None:
            raise InputError(f"tensor {self.name!r} is not a dense constant, so it has no value to read.")
        value = self.scope.index.weights.read(stored)
        return value.tolist() if as_list else value


class Node:
    """An operation in a graph."""

    __slots__ = ("_domain", "_op_type", "inputs", "op", "outputs", "proto", "scope", "subgraphs")

    def __init__(self, proto: NodeProto, scope: Scope) -> None:
        self.proto = proto
        self.scope = scope
        self._read_op()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.subgraphs: list[Scope] = []

    def __repr__(self) -> str:
        """The node as messages name it."""
        if self.name or not self.outputs:
            return f"{self.op_type} node {self.name!r}"
        return f"the {self.op_type} node that makes {self.outputs[0].name!r}"

    @property
    def name(self) -> str:
        return self.proto.name

    @name.setter
    def name(self, name: str) -> None:
        self.proto.name = name
        if observer := self.scope.index.observer:
            observer.node_changed(self)

    @property
    def op_type(self) -> str:
        return self._op_type

    @op_type.setter
    def op_type(self, op_type: str) -> None:
        self.proto.op_type = op_type
        self._read_op()
        self.mark_edited()

    @property
    def domain(self) -> str:
        """Empty for a standard op. One that the model does not import yet gets version 1."""
        return self._domain

    @domain.setter
    def domain(self, domain: str) -> None:
        self.proto.domain = domain
        self._read_op()
        self.mark_edited()
        self.scope.index.import_domain(self._domain)

    def _read_op(self) -> None:
        self._op_type: str = self.proto.op_type
        self._domain: str = "" if self.proto.domain == "ai.onnx" else self.proto.domain
        self.op: str = f"{self._domain}::{self._op_type}" if self._domain else self._op_type
        """The op type, qualified unless it is standard: another domain's `Add` is not `Add`."""

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes as Python values, with strings decoded and tensors as arrays. They can be changed."""
        return Attributes(self, self.scope.index.weights)

    @property
    def data_format(self) -> str | None:
        """The attribute of this name, which nodes from TensorFlow may have."""
        return self.attribute("data_format")  # type: ignore[no-any-return]

    @data_format.setter
    def data_format(self, value: str) -> None:
        self.attrs["data_format"] = value

    def is_nhwc(self) -> bool:
        return self.data_format == "NHWC"

    def get_onnx_attrs(self) -> dict[str, AttributeProto]:
        """Copies of the attributes that a standard op's schema knows, or of all that a custom op has."""
        schema, holder = self.schema, ModelProto()
        copies = holder.graph.node.add().attribute
        copies.extend(a for a in self.to_proto().attribute if schema is None or a.name in schema.attributes)
        for tensor, _ in protos.all_tensors(holder):
            self.scope.index.weights.fill(tensor)
        return {attribute.name: attribute for attribute in copies}

    def get_tensor_value(self, as_list: bool = True) -> Any:
        """The value of a Constant node."""
        return self.outputs[0].get_tensor_value(as_list)

    @property
    def schema(self) -> OpSchema | None:
        """The definition of the op at the model's opset, or None for a custom op."""
        return find_schema(self._op_type, self.scope.index.opset(self._domain), self._domain)

    def to_proto(self) -> NodeProto:
        """The node's message, with its subgraphs as they are now. For a node without subgraphs it is not a copy."""
        if not self.subgraphs:
            return self.proto
        proto = protos.clone(self.proto)
        for scope, (_, graph) in zip(self.subgraphs, protos.subgraphs(proto), strict=True):
            scope.write_to(graph)
        return proto

    def mark_edited(self) -> None:
        """Record that the node's op, attributes, inputs or outputs have changed."""
        index = self.scope.index
        index.edited = True
        if index.observer is not None:
            index.observer.node_changed(self)

    @property
    def is_present(self) -> bool:
        """Whether neither it nor a node that holds it was removed."""
        return self in self.scope.nodes and (self.scope.owner is None or self.scope.owner.is_present)

    def holder_in(self, scope: Scope) -> Node:
        """The node of an outer scope in whose subgraphs this one lies, or in that scope this one itself."""
        return self if self.scope is scope or self.scope.owner is None else self.scope.owner.holder_in(scope)

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value, with a single string decoded."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return default

    def subgraph(self, attribute: str) -> Scope:
        return next(scope for scope in self.subgraphs if scope.attribute == attribute)

    def dependencies(self) -> list[Tensor]:
        """What it needs in order to run: its inputs, and what its subgraphs read from outside."""
        needed = [tensor for tensor in self.inputs if tensor.name]
        for scope in self.subgraphs:
            read = [tensor for node in scope.nodes for tensor in node.dependencies()] + scope.outputs
            needed += (tensor for tensor in dict.fromkeys(read) if tensor.scope is not scope)
        return needed


@dataclass(slots=True, eq=False)
class Port:
    """An input or output of a graph, with what the model declares about it."""

    tensor: Tensor
    info: ValueInfoProto


class Scope:
    """The main graph or a subgraph."""

    def __init__(self, index: Index, proto: GraphProto, owner: Node | None = None, attribute: str = "") -> None:
        self.index = index
        self.proto = proto
        self.owner = owner
        self.attribute = attribute
        self.tensors: dict[str, Tensor] = {}
        self.nodes: dict[Node, None] = {}
        self.stored: dict[Tensor, None] = {}
        self.input_ports: list[Port] = []
        self.output_ports: list[Port] = []
        self.value_info: dict[Tensor, ValueInfoProto] = {}

    @property
    def parent(self) -> Scope | None:
        return self.owner.scope if self.owner else None

    @property
    def inputs(self) -> list[Tensor]:
        return [port.tensor for port in self.input_ports]

    @property
    def outputs(self) -> list[Tensor]:
        return [port.tensor for port in self.output_ports]

    def find(self, name: str) -> Tensor | None:
        """The tensor that a name means here."""
        scope: Scope | None = self
        while scope is not None:
            if (tensor := scope.tensors.get(name)) is not None:
                return tensor
            scope = scope.parent
        return None

    def walk(self) -> Iterator[Scope]:
        """This scope and all within it, outer ones first."""
        yield self
        for node in [node for node in self.nodes if node.subgraphs]:
            for scope in node.subgraphs:
                yield from scope.walk()

    def sorted_nodes(self, wanted: Iterable[Node] | None = None) -> list[Node]:
        """The scope's nodes in topological order, or only the `wanted` ones and those that they depend on."""

        def producers(node: Node) -> Iterator[Node]:
            return (t.producer for t in node.dependencies() if t.producer is not None and t.scope is self)

        return sort_topologically(self.nodes if wanted is None else wanted, producers)

    def running_order(self) -> Iterator[Node]:
        """All nodes in topological order, with those of each subgraph just before the node that holds it."""
        for node in self.sorted_nodes():
            for inner in node.subgraphs:
                yield from inner.running_order()
            yield node

    def write_to(self, graph: GraphProto) -> None:
        """Replace the content of a graph message by that of the scope, with the nodes in topological order."""

        def named(info: ValueInfoProto, tensor: Tensor) -> ValueInfoProto:
            info.name = tensor.name
            return info

        for field in ("node", "initializer", "sparse_initializer", "input", "output", "value_info"):
            graph.ClearField(field)
        graph.node.extend(node.to_proto() for node in self.sorted_nodes())
        graph.initializer.extend(tensor.initializer for tensor in self.stored if tensor.initializer is not None)
        graph.sparse_initializer.extend(tensor.sparse for tensor in self.stored if tensor.sparse is not None)
        graph.input.extend(named(port.info, port.tensor) for port in self.input_ports)
        graph.output.extend(named(port.info, port.tensor) for port in self.output_ports)
        graph.value_info.extend(named(info, tensor) for tensor, info in self.value_info.items() if tensor.is_defined)

    def declared(self, tensor: Tensor) -> ValueInfoProto | None:
        """What the model says of a tensor's type. Only for an input is that sure to be true."""
        if tensor.is_input or tensor.is_output:
            for port in (*self.input_ports, *self.output_ports):
                if port.tensor is tensor and port.info.HasField("type"):
                    return port.info
        return self.value_info.get(tensor)


class Observer(Protocol):
    """Follows the edits of a graph."""

    def node_changed(self, node: Node) -> None:
        """Called when a node is added, renamed or edited."""


class Index:
    """All scopes of a model, and the names in use. `build_index` makes one."""

    def __init__(self, model: ModelProto, weights: WeightStore) -> None:
        self.model = model
        self.weights = weights
        self.observer: Observer | None = None
        self.edited = False
        """Whether the structure differs from that of `model`."""
        self.names: set[str] = set()
        """Every tensor name that any scope has had."""
        self.node_names: set[str] = set()
        self.defined_twice: list[str] = []
        """The names of tensors that the model defines more than once."""
        self._suffixes: dict[str, int] = {}
        self.main = Scope(self, model.graph)
        self.omitted = Tensor("", self.main)
        """Stands for every optional input or output that is left out."""

    def nodes(self) -> list[Node]:
        """Every node, those of subgraphs included."""
        return [node for scope in self.main.walk() for node in scope.nodes]

    def opset(self, domain: str) -> int:
        """The version of a domain that the model imports, or 0."""
        return protos.opsets(self.model).get("" if domain == "ai.onnx" else domain, 0)

    def import_domain(self, domain: str) -> None:
        """Import a custom domain at version 1, unless the model has it."""
        if domain and not self.opset(domain):
            self.model.opset_import.add(domain=domain, version=1)

    def fresh_name(self, stem: str) -> str:
        """A tensor name that no scope uses: `stem`, with a number added if that is taken."""
        name = stem
        while not name or name in self.names:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.names.add(name)
        return name

    def fresh_node_name(self, stem: str) -> str:
        while (name := self.fresh_name(stem)) in self.node_names:
            pass
        return name

    def local(self, scope: Scope, name: str) -> Tensor:
        """The scope's own tensor of this name. If there is none, an undefined one is created."""
        tensor = scope.tensors.get(name)
        if tensor is None:
            tensor = scope.tensors[name] = Tensor(name, scope)
            self.names.add(name)
        return tensor


def constant_node_value(node: Node) -> TensorProto | None:
    """The tensor that a Constant node holds. None for any other node, and for a sparse constant."""
    is_constant = node.op == "Constant" and len(node.proto.attribute) == 1
    return constant_value(node.proto.attribute[0]) if is_constant else None


def stored_value(tensor: Tensor) -> TensorProto | None:
    """The message that holds a tensor's fixed value, as an initializer or in a Constant node."""
    if tensor.producer is not None:
        return constant_node_value(tensor.producer)
    return None if tensor.is_fed else tensor.initializer


def stored_or_default_value(tensor: Tensor) -> TensorProto | None:
    """Like `stored_value`, but also the default of an input."""
    return stored_value(tensor) if tensor.initializer is None else tensor.initializer
