"""The check that a step makes of its own result, before it hands that on."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from onnx import ModelProto, checker, shape_inference

from onnxchain.errors import StepError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import (
    Analysis,
    DeclarationChecker,
    forget_shapes,
    reconcile_declarations,
    refresh_outputs,
)
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Index, Node, edits
from onnxchain.loaders.graph.passes.checker import checkable, conflict_in, type_conflict
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder


def require_valid_changes(original: Graph, graph: Graph) -> None:
    """Raise `StepError` if a node that `original` lacks is invalid, or if types or shapes have ceased to fit.

    A declared shape that ONNX disagrees with is dropped instead, since the model needs none.
    """
    if not graph.index.edited and graph.header == original.header:
        return
    model = checkable(graph)
    if not (problem := _invalid_node(model, original)):
        if not (problem := conflict_in(model, graph)) or type_conflict(original):  # one conflict may lead to any other
            return
        mends = _correct_declarations, _spell_out_disputed_forms, forget_shapes, refresh_outputs, _forget_output_sizes
        for mend in () if _has_changed_an_output(original, graph) else mends:
            mend(graph.index)
            graph.index.edited = True
            if not (problem := type_conflict(graph)):
                return
    raise StepError(f"the result would not be a valid model: {problem}")


def _has_changed_an_output(original: Graph, graph: Graph) -> bool:
    """Return whether an output is no longer what it is declared as, and was known to be that before."""
    before, after = Analysis(original.index), DeclarationChecker(Analysis(graph.index))
    known = (port for port in original.index.main.output_ports if before[port.tensor].shape is not None)
    right = {port.tensor.name for port in known if not DeclarationChecker(before).is_stale(port.info, port.tensor)}
    return any(p.tensor.name in right and after.is_stale(p.info, p.tensor) for p in graph.index.main.output_ports)


def _correct_declarations(index: Index) -> None:
    reconcile_declarations(Analysis(index), outputs=True)


def _spell_out_disputed_forms(index: Index) -> None:
    """Rewrite the nodes that ONNX's inference reads otherwise than ONNX Runtime runs them, as the latter does."""
    analysis = Analysis(index)
    for node in list(index.nodes()):
        values = [analysis[tensor].value if tensor else None for tensor in node.inputs]
        if node.op == "Squeeze" and values[1:] and values[1] is not None and not values[1].size:
            edits.set_node_inputs(node, node.inputs[:1])
        elif node.op == "Slice" and values[4:] and (ends := values[2]) is not None and values[4] is not None:
            is_open = (ends == np.iinfo(ends.dtype).max) & (values[4] < 0)
            if is_open.any():
                first = NodeBuilder(node.scope, "slice").constant(np.where(is_open, -ends, ends), ends.dtype)
                edits.set_input(node, 2, first)
        elif node.op == "Einsum":
            _match_ellipses(node, analysis)


def _match_ellipses(node: Node, analysis: Analysis) -> None:
    """Give the ellipsis of each operand the same number of axes."""
    terms = node.attribute("equation").replace(" ", "").partition("->")[0].split(",")
    shapes = {i: analysis[tensor].shape for i, tensor in enumerate(node.inputs[: len(terms)]) if "..." in terms[i]}
    counts = {i: len(shape) - len(terms[i]) + 3 for i, shape in shapes.items() if shape is not None}
    for i, count in counts.items():
        if axes := [terms[i].index("...") + n for n in range(max(counts.values()) - count)]:
            edits.set_input(node, i, NodeBuilder(node.scope, "einsum").op("Unsqueeze", node.inputs[i], axes=axes))


def _forget_output_sizes(index: Index) -> None:
    for port in index.main.output_ports:
        if shape := protos.declared_shape(port.info):
            protos.set_shape(port.info, [size if isinstance(size, str) else None for size in shape])


def _invalid_node(model: ModelProto, original: Graph) -> str | None:
    """Describe a node that does not fit its op at the model's opset, unless a node of that op never did."""
    with suppress(checker.ValidationError, shape_inference.InferenceError):
        checker.check_model(model)  # much faster than node by node, but it stops at the first flaw of any kind
        return None
    invalid = _invalid_ops(model)
    known = _invalid_ops(checkable(original)) if invalid else {}
    return next((text for op, text in invalid.items() if op not in known), None)


def _invalid_ops(model: ModelProto) -> dict[str, str]:
    context, found = checker.C.CheckerContext(), dict[str, str]()
    context.ir_version, context.opset_imports = model.ir_version, protos.opsets(model)
    for node in protos.walk_nodes(model.graph.node):
        if node.domain or node.op_type == "SimplifiedLayerNormalization":
            continue
        try:  # a subgraph cannot be checked without the graph around it, and its nodes have their own turn
            if not any(attribute.type == attribute.GRAPH for attribute in node.attribute):
                checker.C.check_node(node.SerializeToString(), context, checker.LEXICAL_SCOPE_CONTEXT)
        except checker.ValidationError as error:
            name = node.name or "".join(node.output[:1])
            found.setdefault(node.op_type, f"{node.op_type} node {name!r}: {str(error).splitlines()[0]}")
    return found
