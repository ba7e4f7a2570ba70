"""Branches that cannot run with the sizes that are known.

PyTorch exports `squeeze(dim)` on an unknown size as an If that squeezes only if the size is 1. A backend checks both
branches as it loads a model, and refuses that Squeeze as soon as a step lets it see another size.
"""

from __future__ import annotations

from contextlib import suppress

from onnxchain.loaders.graph.analysis.facts import NotKnownError
from onnxchain.loaders.graph.analysis.inference import Analysis
from onnxchain.loaders.graph.conformance import type_conflict
from onnxchain.loaders.graph.inlining import inline_decided
from onnxchain.loaders.graph.model import Graph


def drop_doomed_branches(graph: Graph) -> None:
    """If there is such a branch, replace each If whose condition is known by the branch that it takes."""
    if _doomed(graph) and (count := inline_decided(Analysis(graph))):
        graph.notes.append(f"inlined {count} If node{'s' * (count > 1)}, since a branch cannot run with these sizes")
    note_doomed_branch(graph)


def note_doomed_branch(graph: Graph) -> None:
    if conflict := _doomed(graph):
        graph.notes.append(f"warns: a backend may refuse a branch that cannot run with these sizes: {conflict}")


def _doomed(graph: Graph) -> str | None:
    branches = [scope for scope in graph.index.main.walk() if scope.owner is not None and scope.owner.op == "If"]
    # ONNX's own check misses a Squeeze whose axes come from outside the branch.
    if squeezes := [node for scope in branches for node in scope.nodes if node.op == "Squeeze"]:
        analysis = Analysis(graph)
        for call in map(analysis.call, squeezes):
            with suppress(NotKnownError, IndexError):
                sizes = (call.shape(0)[axis] for axis in call.ints(1, "axes"))
                if wrong := [size for size in sizes if isinstance(size, int) and size != 1]:
                    return f"{call.node} would drop an axis of size {wrong[0]}"
    conflict = type_conflict(graph) if branches else None
    return conflict if conflict and "op_type:If" in conflict else None
