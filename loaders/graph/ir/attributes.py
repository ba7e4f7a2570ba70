"""Converting node attributes and constants to and from Python values."""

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
    """The members of a node that `Attributes` uses."""

    proto: NodeProto

    @property
    def schema(self) -> OpSchema | None: ...

    def to_proto(self) -> NodeProto: ...

    def mark_edited(self) -> None: ...


class Attributes(MutableMapping[str, Any]):
    """A node's attributes as a mapping of Python values. Changing the mapping changes the node."""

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
        self._begin_edit(name, attribute)
        if name in self:
            node.proto.attribute[self._position(name)].CopyFrom(attribute)
        else:
            node.proto.attribute.append(attribute)

    def __delitem__(self, name: str) -> None:
        position = self._position(name)
        self._begin_edit(name)
        del self._node.proto.attribute[position]

    def _position(self, name: str) -> int:
        if name not in self:
            raise KeyError(name)
        return list(self).index(name)

    def _begin_edit(self, name: str, new: AttributeProto | None = None) -> None:
        """Mark the node as edited. Raise if the old or the new value of the attribute is a subgraph."""
        holds_subgraph = any(attribute == name for attribute, _ in protos.subgraphs(self._node.proto))
        if holds_subgraph or (new and (new.HasField("g") or new.graphs)):
            raise InputError(f"cannot change the subgraph {name!r} of {self._node}. Edit its nodes, or make a new one.")
        self._node.mark_edited()


def declared_type(schema: OpSchema | None, name: str) -> int | None:
    """Return the type that an op's schema declares for an attribute, or None if it declares none."""
    formal: Any = schema.attributes.get(name) if schema is not None else None
    return None if formal is None else int(formal.type)


def decode(attribute: AttributeProto, weights: WeightStore) -> Any:
    """Return an attribute's value as a number, a string, an array or a list of those, or else as an ONNX message."""

    def to_python(item: Any) -> Any:
        if isinstance(item, TensorProto):
            return weights.read(item)
        return decode_if_text(item) if isinstance(item, bytes) else item

    value = helper.get_attribute_value(attribute)
    return [to_python(item) for item in value] if isinstance(value, list) else to_python(value)


def encode(name: str, value: Any, weights: WeightStore, kind: int | None = None) -> AttributeProto:
    """Build an attribute from a Python value. Numbers are converted to the type `kind`, so 1 is accepted for 1.0."""
    if isinstance(value, AttributeProto):
        attribute = protos.clone(value)
        attribute.name = name
        return attribute
    try:
        if kind in _NUMBER_TYPES:
            value = _convert_numbers(np.asarray(value), kind)
        elif isinstance(value, np.ndarray) or (isinstance(value, np.generic) and kind == AttributeProto.TENSOR):
            value = weights.make_tensor(as_array(value))
        elif kind is None and isinstance(value, list | tuple) and not value:
            kind = AttributeProto.INTS
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise InputError(f"the attribute {name!r} cannot take {value!r}: {one_line(error)}.") from error


def _convert_numbers(array: Array, kind: int) -> Any:
    converted: Array = array.astype(_NUMBER_TYPES[kind])
    if converted.dtype.kind == "i" and not np.array_equal(converted, array):
        raise ValueError("it takes whole numbers")
    if kind in (AttributeProto.FLOATS, AttributeProto.INTS):
        return converted.ravel().tolist()
    if converted.size != 1:
        raise ValueError("it takes one number")
    return converted.item()


def as_array(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """Convert a value to an array that ONNX can store.

    Python numbers are converted to `dtype`, if given. Floats may be rounded, and any other loss raises `ValueError`.
    """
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
    """Return the tensor that the single attribute of a Constant node describes, or None if it is sparse."""
    if attribute.name == "value":
        return attribute.t
    if (dtype := _LITERAL_TYPES.get(attribute.name.removesuffix("s"))) is None:
        return None
    value = helper.get_attribute_value(attribute)
    is_list = isinstance(value, list)
    return helper.make_tensor("", dtype, [len(value)] if is_list else [], value if is_list else [value])
