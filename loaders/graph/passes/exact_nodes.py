"""Finding the nodes that no step may round: those that compute sizes, integers or angles."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_value

SIZE_INPUTS = {("OneHot", 0), ("OneHot", 1), ("Range", 0), ("Range", 1), ("Range", 2), ("Resize", 1), ("Resize", 2)}
SIZE_INPUTS |= {("Upsample", 1), ("RoiAlign", 1)}
_PERIODIC = ("Cos", "Sin", "Tan")
_ALWAYS_EXACT = (*_PERIODIC, "Equal")
_MAKES_A_PHASE = op_traits.SELECTIONS | {"Cast", "Concat", "CumSum", "Div", "Mod", "Mul", "Resize"}
_MAX_COORDINATES = 4
"""A matrix that takes so few values is a table of frequencies, and no learnt layer."""
_EXACT_ON_INTEGERS = op_traits.ORDERINGS | {"Mod"}
_INDEX_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


def exact_nodes(analysis: Analysis, order: list[Node]) -> set[Node]:
    """Return the nodes that need the full precision of float32. `order` is the nodes in topological order."""
    from_weights = _computed_from_weights(analysis, order)
    from_integers = _computed_from_integers(analysis, order, from_weights)
    on_integers = {node for node in order if node.op in _EXACT_ON_INTEGERS and from_integers.intersection(node.inputs)}
    sinks = [node for node in order if node.op in _ALWAYS_EXACT or node in on_integers]
    pending = [tensor for node in sinks for tensor in node.inputs]
    pending += (t for node in order for i, t in enumerate(node.inputs) if _determines_integers(analysis, node, i))
    exact: set[Node] = set()
    for tensor in pending:
        # The input of a subgraph comes from the node that holds it.
        producer = tensor.scope.owner if tensor.is_input else tensor.producer
        is_float = analysis[tensor].dtype in (TensorProto.FLOAT, TensorProto.DOUBLE)
        if producer is not None and producer not in exact and is_float and tensor not in from_weights:
            exact.add(producer)
            pending += _read_by(producer)
    phases = [node.inputs[0] for node in order if node.op in _PERIODIC]
    for tensor in phases:  # even where a layer has predicted a frequency, its product with the time is large
        node = tensor.producer
        is_offset = node and node.op in ("Add", "Sub") and any(analysis[t].constant for t in node.inputs)
        if node and node not in exact and (node.op in _MAKES_A_PHASE or is_offset) and tensor in from_weights:
            exact.add(node)
            phases += node.inputs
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
        sources = _read_by(node)
        if node.op in DATA_MOVEMENT_KERNELS and any(map(is_weight, sources)) and from_weights.isdisjoint(sources):
            looked_up.update(node.outputs)  # the weight may be a lookup table of integers
        elif not from_weights.isdisjoint(sources) or (any(map(is_weight, sources)) and _mixes_values(analysis, node)):
            from_weights.update(node.outputs[:-1] if node.op in _INDEX_OPS else node.outputs)
            from_weights.update(tensor for scope in node.subgraphs for tensor in scope.inputs)
    return from_weights


def _mixes_values(analysis: Analysis, node: Node) -> bool:
    """Whether a node with a large constant is a layer. Scaling by a table, or an outer product with one, is not."""
    if node.op in ("Gemm", "MatMul") and not node.attribute("transA"):
        shapes = analysis[node.inputs[0]].shape or (None,), analysis[node.inputs[1]].shape or (None,)
        widths = shapes[0][-1], shapes[1][-1 if node.attribute("transB") or len(shapes[1]) < 2 else -2]
        return not any(isinstance(width, int) and width <= _MAX_COORDINATES for width in widths)
    if node.op == "Einsum":
        operands, _, result = node.attribute("equation").partition("->")
        return not set(filter(str.isalpha, operands)) <= set(result)
    return node.op not in op_traits.ELEMENTWISE


def _computed_from_integers(analysis: Analysis, order: list[Node], from_weights: set[Tensor]) -> set[Tensor]:
    """Return the float32 tensors that are derived from a Cast of integers, and not from weights."""
    from_integers: set[Tensor] = set()
    for node in order:
        is_cast = node.op in ("Cast", "CastLike") and _is_integer(analysis, node.inputs[0])
        if is_cast or not from_integers.isdisjoint(node.inputs):
            floats = (tensor for tensor in node.outputs if analysis[tensor].dtype == TensorProto.FLOAT)
            from_integers.update(tensor for tensor in floats if tensor not in from_weights)
    return from_integers


def _read_by(node: Node) -> list[Tensor]:
    """Return the tensors whose values a node depends on, including the outputs of its subgraphs."""
    inputs = node.inputs[:1] if node.op == "CastLike" else node.dependencies()
    return inputs + [tensor for scope in node.subgraphs for tensor in scope.outputs]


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
