"""Folding and rules, to a fixed point."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection

from onnxchain.loaders.graph.analysis.control_flow import taken_branch
from onnxchain.loaders.graph.analysis.shape_inference import Analysis
from onnxchain.loaders.graph.analysis.tensor_info import NotKnownError
from onnxchain.loaders.graph.ir.core import Node
from onnxchain.loaders.graph.ir.topological_sort import running_order
from onnxchain.loaders.graph.passes.constant_folding import Folder
from onnxchain.loaders.graph.passes.dead_code import prune
from onnxchain.loaders.graph.passes.simplify import (
    common_subexpressions,
    fusions,
    layout,
    linear,
    noops,
    projections,
    sequences,
    shape_arithmetic,
)
from onnxchain.loaders.graph.passes.simplify.context import Rewriter
from onnxchain.loaders.graph.passes.simplify.rule import Rule
from onnxchain.loaders.graph.rewriter.driver import WorkList
from onnxchain.loaders.graph.rewriter.tree_pattern import MatchResult, Tree

RULES = {
    found.name: found
    for module in (noops, common_subexpressions, shape_arithmetic, layout, sequences, linear, projections, fusions)
    for found in vars(module).values()
    if isinstance(found, Rule)
}
"""In the order in which they are tried on a node."""


class Simplifier:
    def __init__(self, folder: Folder, skip: Collection[str]) -> None:
        self._folder = folder
        self._skip = skip
        self.fired: Counter[str] = Counter()

    def run(self) -> None:
        while True:
            analysis = self._folder.fold()
            if not self._rewrite(analysis):
                break
        main = analysis.graph.index.main
        # Last, since a weight that two layers share cannot take in what follows either.
        if common_subexpressions.SHARE_WEIGHTS not in self._skip:
            self.fired[common_subexpressions.SHARE_WEIGHTS] += sum(
                common_subexpressions.share_large_weights(analysis, s) for s in main.walk()
            )
        prune(main)

    def _rewrite(self, analysis: Analysis) -> bool:
        """Work off the list. Returns whether that has made an If's condition or a large tensor constant."""
        main = analysis.graph.index.main
        order = list(running_order(main))
        work, unseen, left = WorkList(order), set(order), set(self._folder.too_large)
        g = Rewriter(analysis, self._folder.budget, work)
        if common_subexpressions.SHARE_WEIGHTS not in self._skip:
            self.fired[common_subexpressions.SHARE_WEIGHTS] += sum(
                common_subexpressions.share_small_weights(g, s) for s in main.walk()
            )
        more_to_fold, fired_before = False, self.fired.total()
        for node in work:
            g.node = node
            if node in unseen and node not in left:
                unseen.remove(node)
                analysis.visit(node)  # what has been merged so far may tell more about its sizes
                facts = [analysis[tensor] for tensor in node.outputs if tensor]
                if facts and all(fact.constant for fact in facts):
                    if all(fact.value is not None for fact in facts):
                        g.store()
                        continue
                    more_to_fold = True
                more_to_fold |= node.op == "If" and taken_branch(analysis[node.inputs[0]]) is not None
            self._try_rules(g, node)
        # Where one large fold has been merged with another, the file may have room for it now.
        more_to_fold |= 0 < sum(node in node.scope.nodes for node in left) < len(left)
        return more_to_fold and self.fired.total() > fired_before

    def _try_rules(self, g: Rewriter, node: Node) -> None:
        if node.domain or not node.outputs:
            return
        for rule, tree in _candidates(node.op_type, len(node.inputs), _makers(node)):
            if rule.name not in self._skip and _fires(g, rule, tree, node):
                self.fired[rule.name] += 1
                return


def _fires(g: Rewriter, rule: Rule, tree: Tree, node: Node) -> bool:
    def accept(match: MatchResult) -> object:
        try:
            return rule.apply(g, match)
        except (NotKnownError, ArithmeticError, IndexError, ValueError):
            if node not in node.scope.nodes:  # no longer a refusal: the edit is half done
                raise
            return False

    return tree.match(node, accept) is not None


def _makers(node: Node) -> frozenset[str]:
    return frozenset(tensor.producer.op for tensor in node.inputs if tensor.producer is not None)


@functools.cache
def _candidates(op_type: str, inputs: int, makers: frozenset[str]) -> list[tuple[Rule, Tree]]:
    """The patterns that could match a node, judging by its op and those that make its inputs."""
    found = []
    for rule in RULES.values():
        for pattern in rule.patterns:
            if pattern.op_type != "*" and op_type not in pattern.op_type.split("|"):
                continue
            needed = [part.op_type.split("|") for part in pattern.inputs if part.op_type not in ("*", "Const")]
            if len(pattern.inputs) in (0, inputs) and all(makers.intersection(ops) for ops in needed):
                found.append((rule, _compiled(pattern)))
    return found


_compiled = functools.cache(Tree)
