"""`Rewrite`: find patterns in a model and replace them according to a user's rules."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, StepError, did_you_mean
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import EditSession, Graph
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, DeclarationChecker
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import function_bodies, type_conflict
from onnxchain.loaders.graph.protos import type_text
from onnxchain.loaders.graph.rewriter import (
    DagPattern,
    Match,
    Matcher,
    MatchResult,
    OpTypePattern,
    TextPattern,
    TextReplacement,
    Tree,
    parse_snippet,
    replace_matches,
)
from onnxchain.loaders.surgery.graph_pattern import GraphPattern, definition_of


@dataclass(frozen=True)
class Rule:
    """A rewrite rule: a pattern, and the replacement for each of its matches."""

    pattern: str | GraphPattern | OpTypePattern
    """The nodes to match, in ONNX's text syntax, such as `y = Mul(x, s)`. In Python it may also be a `GraphPattern` or
    an `OpTypePattern`."""
    replacement: str | Callable[[Graph, Any], Any]
    """Nodes in ONNX's text syntax that compute the pattern's outputs from the pattern's tensors. In Python it may also
    be a function that takes the graph and the match, adds nodes and returns the new outputs, or None to skip the
    match."""
    expect: int | None = None
    """Fail unless exactly this many matches are replaced."""
    name: str | None = None
    """The rule's name in reports and error messages."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "arbitrary_types_allowed": True}

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | GraphPattern | OpTypePattern):
            raise InputError(f"a pattern is text, a GraphPattern or an OpTypePattern, not {self.pattern!r}.")
        if not (isinstance(self.replacement, str) or callable(self.replacement)):
            raise InputError(f"a replacement is text or a function, not {self.replacement!r}.")
        if self.expect is not None and (not isinstance(self.expect, int) or self.expect < 0):
            raise InputError(f"expect must be a number of matches, not {self.expect!r}.")
        for what, text in (("pattern", self.pattern), ("replacement", self.replacement)):
            if isinstance(text, str) and not parse_snippet(text, what).nodes and what == "pattern":
                raise InputError("the pattern has no nodes.")


@dataclass(frozen=True)
class Rewrite(CheckedTransform):
    """Find patterns in a model and replace them, including in subgraphs and local functions.

    The rules are applied in order, with one pass each. A match is skipped if it overlaps an earlier match, or if
    replacing it would create a cycle. The step does not prove that a replacement is equivalent, so add a check such as
    `Verify`.
    """

    rules: Sequence[Rule | Mapping[str, Any]]
    """The rules to apply. Each has a `pattern` and a `replacement` in ONNX's text syntax. It may also have `expect`,
    the exact number of matches that must be replaced, and a `name` for reports."""

    def __post_init__(self) -> None:
        as_rules(self.rules)

    def transform(self, graph: Graph) -> None:
        graph.validate()
        original = graph.copy()
        for number, rule in enumerate(as_rules(self.rules), 1):
            replaced, report = apply_rule(graph, rule, number)
            require_expected(rule, number, replaced, report)
            graph.notes.append(f"{_label(rule, number)} {report}")
        require_same_types(original, graph)


rewrite = immediate(Rewrite)


def apply_rule(graph: Graph, rule: Rule, number: int) -> tuple[int, str]:
    """Apply a rule once, in the local functions too. Return the number of matches replaced, and a summary."""
    wanted = 1 if rule.expect is None else rule.expect
    totals: Counter[str] = Counter()
    misses = []
    try:
        for each in itertools.chain([graph], function_bodies(graph)):
            compiled = _CompiledRule(rule, each)
            totals += compiled.run()
            if compiled.first_objection and rule.expect is None:
                graph.warn(f"{_label(rule, number)} matches, but cannot be built at {compiled.first_objection}")
            if totals["replaced"] < wanted:
                misses.append(compiled.nearest_miss())
            each.finish_editing()
    except InputError as error:
        raise InputError(f"{_label(rule, number)}: {error}") from error
    return totals["replaced"], _report(totals) + (max(misses)[1] if totals["replaced"] < wanted else "")


def require_expected(rule: Rule, number: int, replaced: int, report: str) -> None:
    if rule.expect not in (None, replaced):
        raise StepError(f"{_label(rule, number)} expects {_format_match_count(rule.expect or 0)}, but {report}.")


def require_same_types(original: Graph, graph: Graph) -> None:
    conflict = type_conflict(graph)
    is_new = conflict and not type_conflict(original)
    if mismatch := conflict if is_new else _changed_output(original, graph):
        raise StepError(f"the replacements do not fit the model's types or shapes: {mismatch}")


def _label(rule: Rule, number: int) -> str:
    return f"rule {rule.name!r}" if rule.name else f"rule {number}"


