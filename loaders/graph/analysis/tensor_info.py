"""`TensorInfo`, the inferred type, shape and value of a tensor, and `NodeContext`, a node with its inputs' info."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

from onnx import TypeProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Shape, Symbols
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.protos import without_shapes


@dataclass(frozen=True, slots=True, eq=False)
class TensorInfo:
    """The inferred type, shape and value of a tensor. They hold for every input that the model can run on."""

    dtype: int = 0
    """The element type, or 0 if it is unknown or the value is a sequence, map or optional."""
    shape: Shape | None = None
    """None if not even the rank is known."""
    value: Array | None = None
    """The elements of a small tensor. If the tensor is not constant, this is an array of `Dim` objects."""
    constant: bool = False
    container: TypeProto | None = None
    """The type of a sequence, map or optional."""

    @classmethod
    def of(cls, value: Array) -> TensorInfo:
        """Return the info of a constant with this value."""
        return cls(dtypes.from_numpy(value.dtype), value.shape, value, constant=True)

    @classmethod
    def from_type(cls, proto: TypeProto, symbol: Callable[[str], Dim]) -> TensorInfo:
        """Convert a `TypeProto`. `symbol` maps the name of a dynamic dimension ("" if it has none) to a `Dim`."""
        kind = proto.WhichOneof("value")
        if kind != "tensor_type":
            return cls(container=proto if kind else None)
        tensor = proto.tensor_type
        dtype = tensor.elem_type if dtypes.is_known(tensor.elem_type) else 0
        if not tensor.HasField("shape"):
            return cls(dtype)
        dims = tensor.shape.dim
        sizes = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else symbol(d.dim_param) for d in dims)
        return cls(dtype, tuple(sizes))

    def to_type(self, name: Callable[[Dim], str] = str) -> TypeProto:
        """Convert to a `TypeProto`. `name` gives the `dim_param` of each symbolic dimension."""
        if self.container is not None:
            return self.container
        proto = TypeProto()
        if self.dtype:
            proto.tensor_type.elem_type = self.dtype
            if self.shape is not None:
                proto.tensor_type.shape.SetInParent()
                for dim in self.shape:
                    if isinstance(dim, int):
                        proto.tensor_type.shape.dim.add(dim_value=dim)
                    else:
                        proto.tensor_type.shape.dim.add(dim_param=name(dim))
        return proto

    def without_value(self) -> TensorInfo:
        return TensorInfo(self.dtype, self.shape, container=self.container)

    def type_alone(self) -> TensorInfo:
        """Return a copy with only the type: no shape and no value."""
        if self.container is None:
            return TensorInfo(self.dtype)
        return TensorInfo(container=without_shapes(self.container))

    @property
    def is_typed(self) -> bool:
        return bool(self.dtype) or self.container is not None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every dimension is a number, and otherwise None."""
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return cast("tuple[int, ...]", self.shape)

    @property
    def nbytes(self) -> int | None:
        shape = self.static_shape
        return dtypes.byte_size(self.dtype, shape) if shape is not None and self.dtype else None

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, and None for any other tensor."""
        return self.value.item() if self.constant and self.value is not None and self.value.size == 1 else None

    @property
    def elements(self) -> list[Dim] | None:
        """The values of a small integer tensor, flattened."""
        if self.value is None or not dtypes.is_integer(dtypes.to_numpy(self.dtype)):
            return None
        return cast("list[Dim]", self.value.ravel().tolist())


UNKNOWN = TensorInfo()


class NotKnownError(Exception):
    """A rule or kernel needs a type, shape or value that has not been inferred."""


@dataclass(frozen=True, slots=True)
class NodeContext:
    """A node with the tensor info of its inputs. Asking for an unknown shape or value raises `NotKnownError`."""

    node: Node
    inputs: list[TensorInfo]
    opset: int
    symbols: Symbols

    def has(self, position: int) -> bool:
        """Whether the node has an input at this position. An optional input may be omitted."""
        return position < len(self.inputs) and bool(self.node.inputs[position])

    def note_sizes(self, sizes: Iterable[Dim]) -> None:
        """Record that these dimensions are not negative, unless the node is in a subgraph, which may never run."""
        if self.node.scope.owner is None:
            self.symbols.note_sizes(sizes)

    def shape(self, position: int) -> Shape:
        if (shape := self.inputs[position].shape) is None:
            raise NotKnownError
        return shape

    def value(self, position: int) -> Array:
        """Return the value of an input that is a small constant."""
        info = self.inputs[position]
        if info.value is None or not info.constant:
            raise NotKnownError
        return info.value

    def dims(self, position: int, attribute: str = "") -> list[Dim]:
        """Return an integer list from an input, or from the `attribute` that older opsets use instead.

        The elements may be symbolic. The list is empty if the node has neither the input nor the attribute.
        """
        if not self.has(position):
            return list(self.node.attribute(attribute, []))
        elements = self.inputs[position].elements
        if elements is None:
            raise NotKnownError
        return elements

    def ints(self, position: int, attribute: str = "") -> list[int]:
        """Like `dims`, but raise `NotKnownError` if any element is symbolic."""
        dims = self.dims(position, attribute)
        if not all(isinstance(dim, int) for dim in dims):
            raise NotKnownError
        return cast("list[int]", dims)


def normal_axis(axis: int, rank: int) -> int:
    """Convert a possibly negative axis to one in `range(rank)`. Raises `ValueError` if it is out of range."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
