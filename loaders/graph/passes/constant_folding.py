"""Constant folding: replace the nodes whose outputs are constant with initializers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, NotComputedError, reconcile_declarations
from onnxchain.loaders.graph.graph import Graph, graph_size
from onnxchain.loaders.graph.ir import Node, edits, eliminate_dead_code, is_dead
from onnxchain.loaders.graph.passes.if_inlining import inline_constant_ifs
from onnxchain.loaders.graph.passes.invalid_branches import warn_of_invalid_branch
from onnxchain.loaders.graph.passes.size_budget import SizeBudget

SizeLimit = int | Literal["auto"] | None
_MIN_WORKING_BYTES = 64 << 20


class ConstantFolder:
    """Folds the constants of one graph."""

    def __init__(
        self, graph: Graph, assumptions: Assumptions, limit: SizeLimit, small_file_allowance: int = 16 << 10
    ) -> None:
        self._graph = graph
        self._limit = limit
        model_bytes = graph_size(graph).bytes
        self.budget = SizeBudget(model_bytes, small_file_allowance)
        largest = math.inf if limit is None else max(_MIN_WORKING_BYTES, model_bytes, 0 if limit == "auto" else limit)
        self._assumptions = replace(assumptions, largest=largest)
        self.failures: dict[Node, str] = {}
        """Nodes left unfolded because they could not be computed, each with the reason."""
        self.too_large: list[Node] = []
        """Nodes left unfolded because their results would make the file too large."""
        self.stale_shapes = 0

    def fold(self, max_passes: float = math.inf) -> Analysis:
        """Fold all that can be folded, and return the last analysis. Only inlining an If needs another pass."""
        main = self._graph.index.main
        eliminate_dead_code(main)
        while True:
            analysis = Analysis(self._graph.index, self._assumptions)
            max_passes -= 1
            inlined = inline_constant_ifs(analysis)
            if inlined:
                eliminate_dead_code(main)
            if not inlined or max_passes <= 0:
                break
        self.stale_shapes += reconcile_declarations(analysis)
        self.replace_constants(analysis)
        return analysis

    def replace_constants(self, analysis: Analysis) -> None:
        """Replace the nodes that the analysis found to be constant with initializers, within the size limit."""
        main = self._graph.index.main
        nodes = [node for node in main.running_order() if _is_constant(analysis, node)]
        nodes = [node for node in nodes if not _bypass_identity(node)]
        declined = self._declined(analysis, nodes)
        for node in reversed(nodes):
            if is_dead(node):
                edits.remove_node(node)
            elif node not in declined and not self._replace(analysis, node):
                # The node stays, so its inputs are not mere intermediates and must fit the budget themselves.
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


def _bypass_identity(node: Node) -> bool:
    """Remove an Identity without copying its input, and return whether the node was removed.

    Exporters use Identity nodes to give a shared weight several names.
    """
    if node.op != "Identity" or node.outputs[0].is_output:
        return False
    edits.remove_node(node)
    edits.alias(node.outputs[0], node.inputs[0])
    return True


def _is_constant(analysis: Analysis, node: Node) -> bool:
    outputs = [tensor for tensor in node.outputs if tensor]
    return bool(outputs) and all(analysis[tensor].constant for tensor in outputs)


def is_foldable(graph: Graph) -> bool:
    """Whether a model's weights are fixed, which is not so if it has training graphs. Raises for an invalid graph."""
    graph.validate()
    if graph.header.training_info:
        graph.notes.append("left the model alone, because its training graphs may change any weight")
    return not graph.header.training_info


def note_unfolded_nodes(graph: Graph, folder: ConstantFolder) -> None:
    """Add notes on the nodes left unfolded, the stale shapes that were dropped and any branch that cannot run."""
    for node, reason in folder.failures.items():
        graph.notes.append(f"left {node}, which cannot be computed: {reason}")
    if large := [node for node in folder.too_large if node in node.scope.nodes]:
        others = f" and {len(large) - 1} more" if len(large) > 1 else ""
        graph.notes.append(f"left {large[0]}{others} unfolded, to keep the file small")
    if folder.stale_shapes:
        graph.notes.append(f"dropped the declared shapes of {folder.stale_shapes} tensors, which the inputs contradict")
    if advice := blocked_folding(graph):
        graph.notes.append(advice)
    warn_of_invalid_branch(graph)


def blocked_folding(graph: Graph) -> str | None:
    """Describe the weights that cannot be folded because they are also listed as inputs, if there are any."""
    names = [tensor.name for tensor in graph.index.main.inputs if tensor.is_stored and tensor.is_fed and tensor.is_used]
    if not names:
        return None
    return (
        f"cannot fold {listed(names, 3)}: a weight that is listed as an input may be replaced by the caller. "
        "FreezeDefaults makes constants of such weights"
    )
