"""`Simplify`: constant folding and graph rewrites that make a model simpler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import Assumptions
from onnxchain.loaders.graph.passes import (
    RULES,
    SHARE_WEIGHTS,
    ConstantFolder,
    is_foldable,
    note_unfolded_nodes,
    simplify_graph,
)


@dataclass(frozen=True)
class Simplify(Transform):
    """Fold constants and apply rewrite rules until nothing changes.

    The result keeps the same opset, inputs, outputs and dynamic dimensions, gains no non-standard ops, and is at most
    1% larger. Its output values can differ from the original's by rounding, and in the sign of a zero.
    """

    skip: Sequence[str] | None = None
    """The names of rewrite rules to skip."""
    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""

    def transform(self, graph: Graph) -> None:
        skip = as_list(self.skip)
        for name in skip:
            if name not in RULES and name != SHARE_WEIGHTS:
                raise InputError(f"unknown rule {name!r}.{did_you_mean(name, [*RULES, SHARE_WEIGHTS])}")
        if not is_foldable(graph):
            return
        folder = ConstantFolder(graph, Assumptions(), "auto", small_file_allowance=0)
        applied = simplify_graph(folder, skip)
        if fired := [f"{name} {count}" for name, count in applied.most_common() if count]:
            graph.notes.append(f"applied {', '.join(fired)}")
        note_unfolded_nodes(graph, folder)


simplify = immediate(Simplify)
