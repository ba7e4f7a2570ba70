"""Validation with ONNX's checker and strict shape inference, without loading large weights."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, checker, shape_inference

from onnxchain.errors import one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import find_schema
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, TOKEN_PREFIX, set_external_data


def checker_error(graph: Graph) -> str | None:
    """Return the first structural error that `onnx.checker` finds, or None."""
    try:
        checker.check_model(_with_runtime_domain(_checkable(graph)))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def type_conflict(graph: Graph) -> str | None:
    """Return the first type or shape mismatch that ONNX's strict shape inference finds, or None."""
    model = _checkable(graph)
    _cut_unknown_ops(model, graph)
    try:
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        first = str(error).strip().splitlines()[0]
        return first.removeprefix("[ShapeInferenceError] ").removeprefix("Inference error(s): ")
    return None


def new_type_conflict(before: Graph, after: Graph) -> str | None:
    """Return the type or shape mismatch in `after`, or None if it has none or `before` already had one."""
    conflict = type_conflict(after)
    return conflict if conflict and not type_conflict(before) else None


def _checkable(graph: Graph) -> ModelProto:
    """Return the model with stubs for its large weights. ONNX's checker takes a stub for a tensor held in memory."""
    model = graph.skeleton()
    for tensor, holder in protos.all_tensors(model):
        if graph.weights.is_absent(tensor):
            set_external_data(tensor, TOKEN_PREFIX)
        elif (weight := graph.weights.find(tensor)) and (
            weight.span.length < LARGE_TENSOR_BYTES or not protos.may_be_external(tensor, holder)
        ):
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
                if (info := analysis[tensors[name]]).is_typed:
                    model.graph.input.add(name=name, type=info.to_type())
                else:
                    untyped.add(name)
    for position in reversed(dropped):
        del model.graph.node[position]
