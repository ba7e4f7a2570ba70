"""Tensors, nodes, scopes and the index that holds them. They all refer to each other, so they share a module.

Change the structure only through the `edits` module, which keeps the links between these objects consistent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto
from onnx.defs import OpSchema
from onnx.helper import get_attribute_value

from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.attributes import Attributes, constant_value
from onnxchain.loaders.graph.ir.schemas import find_schema
from onnxchain.loaders.graph.ir.topological_sort import sort_topologically
from onnxchain.loaders.graph.weights import WeightStore


class Tensor:
    """A named value: a graph input, an initializer or a node's output. It links to its producer and its consumers."""

    __slots__ = ("initializer", "is_input", "name", "output_count", "producer", "readers", "scope", "sparse")

    def __init__(self, name: str, scope: Scope) -> None:
        self.name = name
        self.scope = scope
        self.producer: Node | None = None
        self.readers: dict[Node, None] = {}
        """The consumers of the tensor, including those in subgraphs, as an ordered set."""
        self.initializer: TensorProto | None = None
        self.sparse: SparseTensorProto | None = None
        self.is_input = False
        self.output_count = 0
        """How many outputs of graphs and subgraphs return this tensor."""

    def __bool__(self) -> bool:
        """False for an omitted optional input or output."""
        return self.name != ""

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def is_output(self) -> bool:
        return self.output_count > 0

    @property
    def is_used(self) -> bool:
        """Whether the tensor has a consumer, or is an output of a graph or subgraph."""
        return bool(self.readers or self.output_count)

    @property
    def is_stored(self) -> bool:
        """Whether the tensor has an initializer, dense or sparse."""
        return self.initializer is not None or self.sparse is not None

    @property
    def is_defined(self) -> bool:
        """Whether a node, a graph input or an initializer defines the tensor."""
        return self.producer is not None or self.is_input or self.initializer is not None or self.sparse is not None

    @property
    def is_fed(self) -> bool:
        """Whether a caller can feed the tensor. Before IR 4, initializers were listed as inputs but were constant."""
        return self.is_input and not (self.is_stored and self.scope.index.model.ir_version < 4)

    def made_by(self, *ops: str) -> Node | None:
        """Return the tensor's producer if that is one of these ops, and otherwise None."""
        return self.producer if self.producer is not None and self.producer.op in ops else None

    def get_tensor_value(self, as_list: bool = True) -> Any:
        """Return the value of a constant as a Python scalar or nested lists, or as an array if `as_list=False`."""
        stored = stored_value(self)
        if stored is None:
            raise InputError(f"tensor {self.name!r} is not a dense constant, so it has no value to read.")
        value = self.scope.index.weights.read(stored)
        return value.tolist() if as_list else value


