"""Walks over ONNX's messages, and small questions about them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

_M = TypeVar("_M", bound=Message)


def clone(message: _M) -> _M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """The graphs that a node holds, each with its attribute's name."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from ((attribute.name, graph) for graph in attribute.graphs)


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for _, graph in subgraphs(node):
            yield from walk_nodes(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node, in subgraphs and local functions too."""
    yield from walk_nodes(model.graph.node)
    for function in model.functions:
        yield from walk_nodes(function.node)


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, NodeProto | GraphProto | None]]:
    """Every stored tensor, with the graph or node that holds it, or None for a part of a sparse tensor."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _node_tensors(function.node)


def _graph_tensors(graph: GraphProto) -> Iterator[tuple[TensorProto, NodeProto | GraphProto | None]]:
    for tensor in graph.initializer:
        yield tensor, graph
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, None), (sparse.indices, None))
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[tuple[TensorProto, NodeProto | GraphProto | None]]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type in _WITHOUT_TENSORS:
                continue
            if attribute.HasField("t"):
                yield attribute.t, node
            elif attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)
            elif attribute.HasField("sparse_tensor"):
                yield from ((attribute.sparse_tensor.values, None), (attribute.sparse_tensor.indices, None))
            else:
                yield from ((tensor, node) for tensor in attribute.tensors)
                for graph in attribute.graphs:
                    yield from _graph_tensors(graph)


_WITHOUT_TENSORS = frozenset({AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING})


def declared_shape(info: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    """A tensor's shape as the model states it: a size, a name or None for each axis, or None if it states none."""
    tensor_type = info.type.tensor_type
    if not tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor_type.shape.dim
    )


def may_be_external(tensor: TensorProto, holder: NodeProto | GraphProto | None) -> bool:
    """Whether backends accept a tensor as external data.

    They look for it behind initializers and Constant nodes only, and their shape inference cannot read it. So a
    short list of numbers, which may be a shape, axes or scales, has to stay in the model.
    """
    if holder is None or (isinstance(holder, NodeProto) and holder.op_type != "Constant"):
        return False
    is_short_list = len(tensor.dims) <= 1 and all(size <= 65536 for size in tensor.dims)
    return not (is_short_list and tensor.data_type == TensorProto.INT64)


def without_shapes(kind: TypeProto) -> TypeProto:
    """The same type with no shape stated, at any depth."""
    result = inner = clone(kind)
    while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        inner = inner.map_type.value_type if field == "map_type" else getattr(inner, str(field)).elem_type
    if field == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result


def set_shape(info: ValueInfoProto, sizes: Iterable[int | str | None]) -> None:
    """State a tensor's shape. None and -1 are dynamic sizes without a name, and digits are a number."""
    shape, sizes = info.type.tensor_type.shape, list(sizes)
    shape.SetInParent()
    if len(shape.dim) != len(sizes):
        del shape.dim[:]
    for axis, given in enumerate(sizes):
        dim = shape.dim[axis] if axis < len(shape.dim) else shape.dim.add()
        dim.ClearField("value")
        if isinstance(given, str) and not given.removeprefix("-").isdecimal():
            dim.dim_param = given
        elif given is not None and int(given) >= 0:
            dim.dim_value = int(given)
