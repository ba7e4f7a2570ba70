"""Handling of If branches that cannot run with the known shapes.

PyTorch exports `squeeze(dim)` on an unknown size as an If that squeezes only if the size is 1. A backend checks both
branches when it loads a model, so it refuses that Squeeze once a step has revealed that the size is not 1.
"""

from __future__ import annotations

from contextlib import suppress

from onnxchain.errors import counted
from onnxchain.loaders.graph.analysis import Analysis, NotKnownError
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Index, Node
from onnxchain.loaders.graph.passes.checker import type_conflict
from onnxchain.loaders.graph.passes.if_inlining import find_constant_ifs, inline_constant_ifs


def inline_invalid_branches(graph: Graph) -> bool:
    """If a branch cannot run with the known shapes, inline each If whose condition is known.

    Returns whether any If was inlined.
    """
    if not any(node.op == "If" for node in graph.nodes()):
        return False
    analysis = Analysis(graph.index)
    # ONNX's own check misses a Squeeze whose axes come from outside the branch.
    reason = _invalid_squeeze(analysis)
    if not (find_constant_ifs(analysis) and (reason or "op_type:If" in (type_conflict(graph) or ""))):
        _warn(graph, reason)
        return False
    count = inline_constant_ifs(analysis)
    graph.notes.append(f"inlined {counted(count, 'If node')}, since a branch cannot run with these sizes")
    warn_of_invalid_branch(graph)
    return True


def warn_of_invalid_branch(graph: Graph) -> None:
    """Add a warning to the graph's notes if a Squeeze in an If branch cannot run with the known shapes."""
    if _squeezes_in_branches(graph.index):
        _warn(graph, _invalid_squeeze(Analysis(graph.index)))


def _warn(graph: Graph, reason: str | None) -> None:
    if reason:
        graph.warn(f"a backend may refuse a branch that cannot run with these sizes: {reason}")


def _squeezes_in_branches(index: Index) -> list[Node]:
    branches = (scope for scope in index.main.walk() if scope.owner is not None and scope.owner.op == "If")
    return [node for scope in branches for node in scope.nodes if node.op == "Squeeze"]


def _invalid_squeeze(analysis: Analysis) -> str | None:
    """Describe the first Squeeze in a branch that removes an axis whose size is not 1, or return None."""
    for ctx in map(analysis.node_context, _squeezes_in_branches(analysis.index)):
        with suppress(NotKnownError, IndexError):
            sizes = (ctx.shape(0)[axis] for axis in ctx.ints(1, "axes"))
            if wrong := [size for size in sizes if isinstance(size, int) and size != 1]:
                return f"{ctx.node} would drop an axis of size {wrong[0]}"
    return None