class Node:
    """An operation in a graph. It wraps a `NodeProto`, and links to its input and output tensors and its subgraphs."""

    __slots__ = ("_domain", "_op_type", "inputs", "op", "outputs", "proto", "scope", "subgraphs")

    def __init__(self, proto: NodeProto, scope: Scope) -> None:
        self.proto = proto
        self.scope = scope
        self._read_op()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.subgraphs: list[Scope] = []

    def __repr__(self) -> str:
        """Describe the node for use in messages."""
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
        """The op's domain, empty for a standard op. Setting a domain that the model lacks imports it at version 1."""
        return self._domain

    @domain.setter
    def domain(self, domain: str) -> None:
        self.proto.domain = domain
        self._read_op()
        self.mark_edited()
        self.scope.index.import_domain(self._domain)

    def _read_op(self) -> None:
        self._op_type: str = self.proto.op_type
        self._domain: str = "" if (domain := self.proto.domain) == "ai.onnx" else domain
        self.op: str = f"{self._domain}::{self._op_type}" if self._domain else self._op_type
        """The op type, prefixed with `domain::` for a custom op, so that a custom `Add` never equals `"Add"`."""

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes as a mutable mapping of Python values, with strings decoded and tensors as arrays."""
        return Attributes(self, self.scope.index.weights)

    @property
    def data_format(self) -> str | None:
        """The `data_format` attribute, which nodes converted from TensorFlow may have."""
        return self.attribute("data_format")  # type: ignore[no-any-return]

    @data_format.setter
    def data_format(self, value: str) -> None:
        self.attrs["data_format"] = value

    def is_nhwc(self) -> bool:
        return self.data_format == "NHWC"

    def get_onnx_attrs(self) -> dict[str, AttributeProto]:
        """Return copies of the attributes: those that the op's schema declares, or all of them for a custom op."""
        schema, holder = self.schema, ModelProto()
        copies = holder.graph.node.add().attribute
        copies.extend(a for a in self.to_proto().attribute if schema is None or a.name in schema.attributes)
        for tensor, _ in protos.all_tensors(holder):
            self.scope.index.weights.fill(tensor)
        return {attribute.name: attribute for attribute in copies}

    def get_tensor_value(self, as_list: bool = True) -> Any:
        """Return the value of a Constant node."""
        return self.outputs[0].get_tensor_value(as_list)

    @property
    def schema(self) -> OpSchema | None:
        """The definition of the op at the model's opset, or None for a custom op."""
        return find_schema(self._op_type, self.scope.index.opset(self._domain), self._domain)

    def to_proto(self) -> NodeProto:
        """Return the node's `NodeProto` with its subgraphs up to date. It is a copy only if the node has subgraphs."""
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
        """Whether the node is still in the model: neither it nor a node that encloses it was removed."""
        return self in self.scope.nodes and (self.scope.owner is None or self.scope.owner.is_present)

    def holder_in(self, scope: Scope) -> Node:
        """Return the node of `scope` whose subgraphs contain this node, or this node itself if it is in `scope`."""
        return self if self.scope is scope or self.scope.owner is None else self.scope.owner.holder_in(scope)

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value, or `default`. A single string is decoded, and the rest is as onnx returns it."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        return default

    def subgraph(self, attribute: str) -> Scope:
        """Return the subgraph in the named attribute, such as `body` or `then_branch`."""
        return next(scope for scope in self.subgraphs if scope.attribute == attribute)

    def dependencies(self) -> list[Tensor]:
        """Return the tensors that the node needs to run: its inputs, and those its subgraphs read from outer scopes."""
        needed = [tensor for tensor in self.inputs if tensor.name]
        for scope in self.subgraphs:
            read = [tensor for node in scope.nodes for tensor in node.dependencies()] + scope.outputs
            needed += (tensor for tensor in dict.fromkeys(read) if tensor.scope is not scope)
        return needed


@dataclass(slots=True, eq=False)
class Port:
    """One entry in the input or output list of a graph or subgraph: a tensor and the `ValueInfoProto` declaring it.

    A *port* is separate from its tensor because a tensor can be listed more than once, for example as both an input and
    an output.
    """

    tensor: Tensor
    info: ValueInfoProto


class Scope:
    """The main graph or one subgraph, such as a Loop body or an If branch, with its nodes and tensors.

    A *scope* is also a namespace: its nodes can read its own tensors and those of the scopes that enclose it.
    """

    def __init__(self, index: Index, proto: GraphProto, owner: Node | None = None, attribute: str = "") -> None:
        self.index = index
        self.proto = proto
        self.owner = owner
        """The node that has this subgraph as an attribute. None for the main graph."""
        self.attribute = attribute
        """The name of that attribute."""
        self.tensors: dict[str, Tensor] = {}
        self.nodes: dict[Node, None] = {}
        self.stored: dict[Tensor, None] = {}
        """The tensors that have an initializer, as an ordered set."""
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
        """Look up a tensor by name in this scope, and then in the enclosing scopes."""
        scope: Scope | None = self
        while scope is not None:
            if (tensor := scope.tensors.get(name)) is not None:
                return tensor
            scope = scope.parent
        return None

    def enclosing(self) -> list[Scope]:
        """Return the scopes that enclose this one, from the inside out."""
        return [] if self.owner is None else [self.owner.scope, *self.owner.scope.enclosing()]

    def walk(self) -> Iterator[Scope]:
        """Yield this scope and all scopes nested in it, outer ones first."""
        yield self
        for node in [node for node in self.nodes if node.subgraphs]:
            for scope in node.subgraphs:
                yield from scope.walk()

    def sorted_nodes(self, wanted: Iterable[Node] | None = None) -> list[Node]:
        """Return the scope's nodes in topological order, or only the `wanted` nodes and those that they depend on."""
        return sort_topologically(self.nodes if wanted is None else wanted, self._producers)

    def _producers(self, node: Node) -> list[Node]:
        found = []
        for tensor in node.dependencies() if node.subgraphs else node.inputs:
            if tensor.producer is not None and tensor.scope is self:
                found.append(tensor.producer)
        return found

    def running_order(self) -> Iterator[Node]:
        """Yield all nodes in topological order, with the nodes of each subgraph just before the node that owns it."""
        for node in self.sorted_nodes():
            for inner in node.subgraphs:
                yield from inner.running_order()
            yield node

    def write_to(self, graph: GraphProto) -> None:
        """Overwrite a `GraphProto` with the content of the scope, with the nodes in topological order."""

        def named(info: ValueInfoProto, tensor: Tensor) -> ValueInfoProto:
            info.name = tensor.name
            return info

        for field in protos.GRAPH_CONTENTS:
            graph.ClearField(field)
        graph.node.extend(node.to_proto() for node in self.sorted_nodes())
        graph.initializer.extend(tensor.initializer for tensor in self.stored if tensor.initializer is not None)
        graph.sparse_initializer.extend(tensor.sparse for tensor in self.stored if tensor.sparse is not None)
        graph.input.extend(named(port.info, port.tensor) for port in self.input_ports)
        graph.output.extend(named(port.info, port.tensor) for port in self.output_ports)
        graph.value_info.extend(named(info, tensor) for tensor, info in self.value_info.items() if tensor.is_defined)

    def declared(self, tensor: Tensor) -> ValueInfoProto | None:
        """Return the `ValueInfoProto` that the model declares for a tensor. It is reliable only for an input."""
        if tensor.is_input or tensor.is_output:
            for port in (*self.input_ports, *self.output_ports):
                if port.tensor is tensor and port.info.HasField("type"):
                    return port.info
        return self.value_info.get(tensor)


