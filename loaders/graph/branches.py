"""Branches that cannot run with the sizes that are known.

PyTorch exports `squeeze(dim)` on an unknown size as an If that squeezes only if the size is 1. A backend checks both
branches as it loads a model, and refuses that Squeeze as soon as a step lets it see another size.
"""

from __future__ import annotations

from contextlib import suppress

from onnxchain.loaders.graph.analysis.facts import NotKnownError
from onnxchain.loaders.graph.analysis.inference import Analysis
from onnxchain.loaders.graph.conformance import type_conflict
from onnxchain.loaders.graph.inlining import decided_ifs, inline_decided
from onnxchain.loaders.graph.model import Graph


def drop_doomed_branches(graph: Graph) -> bool:
    """If there is such a branch, replace each If whose condition is known by the branch that it takes."""
    count = 0
    if any(node.op == "If" for node in graph.nodes()) and decided_ifs(analysis := Analysis(graph)):
        # ONNX's own check misses a Squeeze whose axes come from outside the branch.
        is_doomed = _doomed_squeeze(graph) or "op_type:If" in (type_conflict(graph) or "")
        count = inline_decided(analysis) if is_doomed else 0
    if count:
        graph.notes.append(f"inlined {count} If node{'s' * (count > 1)}, since a branch cannot run with these sizes")
    note_doomed_branch(graph)
    return count > 0


def note_doomed_branch(graph: Graph) -> None:
    if reason := _doomed_squeeze(graph):
        graph.notes.append(f"warns: a backend may refuse a branch that cannot run with these sizes: {reason}")


def _doomed_squeeze(graph: Graph) -> str | None:
    branches = (scope for scope in graph.index.main.walk() if scope.owner is not None and scope.owner.op == "If")
    if squeezes := [node for scope in branches for node in scope.nodes if node.op == "Squeeze"]:
        for call in map(Analysis(graph).call, squeezes):
            with suppress(NotKnownError, IndexError):
                sizes = (call.shape(0)[axis] for axis in call.ints(1, "axes"))
                if wrong := [size for size in sizes if isinstance(size, int) and size != 1]:
                    return f"{call.node} would drop an axis of size {wrong[0]}"
    return None
