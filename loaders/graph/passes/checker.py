"""Validation with ONNX's checker and strict shape inference, without loading large weights."""

from __future__ import annotations

from onnx import ModelProto, checker, shape_inference

from onnxchain.errors import one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import find_schema
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, TOKEN_PREFIX, set_external_data


def checker_error(graph: Graph) -> str | None:
    """Return the first structural error that `onnx.checker` finds, or None."""
    try:
        checker.check_model(_with_runtime_domain(checkable(graph)))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def type_conflict(graph: Graph) -> str | None:
    """Return the first type or shape mismatch that ONNX's strict shape inference finds, or None."""
    return conflict_in(checkable(graph), graph)


def conflict_in(model: ModelProto, graph: Graph) -> str | None:
    """Like `type_conflict`, for the `checkable` model of a graph, which is modified."""
    _cut_unknown_ops(model, graph)
    try:
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        first = str(error).strip().splitlines()[0]
        return first.removeprefix("[ShapeInferenceError] ").removeprefix("Inference error(s): ")
    return None


def checkable(graph: Graph) -> ModelProto:
    """Return the model with stubs for its large weights. ONNX's checker takes a stub for a tensor held in memory."""
    model = graph.skeleton()
    for tensor, holder in protos.all_tensors(model):
        if graph.weights.is_absent(tensor):
            set_external_data(tensor, TOKEN_PREFIX)
        elif weight := graph.weights.find(tensor):
            is_small = weight.span.length < LARGE_TENSOR_BYTES
            if is_small or not protos.may_be_external(tensor, holder):
                graph.weights.fill(tensor)
    return model


def _with_runtime_domain(model: ModelProto) -> ModelProto:
    """Move the one op that ONNX Runtime has added to the standard domain into its own, where ONNX does not look."""
    for node in protos.all_nodes(model):
        if node.op_type == "SimplifiedLayerNormalization" and not node.domain:
            node.domain = "com.microsoft"
            if node.domain not in protos.opsets(model):
                model.opset_import.add(domain=node.domain, version=1)
    return model


def _cut_unknown_ops(model: ModelProto, graph: Graph) -> None:
    """Remove the nodes whose op ONNX does not know, and turn their outputs into graph inputs.

    ONNX would otherwise report no error after the first unknown op.
    """
    opsets = graph.opsets
    local = {(function.domain, function.name) for function in model.functions}

    kinds = {(node.domain, node.op_type) for node in graph.nodes()} - local
    if not (unknown := {(domain, op) for domain, op in kinds if not find_schema(op, opsets.get(domain, 0), domain)}):
        return
    analysis, tensors = Analysis(graph.index), graph.index.main.tensors
    untyped: set[str] = set()
    dropped = []
    for position, node in enumerate(model.graph.node):
        if any((n.domain, n.op_type) in unknown or not untyped.isdisjoint(n.input) for n in protos.walk_nodes([node])):
            dropped.append(position)
            for name in filter(None, node.output):
                if (info := analysis[tensors[name]]).is_typed:
                    model.graph.input.add(name=name, type=info.to_type())
                else:
                    untyped.add(name)
    for position in reversed(dropped):
        del model.graph.node[position]
