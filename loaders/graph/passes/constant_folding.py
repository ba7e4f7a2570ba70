"""Replacing what an analysis found to be constant by its value."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from onnxchain.loaders.graph.analysis import Analysis, Assumptions, NotComputedError, reconcile_declarations
from onnxchain.loaders.graph.graph import Graph, graph_size
from onnxchain.loaders.graph.ir import Node, edits, is_dead
from onnxchain.loaders.graph.passes.dead_code import eliminate_dead_code
from onnxchain.loaders.graph.passes.if_inlining import inline_constant_ifs
from onnxchain.loaders.graph.passes.invalid_branches import warn_of_invalid_branch
from onnxchain.loaders.graph.passes.size_budget import SizeBudget

SizeLimit = int | Literal["auto"] | None
_MIN_WORKING_ROOM = 64 << 20


class ConstantFolder:
    """Folds the constants of one graph."""

    def __init__(
        self, graph: Graph, assumptions: Assumptions, limit: SizeLimit, small_file_allowance: int = 16 << 10
    ) -> None:
        self._graph = graph
        self._limit = limit
        model_bytes = graph_size(graph).bytes
        self.budget = SizeBudget(model_bytes, small_file_allowance)
        largest = math.inf if limit is None else max(_MIN_WORKING_ROOM, model_bytes, 0 if limit == "auto" else limit)
        self._assumptions = replace(assumptions, largest=largest)
        self.failures: dict[Node, str] = {}
        """Nodes that stay because they could not be computed, and why."""
        self.too_large: list[Node] = []
        """Nodes that stay because of the room that their results would take."""
        self.stale_shapes = 0

    def fold(self, most_passes: float = math.inf) -> Analysis:
        """Fold all that can be, and return the last analysis. Only inlining an If calls for another pass."""
        main = self._graph.index.main
        eliminate_dead_code(main)
        while True:
            analysis = Analysis(self._graph.index, self._assumptions)
            most_passes -= 1
            inlined = inline_constant_ifs(analysis)
            if inlined:
                eliminate_dead_code(main)
            if not inlined or most_passes <= 0:
                break
        self.stale_shapes += reconcile_declarations(analysis)
        self.replace_constants(analysis)
        return analysis

    def replace_constants(self, analysis: Analysis) -> None:
        main = self._graph.index.main
        nodes = [node for node in main.running_order() if _is_constant(analysis, node)]
        nodes = [node for node in nodes if not _bypassed(node)]
        declined = self._declined(analysis, nodes)
        for node in reversed(nodes):
            if is_dead(node):
                edits.remove_node(node)
            elif node not in declined and not self._replace(analysis, node):
                # Its inputs were affordable only on the way to its result.
                declined |= self.budget.declined(analysis, [n for n in nodes if n in n.scope.nodes and n is not node])
        eliminate_dead_code(main)
        live = set(self._graph.nodes())
        self.failures = {node: reason for node, reason in analysis.failures.items() if node in live}
        self.too_large = [node for node in nodes if node in declined and node in live]

    def _declined(self, analysis: Analysis, nodes: list[Node]) -> set[Node]:
        if self._limit == "auto":
            return self.budget.declined(analysis, nodes)
        limit = math.inf if self._limit is None else self._limit
        computed = (node for node in nodes if node.op != "Constant")
        return {node for node in computed if any((analysis[tensor].nbytes or 0) > limit for tensor in node.outputs)}

    @staticmethod
    def _replace(analysis: Analysis, node: Node) -> bool:
        try:
            values = {tensor: analysis.message(tensor) for tensor in node.outputs if tensor.is_used}
        except NotComputedError:
            return False
        edits.remove_node(node)
        for tensor, value in values.items():
            edits.set_initializer(tensor, value)
        return True


def _bypassed(node: Node) -> bool:
    """Exporters give a shared weight its other names by Identity nodes, which go without a copy."""
    if node.op != "Identity" or node.outputs[0].is_output:
        return False
    edits.remove_node(node)
    edits.alias(node.outputs[0], node.inputs[0])
    return True


def _is_constant(analysis: Analysis, node: Node) -> bool:
    outputs = [tensor for tensor in node.outputs if tensor]
    return bool(outputs) and all(analysis[tensor].constant for tensor in outputs)


def is_foldable(graph: Graph) -> bool:
    """Whether a model's weights are fixed. A broken graph raises."""
    graph.validate()
    if graph.header.training_info:
        graph.notes.append("left the model alone, because its training graphs may change any weight")
    return not graph.header.training_info


def note_unfolded_nodes(graph: Graph, folder: ConstantFolder) -> None:
    for node, reason in folder.failures.items():
        graph.notes.append(f"left {node}, which cannot be computed: {reason}")
    if large := [node for node in folder.too_large if node in node.scope.nodes]:
        others = f" and {len(large) - 1} more" if len(large) > 1 else ""
        graph.notes.append(f"left {large[0]}{others} unfolded, to keep the file small")
    if folder.stale_shapes:
        graph.notes.append(f"dropped the stated shapes of {folder.stale_shapes} tensors, which the inputs contradict")
    warn_of_invalid_branch(graph)
