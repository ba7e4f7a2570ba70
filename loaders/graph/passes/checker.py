"""What ONNX's own checker says of a model. It takes a stub for a tensor that is held in memory."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, checker, shape_inference

from onnxchain.errors import one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import find_schema
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, TOKEN_PREFIX, set_external_data


def checker_error(graph: Graph) -> str | None:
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
            set_external_data(tensor, TOKEN_PREFIX)
        elif (weight := graph.weights.find(tensor)) and (
            weight.span.length < LARGE_TENSOR_BYTES or not protos.may_be_external(tensor, holder)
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
    analysis, tensors = Analysis(graph.index), graph.index.main.tensors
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
