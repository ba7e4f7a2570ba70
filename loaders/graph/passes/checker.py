"""What ONNX's own checker says of a model. It takes a stub for a tensor that is held in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx import ModelProto, NodeProto, TensorProto, checker, helper, shape_inference

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis.shape_inference import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir.core import Scope
from onnxchain.loaders.graph.ir.schemas import find_schema
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes
from onnxchain.loaders.graph.weights.store import LARGE, TOKEN_PREFIX, point_to


def checker_complaint(graph: Graph) -> str | None:
    """The first breach of the standard in the model's structure."""
    try:
        checker.check_model(_checkable(graph))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def type_conflict(graph: Graph) -> str | None:
    """The first place where types or shapes do not fit together."""
    model = _checkable(graph)
    _cut_unknown_ops(model, graph)
    try:
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        first = str(error).strip().splitlines()[0]
        return first.removeprefix("[ShapeInferenceError] ").removeprefix("Inference error(s): ")
    return None


def new_type_conflict(before: Graph, after: Graph) -> str | None:
    """That of a changed model, if the model had none before."""
    conflict = type_conflict(after)
    return conflict if conflict and not type_conflict(before) else None


def _checkable(graph: Graph) -> ModelProto:
    model = graph.skeleton()
    for tensor, holder in protos.all_tensors(model):
        if graph.weights.is_absent(tensor):
            point_to(tensor, TOKEN_PREFIX)
        elif (weight := graph.weights.find(tensor)) and (
            weight.span.length < LARGE or not protos.may_be_external(tensor, holder)
        ):
            graph.weights.fill(tensor)
    return model


def _cut_unknown_ops(model: ModelProto, graph: Graph) -> None:
    """ONNX reports nothing after the first op that it does not know. So what such ops make becomes inputs."""
    opsets, local = graph.opsets, {(function.domain, function.name) for function in model.functions}

    def is_unknown(node: NodeProto) -> bool:
        kind = (node.domain, node.op_type)
        return kind not in local and find_schema(node.op_type, opsets.get(node.domain, 0), node.domain) is None

    if not any(map(is_unknown, protos.walk_nodes(model.graph.node))):
        return
    analysis, tensors = Analysis(graph), graph.index.main.tensors
    untyped: set[str] = set()
    dropped = []
    for position, node in enumerate(model.graph.node):
        within = list(protos.walk_nodes([node]))
        if any(is_unknown(inner) or not untyped.isdisjoint(inner.input) for inner in within):
            dropped.append(position)
            for name in filter(None, node.output):
                if (fact := analysis[tensors[name]]).is_typed:
                    model.graph.input.add(name=name, type=fact.to_type())
                else:
                    untyped.add(name)
    for position in reversed(dropped):
        del model.graph.node[position]


def require_sound(graph: Graph) -> None:
    """Raise for the first fault, if there is one."""
    for fault in faults(graph):
        raise InputError(fault)


def faults(graph: Graph) -> Iterator[str]:
    """Tensors that are defined twice or never, cycles, and data that does not fit its shape."""
    for name in dict.fromkeys(graph.index.defined_twice):
        yield f"tensor {name!r} is defined twice."
    for scope in graph.index.main.walk():
        yield from _undefined(scope)
        try:
            sorted_nodes(scope)
        except InputError as cycle:
            yield str(cycle)
        stored = [(tensor.name, tensor.initializer) for tensor in scope.stored]
        stored += [(n.outputs[0].name, n.attribute("value")) for n in scope.nodes if n.op == "Constant" and n.outputs]
        for name, tensor in stored:
            if isinstance(tensor, TensorProto) and (misfit := _misfit(graph, tensor)):
                yield f"tensor {name!r} {misfit}."


def _undefined(scope: Scope) -> Iterator[str]:
    for tensor in scope.tensors.values():
        if tensor.is_used and not tensor.is_defined:
            use = f"is read by {next(iter(tensor.readers))}" if tensor.readers else "is an output"
            yield f"tensor {tensor.name!r} {use}, but no input, initializer or node defines it."


def _misfit(graph: Graph, tensor: TensorProto) -> str | None:
    dtype, shape = tensor.data_type, list(tensor.dims)
    if not dtypes.is_known(dtype):
        return f"has the element type {dtype}, which the installed onnx does not know"
    if min(shape, default=0) < 0:
        return f"has the shape {shape}"
    if graph.weights.is_absent(tensor):
        return None
    weight = graph.weights.find(tensor)
    if weight or tensor.HasField("raw_data"):
        unit, held, needed = "bytes", len(weight.span if weight else tensor.raw_data), dtypes.byte_size(dtype, shape)
    elif dtypes.bits(dtype) >= 8:
        parts = 2 if dtypes.to_numpy(dtype).kind == "c" else 1
        unit, held, needed = "values", len(getattr(tensor, helper.tensor_dtype_to_field(dtype))), math.prod(shape)
        needed *= parts
    else:
        return None
    return None if held == needed else f"holds {held:,} {unit}, but {dtypes.name_of(dtype)}{shape} takes {needed:,}"