def _changed_output(original: Graph, graph: Graph) -> str | None:
    """Describe the first output whose type or shape the rewrite changed. Skip declarations that were already wrong."""
    if list(original.header.graph.output) == [port.info for port in graph.index.main.output_ports]:
        return None  # without the cost of indexing the original
    ports = zip(original.index.main.output_ports, graph.index.main.output_ports, strict=False)
    if changed := [(old, new) for old, new in ports if old.info != new.info]:
        checker = DeclarationChecker(Analysis(original.index, Assumptions(names_are_sizes=True)))
        for old, new in changed:
            if not checker.is_stale(old.info, old.tensor):
                return f"the output {old.tensor.name!r} is {type_text(new.info)}, was {type_text(old.info)}."
    return None


class _CompiledRule:
    """A rule, compiled for one graph."""

    def __init__(self, rule: Rule, graph: Graph) -> None:
        self._rule = rule
        self._graph = graph
        self._text: TextReplacement | None = None
        self._objections: dict[Node, str] = {}
        self.first_objection: str | None = None
        self._matcher: Matcher
        self._view: Callable[[Match], Any]
        snippet = parse_snippet(rule.replacement, "replacement") if isinstance(rule.replacement, str) else None
        shared: tuple[Any, ...] = ()
        if isinstance(rule.pattern, str):
            pattern = parse_snippet(rule.pattern, "pattern")
            # A name that both sides produce and consume is a temporary, and need not be the same tensor in both.
            named = set(snippet.made) - (snippet.read & pattern.read) if snippet and snippet.outputs is None else ()
            text = TextPattern(pattern, graph, named)
            self._matcher, self._view = text.matcher, text.layout.mapping
            shared = (text.references, text.captured)
        elif isinstance(rule.pattern, OpTypePattern):
            tree = Tree(rule.pattern)
            self._matcher, self._view = tree.matcher, lambda match: MatchResult(tree, match)
        else:
            dag = DagPattern(definition_of(rule.pattern))
            self._matcher, self._view = dag.matcher, dag.mapping
        if not self._matcher.template.outputs:
            raise InputError("the pattern has no outputs to replace. Call set_output_tensors.")
        if snippet is not None:
            self._text = TextReplacement(snippet, self._matcher.template, graph.index, *shared)

    def run(self) -> Counter[str]:
        counts = replace_matches(self._graph.index, self._matcher, self._objection, self._build)
        for scope in self._graph.index.main.walk() if self._text is None else ():
            scope.sorted_nodes()  # raises on a cycle, which a replacement function can create by using any tensor
        for node, objection in self._objections.items():
            if node.is_present:
                counts["unbuilt"] += 1
                self.first_objection = self.first_objection or f"{node}: {objection}"
        return counts

    def _objection(self, match: Match) -> str | None:
        if objection := self._text.objection(match) if self._text else None:
            self._objections[match.nodes[match.template.root]] = objection
        return objection

    def _build(self, match: Match) -> list[Tensor] | None:
        """Add the replacement nodes for a match and return their outputs, or return None to skip the match."""
        root = match.nodes[match.template.root]
        if self._text is not None:
            return self._text.build(match, root.name or match.tensors[match.template.outputs[0]].name)
        assert callable(self._rule.replacement)
        result = self._rule.replacement(self._graph, self._view(match))
        if result is None:
            return None
        items = result if isinstance(result, list | tuple) else [result]
        outputs = [tensor for item in items for tensor in (item.outputs if isinstance(item, Node) else [item])]
        return [EditSession.of(self._graph.index).tensor(tensor, root.scope) for tensor in outputs]

    def nearest_miss(self) -> tuple[float, str]:
        """Return how far the best partial match got, and a clause about it to append to the summary."""
        root = self._matcher.template.specs[self._matcher.template.root].ops
        candidates = [node for node in self._graph.nodes() if root.admits(node)]
        misses = [(miss, node) for node in candidates if (miss := self._matcher.miss(node, False, self._objection))]
        if not misses:
            return (-1, "") if candidates else (-2, f"; the model has no {root.text} node")
        miss, node = max(misses, key=lambda pair: pair[0].depth)
        return miss.depth, f"; the nearest miss ends at {node}: {miss.reason}"


def as_rules(given: Any) -> list[Rule]:
    return [_as_rule(item) for item in as_list(given)]


def _as_rule(item: Any) -> Rule:
    if isinstance(item, Rule):
        return item
    keys = [field.name for field in fields(Rule)]
    for key in item if isinstance(item, Mapping) else ():
        if key not in keys:
            raise InputError(f"a rule has no key {key!r}.{did_you_mean(str(key), keys)}")
    if not isinstance(item, Mapping) or not {"pattern", "replacement"} <= item.keys():
        raise InputError(f"a rule needs a pattern and a replacement, which {item!r} does not have.")
    return Rule(**item)


def _report(counts: Counter[str]) -> str:
    skipped = {"overlapping": "for overlap", "cyclic": "to avoid a cycle", "declined": "as declined"}
    skipped["unbuilt"] = "whose replacement cannot be built"
    reasons = ", ".join(f"{counts[outcome]} {reason}" for outcome, reason in skipped.items() if counts[outcome])
    return f"replaced {_format_match_count(counts['replaced'])}" + (f" (skipped {reasons})" if reasons else "")


def _format_match_count(count: int) -> str:
    return f"{count} match{'' if count == 1 else 'es'}"
