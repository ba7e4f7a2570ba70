"""The main loop of `Simplify`: alternate constant folding and rewrite rules until a fixed point is reached."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from onnxchain.loaders.graph.analysis import Analysis, Assumptions, NotKnownError, taken_branch
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, eliminate_dead_code
from onnxchain.loaders.graph.passes.constant_folding import ConstantFolder, note_unfolded_nodes
from onnxchain.loaders.graph.passes.function_editing import function_bodies
from onnxchain.loaders.graph.passes.simplify import (
    common_subexpressions,
    fusions,
    layout,
    linear,
    noops,
    projections,
    reductions,
    sequences,
    shape_arithmetic,
    transformer_ops,
)
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.loops import unroll_loops
from onnxchain.loaders.graph.passes.simplify.rule import SimplifyRule
from onnxchain.loaders.graph.passes.simplify.transposes import cancel_transposes
from onnxchain.loaders.graph.passes.tied_weights import share_transposed_weights
from onnxchain.loaders.graph.rewriter import MatchResult, RewriteDriver, Tree

_CLEANING = noops, common_subexpressions, shape_arithmetic, layout, sequences
_MODULES = *_CLEANING, reductions, linear, projections, fusions, transformer_ops
RULES = {rule.name: rule for module in _MODULES for rule in vars(module).values() if isinstance(rule, SimplifyRule)}
"""The built-in rules by name, in the order in which they are tried on a node."""
_TIED = "share_transposed_weights"
PASSES = {
    "cancel_transposes": "Move Transposes through elementwise ops, reductions, Pad, Slice, Concat, Split and Resize, "
    "wherever that leaves fewer of them.",
    "unroll_loops": "Unroll a Loop of up to 8 iterations and 64 nodes in all, if its length is constant.",
    common_subexpressions.SHARE_WEIGHTS: "Replace initializers that have the same values with a single one.",
    _TIED: "Replace a transposed copy of an embedding with a Transpose, which backends compute "
    "once, as they load the model.",
}
"""The rewrites that look at more than a pattern, each with its summary. `skip` takes their names too."""


def simplify_model(graph: Graph, skip: Collection[str] = (), extra: Sequence[SimplifyRule] = ()) -> Counter[str]:
    """Simplify a model and its local functions, with the built-in rules and `extra` ones. Count what has applied."""
    applied: Counter[str] = Counter()
    for each in itertools.chain([graph], function_bodies(graph)):
        folder = ConstantFolder(each, Assumptions(), "auto", small_file_allowance=0)
        applied += _simplify(folder, skip, extra)
        note_unfolded_nodes(each, folder)
    return applied


def _simplify(folder: ConstantFolder, skip: Collection[str], extra: Sequence[SimplifyRule]) -> Counter[str]:
    """Fold constants and apply the rules, with `extra` ones, until nothing changes. Returns how often each applied."""
    applied: Counter[str] = Counter()
    rules = _RuleSet([rule for rule in (*RULES.values(), *extra) if rule.name not in skip])
    while True:
        analysis = folder.fold()
        rule_pass = _RulePass(analysis, folder, rules)
        if common_subexpressions.SHARE_WEIGHTS not in skip:
            scopes = analysis.index.main.walk()
            applied[common_subexpressions.SHARE_WEIGHTS] += sum(
                common_subexpressions.share_small_weights(rule_pass.context, scope) for scope in scopes
            )
        applied.update(rewrites := rule_pass.run())
        if rewrites and rule_pass.has_more_to_fold():
            continue
        wider = ((run.__name__, run(analysis)) for run in (unroll_loops, cancel_transposes) if run.__name__ not in skip)
        if (changed := next((each for each in wider if each[1]), None)) is None:
            break
        applied[changed[0]] += changed[1]
    # Large weights are shared last, since a weight that two layers share cannot absorb what follows either of them.
    if common_subexpressions.SHARE_WEIGHTS not in skip:
        applied[common_subexpressions.SHARE_WEIGHTS] += sum(
            common_subexpressions.share_large_weights(analysis, scope) for scope in analysis.index.main.walk()
        )
    eliminate_dead_code(analysis.index.main)
    if _TIED not in skip and (count := share_transposed_weights(analysis.index)):
        applied += Counter({_TIED: count}) + _simplify(folder, [*skip, _TIED], extra)
    return applied


class _RuleSet:
    """Some rules, indexed by the nodes that they could match."""

    def __init__(self, rules: Sequence[SimplifyRule]) -> None:
        self._rules = rules
        self.candidates = functools.cache(self._candidates)

    def _candidates(self, op_type: str, inputs: int, producer_ops: frozenset[str]) -> list[tuple[SimplifyRule, Tree]]:
        """Return the patterns that could match a node, judging by its op, its input count and its producers' ops."""
        found = []
        for rule in self._rules:
            for pattern in rule.patterns:
                if pattern.op_type != "*" and op_type not in pattern.op_type.split("|"):
                    continue
                needed = [part.op_type.split("|") for part in pattern.inputs if part.op_type not in ("*", "Const")]
                if len(pattern.inputs) in (0, inputs) and all(producer_ops.intersection(ops) for ops in needed):
                    found.append((rule, _compiled(pattern)))
        return found


class _RulePass:
    """One pass of the rules over the graph. It also folds the small constants that the rules expose."""

    def __init__(self, analysis: Analysis, folder: ConstantFolder, rules: _RuleSet) -> None:
        self._analysis = analysis
        self._rules = rules
        self._driver = RewriteDriver(analysis.index.main.running_order(), to_fixed_point=True)
        self._too_large = set(folder.too_large)
        self._unvisited = set(self._driver.ranks) - self._too_large
        self._found_constant = False
        self.context = RuleContext(analysis, folder.budget, self._driver)

    def run(self) -> Counter[str]:
        return self._driver.run(self._rewrite)

    def has_more_to_fold(self) -> bool:
        """Whether the pass made an If's condition or a large tensor constant, or may have freed some size budget."""
        left = sum(node in node.scope.nodes for node in self._too_large)
        return self._found_constant or 0 < left < len(self._too_large)

    def _rewrite(self, node: Node) -> str | None:
        """Try the rules on a node until one applies, and return its name."""
        self.context.node = node
        if (node in self._unvisited and self._try_fold(node)) or not node.outputs or node.domain:
            return None
        producer_ops = frozenset([tensor.producer.op for tensor in node.inputs if tensor.producer is not None])
        for rule, tree in self._rules.candidates(node.op_type, len(node.inputs), producer_ops):
            if tree.match(node, functools.partial(self._apply, rule)) is not None:
                return rule.name
        return None

    def _apply(self, rule: SimplifyRule, match: MatchResult) -> object:
        try:
            return rule.apply(self.context, match)
        except (NotKnownError, ArithmeticError, IndexError, ValueError):
            if not self.context.node.is_present:  # the rule did not decline: it failed halfway through its edit
                raise
            return False

    def _try_fold(self, node: Node) -> bool:
        """Fold a node if possible, after analysing it again: earlier rewrites may reveal more about its shapes."""
        self._unvisited.remove(node)
        self._analysis.visit(node)
        outputs = [self._analysis[tensor] for tensor in node.outputs if tensor]
        if outputs and all(output.constant for output in outputs):
            if all(output.value is not None for output in outputs):
                return self.context.store()
            self._found_constant = True
        self._found_constant |= node.op == "If" and taken_branch(self._analysis[node.inputs[0]]) is not None
        return False


_compiled = functools.cache(Tree)