class Observer(Protocol):
    """A listener that the index notifies of edits."""

    def node_changed(self, node: Node) -> None:
        """Called when a node is added, renamed or edited."""


class Index:
    """The linked, editable view of a model: its scopes, nodes and tensors, and the names in use.

    ONNX connects nodes only through tensor names. The *index* resolves those names once, so that each tensor links to
    its producer and its consumers. It wraps the model's own protobuf messages, so whatever a step does not touch is
    preserved. `build_index` creates an index, and `Graph.skeleton` turns it back into a `ModelProto`.
    """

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
        """The placeholder for every omitted optional input or output."""

    def nodes(self) -> list[Node]:
        """Return all nodes, including those in subgraphs."""
        return [node for scope in self.main.walk() for node in scope.nodes]

    def opset(self, domain: str) -> int:
        """Return the opset version that the model imports for a domain, or 0 if it does not import the domain."""
        names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
        version = 0
        for entry in self.model.opset_import:
            if entry.domain in names:
                version = entry.version
        return version

    def import_domain(self, domain: str) -> None:
        """Import a custom domain at version 1, unless the model already imports it."""
        if domain and not self.opset(domain):
            self.model.opset_import.add(domain=domain, version=1)

    def fresh_name(self, stem: str) -> str:
        """Reserve and return a tensor name that no scope uses: `stem`, with a number appended if that is taken."""
        name = stem
        while not name or name in self.names:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.names.add(name)
        return name

    def fresh_node_name(self, stem: str) -> str:
        """Reserve and return a name, based on `stem`, that no node or tensor uses."""
        while (name := self.fresh_name(stem)) in self.node_names:
            pass
        return name

    def local(self, scope: Scope, name: str) -> Tensor:
        """Return the scope's own tensor with this name, creating an undefined one if there is none."""
        tensor = scope.tensors.get(name)
        if tensor is None:
            tensor = scope.tensors[name] = Tensor(name, scope)
            self.names.add(name)
        return tensor


def constant_node_value(node: Node) -> TensorProto | None:
    """Return the value of a Constant node. None for any other node, and for a sparse constant."""
    is_constant = node.op == "Constant" and len(node.proto.attribute) == 1
    return constant_value(node.proto.attribute[0]) if is_constant else None


def stored_value(tensor: Tensor) -> TensorProto | None:
    """Return the `TensorProto` of a dense constant, from its initializer or its Constant node. None otherwise."""
    if tensor.producer is not None:
        return constant_node_value(tensor.producer)
    return None if tensor.is_fed else tensor.initializer


def stored_or_default_value(tensor: Tensor) -> TensorProto | None:
    """Return the `TensorProto` of a dense constant, or of a graph input's default value. None otherwise."""
    return stored_value(tensor) if tensor.initializer is None else tensor.initializer
