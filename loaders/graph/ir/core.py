"""What the index is made of: tensors that know their producer and readers, in scopes that know their parent.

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
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from onnxchain.loaders.graph.ir.attributes import Attributes

if TYPE_CHECKING:
    from onnxchain.loaders.graph.ir.builder import Index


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
        if loan := self.scope.index.loan:
            loan.enter(self)

    @property
    def op_type(self) -> str:
        return self._op_type

    @op_type.setter
    def op_type(self, op_type: str) -> None:
        self.proto.op_type, self.scope.index.edited = op_type, True
        self._read_op()

    @property
    def domain(self) -> str:
        """Empty for a standard op. One that the model does not import yet gets version 1."""
        return self._domain

    @domain.setter
    def domain(self, domain: str) -> None:
        self.proto.domain, self.scope.index.edited = domain, True
        self._read_op()
        self.scope.index.import_domain(self._domain)

    def _read_op(self) -> None:
        self._op_type: str = self.proto.op_type
        self._domain: str = "" if self.proto.domain == "ai.onnx" else self.proto.domain
        self.op: str = f"{self._domain}::{self._op_type}" if self._domain else self._op_type
        """The op type, qualified unless it is standard: another domain's `Add` is not `Add`."""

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

    def declared(self, tensor: Tensor) -> ValueInfoProto | None:
        """What the model says of a tensor's type. Only for an input is that sure to be true."""
        if tensor.is_input or tensor.is_output:
            for port in (*self.input_ports, *self.output_ports):
                if port.tensor is tensor and port.info.HasField("type"):
                    return port.info
        return self.value_info.get(tensor)
