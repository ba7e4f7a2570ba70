"""Finding the nodes that need float32 precision: weight-free computations of sizes, integers or angles."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value

SIZE_INPUTS = {("OneHot", 0), ("OneHot", 1), ("Range", 0), ("Range", 1), ("Range", 2), ("Resize", 1), ("Resize", 2)}
SIZE_INPUTS |= {("Upsample", 1), ("RoiAlign", 1)}
_ALWAYS_EXACT = ("Cos", "Equal", "Sin")
_EXACT_ON_INTEGERS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod")
_INDEX_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


def exact_nodes(analysis: Analysis, order: list[Node]) -> set[Node]:
    """Return the nodes that need the full precision of float32. `order` is the nodes in topological order."""
    from_weights = _computed_from_weights(analysis, order)
    from_integers = _computed_from_integers(analysis, order, from_weights)
    sinks = [
        node
        for node in order
        if node.op in _ALWAYS_EXACT or (node.op in _EXACT_ON_INTEGERS and not from_integers.isdisjoint(node.inputs))
    ]
    pending = [tensor for node in sinks for tensor in node.inputs]
    pending += (t for node in order for i, t in enumerate(node.inputs) if _determines_integers(analysis, node, i))
    exact: set[Node] = set()
    for tensor in pending:
        # The input of a subgraph comes from the node that holds it.
        producer = tensor.scope.owner if tensor.is_input else tensor.producer
        is_float = analysis[tensor].dtype in (TensorProto.FLOAT, TensorProto.DOUBLE)
        if producer is not None and producer not in exact and is_float and tensor not in from_weights:
            exact.add(producer)
            pending += producer.inputs[:1] if producer.op == "CastLike" else _read_by(producer)
    sinks = [n for n in sinks if any(t.producer in exact for t in n.inputs) or _equals_inexact_constant(analysis, n)]
    return exact.union(sinks)


def _computed_from_weights(analysis: Analysis, order: list[Node]) -> set[Tensor]:
    """Return the tensors that are computed from weights. Indices, such as the result of an ArgMax, do not count."""
    from_weights: set[Tensor] = set()
    looked_up: set[Tensor] = set()

    def is_weight(tensor: Tensor) -> bool:
        is_large = stored_value(tensor) is not None and (analysis[tensor].nbytes or 0) >= SMALL_CONSTANT_BYTES
        return tensor in looked_up or (is_large and analysis[tensor].dtype == TensorProto.FLOAT)

    for node in (node for node in order if node.op not in ("Shape", "Size")):
        sources = node.inputs[:1] if node.op == "CastLike" else _read_by(node)
        if node.op in DATA_MOVEMENT_KERNELS and any(map(is_weight, sources)) and from_weights.isdisjoint(sources):
            looked_up.update(node.outputs)  # the weight may be a lookup table of integers
        elif any(tensor in from_weights or is_weight(tensor) for tensor in sources):
            from_weights.update(node.outputs[:-1] if node.op in _INDEX_OPS else node.outputs)
            from_weights.update(tensor for scope in node.subgraphs for tensor in scope.inputs)
    return from_weights


def _computed_from_integers(analysis: Analysis, order: list[Node], from_weights: set[Tensor]) -> set[Tensor]:
    """Return the float32 tensors that are derived from a Cast of integers, and not from weights."""
    from_integers: set[Tensor] = set()
    for node in order:
        is_cast = node.op in ("Cast", "CastLike") and _is_integer(analysis, node.inputs[0])
        if is_cast or not from_integers.isdisjoint(node.inputs):
            from_integers.update(
                t for t in node.outputs if t not in from_weights and analysis[t].dtype == TensorProto.FLOAT
            )
    return from_integers


def _read_by(node: Node) -> list[Tensor]:
    """Return the tensors that a node depends on, including the outputs of its subgraphs."""
    return node.dependencies() + [tensor for scope in node.subgraphs for tensor in scope.outputs]


def _determines_integers(analysis: Analysis, node: Node, position: int) -> bool:
    """Whether a node's input is cast to an integer, or determines a size or a position."""
    if node.op in ("Cast", "CastLike"):
        return position == 0 and _is_integer(analysis, node.outputs[0])
    return (node.op, position) in SIZE_INPUTS


def _is_integer(analysis: Analysis, tensor: Tensor) -> bool:
    dtype = analysis[tensor].dtype
    return dtypes.is_known(dtype) and dtypes.is_integer(dtypes.to_numpy(dtype))


def _equals_inexact_constant(analysis: Analysis, node: Node) -> bool:
    """Whether the node is an Equal with a constant that float16 cannot represent exactly."""
    values = (analysis[t].value for t in node.inputs if node.op == "Equal" and analysis[t].dtype == TensorProto.FLOAT)
    with np.errstate(over="ignore"):
        return any(value is not None and (value.astype(np.float16) != value).any() for value in values)
