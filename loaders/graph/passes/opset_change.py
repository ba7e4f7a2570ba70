"""Changing the opset of a whole model, with its functions, its declarations and its IR version."""

from __future__ import annotations

from onnx import TensorProto, helper

from onnxchain.errors import StepError
from onnxchain.loaders.graph import ort
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits, find_schema
from onnxchain.loaders.graph.passes.function_inlining import inline_functions
from onnxchain.loaders.graph.passes.opsets.conversion import convert_graph
from onnxchain.loaders.graph.passes.opsets.ir_version import lowest_ir_version

_WITHOUT_INFERENCE = range(12, 16)
"""At these opsets, ONNX Runtime infers no shape for GreaterOrEqual and LessOrEqual, so it has to be stated."""


def change_opset(graph: Graph, opset: int) -> None:
    """Convert a model to an opset, or raise `StepError`. Its IR version rises only if it must."""
    if graph.opsets.get("", opset) == opset:
        return
    inline_functions(graph)
    convert_graph(graph, opset)
    if opset in _WITHOUT_INFERENCE and (
        found := [n for n in graph.nodes() if n.op in ("GreaterOrEqual", "LessOrEqual")]
    ):
        analysis = Analysis(graph.index)
        for tensor in (node.outputs[0] for node in found if not node.outputs[0].is_output):
            if (shape := analysis[tensor].shape) is not None:
                sizes = [size if isinstance(size, int) else None for size in shape]
                edits.set_value_info(tensor, helper.make_tensor_value_info(tensor.name, TensorProto.BOOL, sizes))
    set_ir_version(graph, max(graph.header.ir_version, lowest_ir_version(graph.snapshot())))


def lost_kernel(graph: Graph, opset: int) -> str | None:
    """Describe a node that ONNX Runtime runs at the model's opset, but would not at another."""
    old = graph.opsets.get("", opset)
    for op, node in {node.op_type: node for node in graph.nodes() if not node.domain}.items():
        before, after = find_schema(op, old), find_schema(op, opset)
        if before and after and before.since_version != after.since_version and not after.deprecated:
            is_function = after.has_function or after.has_context_dependent_function  # type: ignore[attr-defined]
            had, has = (ort.has_kernel(op, schema.since_version) for schema in (before, after))
            if had and not (has or is_function):
                return f"ONNX Runtime {ort.runtime().__version__} cannot run {node} at opset {opset}"
    return None


def raise_opset(graph: Graph, least: int, purpose: str) -> None:
    """Convert a model whose opset is below `least`, with a note that ends in `purpose`."""
    if (old := graph.opsets.get("", 0)) < least:
        if old:
            inline_functions(graph)
            if loss := lost_kernel(graph, least):
                raise StepError(f"cannot raise the opset to {least}, {purpose}: {loss}.")
            change_opset(graph, least)
            graph.notes.append(f"raised the opset from {old} to {least}, {purpose}")
        else:
            graph.header.opset_import.add(domain="", version=least)


def set_ir_version(graph: Graph, version: int) -> None:
    if version >= 4:
        edits.allow_unlisted_initializers(graph.index)
    graph.header.ir_version = version
