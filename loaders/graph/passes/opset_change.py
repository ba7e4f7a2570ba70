"""Changing the opset of a whole model, with its functions, its declarations and its IR version."""

from __future__ import annotations

from onnxchain.errors import StepError
from onnxchain.loaders.graph.analysis import Analysis, reconcile_declarations
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes.checker import checker_error, type_conflict
from onnxchain.loaders.graph.passes.function_inlining import inline_functions
from onnxchain.loaders.graph.passes.opsets.conversion import convert_graph
from onnxchain.loaders.graph.passes.opsets.ir_version import lowest_ir_version


def change_opset(graph: Graph, opset: int) -> None:
    """Convert a model to an opset, or raise `StepError`. Its IR version rises only if it must."""
    if (old := graph.opsets.get("", opset)) == opset:
        return
    inline_functions(graph)
    original = graph.copy()
    convert_graph(graph, opset)
    set_ir_version(graph, max(graph.header.ir_version, lowest_ir_version(graph.snapshot())))
    for find_problem in checker_error, type_conflict:
        if find_problem(graph) and not find_problem(original):
            reconcile_declarations(Analysis(graph.index))
            if problem := find_problem(graph):
                raise StepError(f"cannot go from opset {old} to {opset}: {problem}")


def raise_opset(graph: Graph, least: int, purpose: str) -> None:
    """Convert a model whose opset is below `least`, with a note that ends in `purpose`."""
    if (old := graph.opsets.get("", 0)) < least:
        if old:
            change_opset(graph, least)
            graph.notes.append(f"raised the opset from {old} to {least}, {purpose}")
        else:
            graph.header.opset_import.add(domain="", version=least)


def set_ir_version(graph: Graph, version: int) -> None:
    if version >= 4:
        edits.allow_unlisted_initializers(graph.index)
    graph.header.ir_version = version
