"""The index of a model: tensors that know their producer and readers, in scopes that know their parent.

Nodes and ports wrap the model's own messages, so that whatever a step does not touch survives. Change the
structure through `editing` alone, which keeps the links right.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.attributes import Attributes
from onnxchain.loaders.graph.weights import WeightStore

if TYPE_CHECKING:
    from onnxchain.loaders.graph.lending import Loan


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
        from onnxchain.loaders.graph.members import tensor_value

        return tensor_value(self, as_list)


class Node:
    """An operation in a graph."""

    __slots__ = ("domain", "inputs", "op_type", "outputs", "proto", "scope", "subgraphs")

    def __init__(self, proto: NodeProto, scope: Scope) -> None:
        self.proto = proto
        self.scope = scope
        self.op_type: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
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
        if loan := self.scope.index.loan:
            loan.enter(self)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The attributes as Python values, with strings decoded and tensors as arrays. They can be changed."""
        return Attributes(self)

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
        from onnxchain.loaders.graph.members import known_attributes

        return known_attributes(self)

    def get_tensor_value(self, as_list: bool = True) -> Any:
        """The value of a Constant node."""
        return self.outputs[0].get_tensor_value(as_list)

    @property
    def op(self) -> str:
        """The op type, qualified unless it is standard: another domain's `Add` is not `Add`."""
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type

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

    def declared(self, tensor: Tensor) -> ValueInfoProto | None:
        """What the model says of a tensor's type. Only for an input is that sure to be true."""
        if tensor.is_input or tensor.is_output:
            for port in (*self.input_ports, *self.output_ports):
                if port.tensor is tensor and port.info.HasField("type"):
                    return port.info
        return self.value_info.get(tensor)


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
        self._suffixes: dict[str, int] = {}
        self.main = Scope(self, model.graph)
        self.omitted = Tensor("", self.main)
        self._populate(self.main)

    def opset(self, domain: str) -> int:
        """The version of a domain that the model imports, or 0."""
        names = (domain or "ai.onnx", domain)
        return next((entry.version for entry in self.model.opset_import if entry.domain in names), 0)

    def fresh_name(self, stem: str) -> str:
        """A tensor name that no scope uses, as near to `stem` as can be."""
        name = stem
        while not name or name in self.names:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.names.add(name)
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
