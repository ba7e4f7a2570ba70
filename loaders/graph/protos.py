"""Traversing ONNX's protobuf messages, and reading and setting the types and shapes that they declare."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
)
from onnx.helper import make_graph, make_opsetid

from onnxchain.loaders.graph import dtypes

Holder: TypeAlias = NodeProto | GraphProto | None
"""The graph or node that stores a tensor, as `all_tensors` reports it."""
GRAPH_CONTENTS = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")
"""The fields of a `GraphProto` that hold its nodes and tensors."""
_M = TypeVar("_M", bound=Message)


def clone(message: _M) -> _M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def opsets(model: ModelProto) -> dict[str, int]:
    """Return the opset version of each domain that a model imports. The standard domain is `""`."""
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def subgraphs(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """Yield the attribute name and the graph for each subgraph of a node."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from ((attribute.name, graph) for graph in attribute.graphs)


def walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes and, recursively, the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for _, graph in subgraphs(node) if node.attribute else ():
            yield from walk_nodes(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield every node of a model, including those in subgraphs and local functions."""
    yield from walk_nodes(model.graph.node)
    for function in model.functions:
        yield from walk_nodes(function.node)


def all_tensors(model: ModelProto) -> Iterator[tuple[TensorProto, Holder]]:
    """Yield every stored tensor of a model with its holder: the graph or node that stores it.

    The holder is None where a tensor is never a stub: in a sparse tensor, in a training graph, or as the default of a
    function's attribute.
    """
    yield from graph_tensors(model.graph)
    for function in model.functions:
        yield from _node_tensors(function.node)
        yield from ((tensor, None) for tensor, _ in _attribute_tensors(function.attribute_proto, None))
    for graph in (graph for info in model.training_info for graph in (info.initialization, info.algorithm)):
        yield from ((tensor, None) for tensor, _ in graph_tensors(graph))


def graph_tensors(graph: GraphProto) -> Iterator[tuple[TensorProto, Holder]]:
    """Yield the stored tensors of a graph and of its subgraphs, each with its holder."""
    for tensor in graph.initializer:
        yield tensor, graph
    yield from _sparse_parts(graph.sparse_initializer)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[tuple[TensorProto, Holder]]:
    for node in nodes:
        if attributes := node.attribute:
            yield from _attribute_tensors(attributes, node)


def _attribute_tensors(attributes: Iterable[AttributeProto], holder: Holder) -> Iterator[tuple[TensorProto, Holder]]:
    for attribute in attributes:
        if attribute.type in _WITHOUT_TENSORS:
            continue
        if attribute.HasField("t"):
            yield attribute.t, holder
        elif attribute.HasField("g"):
            yield from graph_tensors(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            yield from _sparse_parts([attribute.sparse_tensor])
        else:
            yield from ((tensor, holder) for tensor in attribute.tensors)
            yield from _sparse_parts(attribute.sparse_tensors)
            for graph in attribute.graphs:
                yield from graph_tensors(graph)


def _sparse_parts(tensors: Iterable[SparseTensorProto]) -> Iterator[tuple[TensorProto, None]]:
    return ((part, None) for sparse in tensors for part in (sparse.values, sparse.indices))


_WITHOUT_TENSORS = frozenset({AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING})


def declared_shape(info: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    """Return the declared shape of a tensor, with a size, a name or None for each axis. None if it declares none."""
    tensor_type = info.type.tensor_type
    if not tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor_type.shape.dim
    )


def is_container(info: ValueInfoProto) -> bool:
    """Whether a declaration gives a type other than a dense tensor, such as a sequence."""
    return info.type.WhichOneof("value") not in ("tensor_type", None)


def type_name(kind: TypeProto) -> str:
    """Format a type without its shape, as in `float32` or `sequence of int64`."""
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return f"{field.removesuffix('_type')} of {type_name(getattr(kind, field).elem_type)}"
    if field == "map_type":
        return f"map from {dtypes.name_of(kind.map_type.key_type)} to {type_name(kind.map_type.value_type)}"
    return dtypes.name_of(kind.tensor_type.elem_type)


def type_text(info: ValueInfoProto) -> str:
    """Format a declared type with its shape, as in `float32[batch, 8]`."""
    return type_name(info.type) + dtypes.shape_text(declared_shape(info))


def may_be_external(tensor: TensorProto, holder: Holder) -> bool:
    """Whether backends accept a tensor as external data.

    Backends support external data only for initializers and Constant nodes, and their shape inference cannot read it.
    So a short list of integers, which may be a shape or axes, has to stay in the model.
    """
    if holder is None or (isinstance(holder, NodeProto) and holder.op_type != "Constant"):
        return False
    is_short_list = len(tensor.dims) <= 1 and all(size <= 65536 for size in tensor.dims)
    return not (is_short_list and tensor.data_type in (TensorProto.INT32, TensorProto.INT64))


def without_shapes(kind: TypeProto) -> TypeProto:
    """Return a copy of a type without its tensor shape, even if that is nested in a sequence, optional or map."""
    result = inner = clone(kind)
    while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        inner = inner.map_type.value_type if field == "map_type" else getattr(inner, str(field)).elem_type
    if field == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result


def set_shape(info: ValueInfoProto, sizes: Iterable[int | str | None]) -> None:
    """Declare a tensor's shape. None and -1 are unnamed dynamic dimensions, and a string of digits is a number."""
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


def single_node_model(
    node: NodeProto, opsets: Mapping[str, int], inputs: Iterable[ValueInfoProto] = (), ir_version: int = 10
) -> ModelProto:
    """Wrap a node in a model whose outputs are the node's, without types."""
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    imports = [make_opsetid(*item) for item in opsets.items()]
    graph = make_graph([node], "node", list(inputs), outputs)
    return ModelProto(ir_version=max(ir_version, 4), graph=graph, opset_import=imports)


MAX_LENGTH = "onnxchain.max_length"
LINK_DOMAIN = "onnxchain"
"""The domain of the nodes that link a decoder to its encoder. See `passes.parts`."""


def without_links(model: ModelProto) -> ModelProto:
    """Turn the links of a model into Identity nodes, in place, and return it."""
    for entry in [entry for entry in model.opset_import if entry.domain == LINK_DOMAIN]:
        links = [node for node in model.graph.node if (node.domain, node.op_type) == (LINK_DOMAIN, "Link")]
        for node in links:
            node.CopyFrom(NodeProto(op_type="Identity", name=node.name, input=node.input, output=node.output))
        if not any(node.domain == LINK_DOMAIN for node in all_nodes(model)):
            model.opset_import.remove(entry)
    return model


def stated_length(model: ModelProto) -> int:
    """Return the most tokens that a decoder takes, as `Fuse` has noted it in the metadata."""
    stated = (int(e.value) for e in model.metadata_props if e.key == MAX_LENGTH and e.value.isdecimal())
    return min(stated, default=sys.maxsize)


def update_metadata(model: ModelProto, entries: Mapping[str, object]) -> None:
    """Set some entries of a model's metadata, and keep the others. None removes one."""
    merged = {**{entry.key: entry.value for entry in model.metadata_props}, **entries}
    helper.set_model_props(model, {key: str(value) for key, value in merged.items() if value is not None})
