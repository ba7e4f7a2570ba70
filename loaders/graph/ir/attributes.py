"""Attributes and constants, to and from Python's values."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper
from onnx.defs import OpSchema

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.weights import WeightStore, decode_if_text

_NUMBER_TYPES: dict[int, type] = {
    AttributeProto.FLOAT: np.float64,
    AttributeProto.FLOATS: np.float64,
    AttributeProto.INT: np.int64,
    AttributeProto.INTS: np.int64,
}


_LITERAL_TYPES = {"value_float": TensorProto.FLOAT, "value_int": TensorProto.INT64, "value_string": TensorProto.STRING}


class AttributeOwner(Protocol):
    """What `Attributes` needs from a node."""

    proto: NodeProto

    @property
    def schema(self) -> OpSchema | None: ...

    def to_proto(self) -> NodeProto: ...

    def mark_edited(self) -> None: ...


class Attributes(MutableMapping[str, Any]):
    """A node's attributes as Python values. Changing this changes the node."""

    def __init__(self, node: AttributeOwner, weights: WeightStore) -> None:
        self._node = node
        self._weights = weights

    def __iter__(self) -> Iterator[str]:
        return iter([attribute.name for attribute in self._node.proto.attribute])

    def __len__(self) -> int:
        return len(self._node.proto.attribute)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getitem__(self, name: str) -> Any:
        position = self._position(name)
        return decode(self._node.to_proto().attribute[position], self._weights)

    def __setitem__(self, name: str, value: Any) -> None:
        node = self._node
        attribute = encode(name, value, self._weights, declared_type(node.schema, name))
        self._prepare(name, attribute)
        if name in self:
            node.proto.attribute[self._position(name)].CopyFrom(attribute)
        else:
            node.proto.attribute.append(attribute)

    def __delitem__(self, name: str) -> None:
        position = self._position(name)
        self._prepare(name)
        del self._node.proto.attribute[position]

    def _position(self, name: str) -> int:
        if name not in self:
            raise KeyError(name)
        return list(self).index(name)

    def _prepare(self, name: str, new: AttributeProto | None = None) -> None:
        holds_subgraph = any(attribute == name for attribute, _ in protos.subgraphs(self._node.proto))
        if holds_subgraph or (new and (new.HasField("g") or new.graphs)):
            raise InputError(
                f"cannot change the subgraph {name!r} of {self._node}. Edit its nodes, or make a new node."
            )
        self._node.mark_edited()


def declared_type(schema: OpSchema | None, name: str) -> int | None:
    """The type that a standard op gives one of its attributes."""
    formal: Any = schema.attributes.get(name) if schema is not None else None
    return None if formal is None else int(formal.type)


def decode(attribute: AttributeProto, weights: WeightStore) -> Any:
    """A number, a string, an array, a list of those, or else ONNX's own message."""

    def plain(item: Any) -> Any:
        if isinstance(item, TensorProto):
            return weights.read(item)
        return decode_if_text(item) if isinstance(item, bytes) else item

    value = helper.get_attribute_value(attribute)
    return [plain(item) for item in value] if isinstance(value, list) else plain(value)


def encode(name: str, value: Any, weights: WeightStore, kind: int | None = None) -> AttributeProto:
    """An attribute with this value. Where its type is known, numbers are converted to that, so 1 serves as 1.0."""
    if isinstance(value, AttributeProto):
        attribute = protos.clone(value)
        attribute.name = name
        return attribute
    try:
        if kind in _NUMBER_TYPES:
            value = _numbers(np.asarray(value), kind)
        elif isinstance(value, np.ndarray) or (isinstance(value, np.generic) and kind == AttributeProto.TENSOR):
            value = weights.make_tensor(as_array(value))
        elif kind is None and isinstance(value, list | tuple) and not value:
            kind = AttributeProto.INTS
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise InputError(f"the attribute {name!r} cannot take {value!r}: {one_line(error)}.") from error


def _numbers(array: Array, kind: int) -> Any:
    converted: Array = array.astype(_NUMBER_TYPES[kind])
    if converted.dtype.kind == "i" and not np.array_equal(converted, array):
        raise ValueError("it takes whole numbers")
    if kind in (AttributeProto.FLOATS, AttributeProto.INTS):
        return converted.ravel().tolist()
    if converted.size != 1:
        raise ValueError("it takes one number")
    return converted.item()


def as_array(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """A value as an array that ONNX can hold. Python's own numbers become `dtype`, if they can without loss."""
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return np.array(value, dtype=object)  # as objects, so that no trailing NUL is lost
    if dtype is None or isinstance(value, np.ndarray | np.generic):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    # A float may be rounded, but must not overflow.
    is_rounded = dtypes.is_float(dtype) and np.array_equal(np.isfinite(converted), np.isfinite(array))
    if not (is_rounded or np.array_equal(converted, array)):
        raise ValueError(f"its type is {dtype.name}, which cannot hold this value. A numpy array may change the type")
    return converted


def constant_value(attribute: AttributeProto) -> TensorProto | None:
    """The tensor that the one attribute of a Constant node stands for, or None if it is sparse."""
    if attribute.name == "value":
        return attribute.t
    dtype, value = _LITERAL_TYPES.get(attribute.name.removesuffix("s")), helper.get_attribute_value(attribute)
    if dtype is None:
        return None
    is_list = isinstance(value, list)
    return helper.make_tensor("", dtype, [len(value)] if is_list else [], value if is_list else [value])
