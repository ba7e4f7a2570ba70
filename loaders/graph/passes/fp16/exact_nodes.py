"""The side computations, in which no weight takes part, that end in a size, an integer or an angle."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value

SIZE_INPUTS = {("OneHot", 0), ("OneHot", 1), ("Range", 0), ("Range", 1), ("Range", 2), ("Resize", 1), ("Resize", 2)}
SIZE_INPUTS |= {("Upsample", 1), ("RoiAlign", 1)}
_ALWAYS_EXACT = ("Cos", "Equal", "Sin")
_EXACT_ON_COUNTS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod")
_FIND_PLACES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


def exact_nodes(analysis: Analysis, order: list[Node]) -> set[Node]:
    """The nodes that need every digit of float32. `order` is the running order."""
    weighty = _weighty(analysis, order)
    counts = _counts(analysis, order, weighty)
    ends = [
        node
        for node in order
        if node.op in _ALWAYS_EXACT or (node.op in _EXACT_ON_COUNTS and not counts.isdisjoint(node.inputs))
    ]
    pending = [tensor for node in ends for tensor in node.inputs]
    pending += (t for node in order for i, t in enumerate(node.inputs) if _sets_whole_numbers(analysis, node, i))
    exact: set[Node] = set()
    for tensor in pending:
        # The input of a subgraph comes from the node that holds it.
        maker = tensor.scope.owner if tensor.is_input else tensor.producer
        is_float = analysis[tensor].dtype in (TensorProto.FLOAT, TensorProto.DOUBLE)
        if maker is not None and maker not in exact and is_float and tensor not in weighty:
            exact.add(maker)
            pending += maker.inputs[:1] if maker.op == "CastLike" else _read_by(maker)
    ends = [n for n in ends if any(t.producer in exact for t in n.inputs) or _equals_a_fine_number(analysis, n)]
    return exact.union(ends)


def _weighty(analysis: Analysis, order: list[Node]) -> set[Tensor]:
    """The tensors that are computed from weights. A place that was found among such values is a new start."""
    weighty: set[Tensor] = set()
    looked_up: set[Tensor] = set()

    def is_weight(tensor: Tensor) -> bool:
        is_large = stored_value(tensor) is not None and (analysis[tensor].nbytes or 0) >= SMALL_CONSTANT_BYTES
        return tensor in looked_up or (is_large and analysis[tensor].dtype == TensorProto.FLOAT)

    for node in (node for node in order if node.op not in ("Shape", "Size")):
        sources = node.inputs[:1] if node.op == "CastLike" else _read_by(node)
        if node.op in DATA_MOVEMENT_KERNELS and any(map(is_weight, sources)) and weighty.isdisjoint(sources):
            looked_up.update(node.outputs)  # it may be a table of whole numbers
        elif any(tensor in weighty or is_weight(tensor) for tensor in sources):
            weighty.update(node.outputs[:-1] if node.op in _FIND_PLACES else node.outputs)
            weighty.update(tensor for scope in node.subgraphs for tensor in scope.inputs)
    return weighty


def _counts(analysis: Analysis, order: list[Node], weighty: set[Tensor]) -> set[Tensor]:
    """The tensors that follow from integers which were cast."""
    counts: set[Tensor] = set()
    for node in order:
        is_cast = node.op in ("Cast", "CastLike") and _is_integer(analysis, node.inputs[0])
        if is_cast or not counts.isdisjoint(node.inputs):
            counts.update(t for t in node.outputs if t not in weighty and analysis[t].dtype == TensorProto.FLOAT)
    return counts


def _read_by(node: Node) -> list[Tensor]:
    return node.dependencies() + [tensor for scope in node.subgraphs for tensor in scope.outputs]


def _sets_whole_numbers(analysis: Analysis, node: Node, position: int) -> bool:
    if node.op in ("Cast", "CastLike"):
        return position == 0 and _is_integer(analysis, node.outputs[0])
    return (node.op, position) in SIZE_INPUTS


def _is_integer(analysis: Analysis, tensor: Tensor) -> bool:
    dtype = analysis[tensor].dtype
    return dtypes.is_known(dtype) and dtypes.is_integer(dtypes.to_numpy(dtype))


def _equals_a_fine_number(analysis: Analysis, node: Node) -> bool:
    values = (analysis[t].value for t in node.inputs if node.op == "Equal" and analysis[t].dtype == TensorProto.FLOAT)
    with np.errstate(over="ignore"):
        return any(value is not None and (value.astype(np.float16) != value).any() for value in values)
