"""The step that replaces the matches of patterns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, StepError, did_you_mean
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import EditSession, Graph
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, DeclarationChecker
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import new_type_conflict
from onnxchain.loaders.graph.protos import type_text
from onnxchain.loaders.graph.rewriter import (
    DagPattern,
    Match,
    MatchCounts,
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
    """A pattern, and what is to take the place of each match."""

    pattern: str | GraphPattern | OpTypePattern
    """Nodes in ONNX's text syntax, such as `y = Mul(x, s)`. From Python also a pattern object."""
    replacement: str | Callable[[Graph, Any], Any]
    """Nodes in the same syntax, which make the pattern's outputs from its tensors. From Python also a function of
    the graph and the match, which adds nodes and returns the new outputs, or None to leave the match."""
    expect: int | None = None
    """Fail unless exactly this many matches are replaced."""
    name: str | None = None
    """What reports call the rule."""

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
class Rewrite(Transform):
    """Replace the matches of patterns, in subgraphs too.

    Each rule makes one pass, in order. It skips a match that overlaps an earlier one, or whose replacement would
    make a cycle. It does not prove that a replacement computes the same: add a check.
    """

    rules: Sequence[Rule | Mapping[str, Any]]
    """Each has a `pattern` and a `replacement` in ONNX's text syntax, and may have `expect` and `name`."""

    def __post_init__(self) -> None:
        _as_rules(self.rules)

    def transform(self, graph: Graph) -> None:
        graph.validate()
        original = graph.copy()
        for number, rule in enumerate(_as_rules(self.rules), 1):
            label = f"rule {rule.name!r}" if rule.name else f"rule {number}"
            try:
                replaced, report = _Application(rule, graph).run()
            except InputError as error:
                raise InputError(f"{label}: {error}") from error
            if rule.expect not in (None, replaced):
                raise StepError(f"{label} expects {_matches(rule.expect or 0)}, but {report}.")
            graph.notes.append(f"{label} {report}")
        if misfit := new_type_conflict(original, graph) or _changed_output(original, graph):
            raise StepError(f"the replacements do not fit the model's types or shapes: {misfit}")


rewrite = immediate(Rewrite)


def _changed_output(original: Graph, graph: Graph) -> str | None:
    """An output whose declaration had to be corrected, and was right before."""
    ports = zip(original.index.main.output_ports, graph.index.main.output_ports, strict=False)
    if changed := [(old, new) for old, new in ports if old.info != new.info]:
        checker = DeclarationChecker(Analysis(original.index, Assumptions(names_are_sizes=True)))
        for old, new in changed:
            if not checker.is_stale(old.info, old.tensor):
                return f"the output {old.tensor.name!r} is {type_text(new.info)}, was {type_text(old.info)}."
    return None


class _Application:
    """A rule, compiled for one graph."""

    def __init__(self, rule: Rule, graph: Graph) -> None:
        self._rule = rule
        self._graph = graph
        self._text: TextReplacement | None = None
        self._matcher: Matcher
        self._view: Callable[[Match], Any]
        snippet = parse_snippet(rule.replacement, "replacement") if isinstance(rule.replacement, str) else None
        shared: tuple[Any, ...] = ()
        if isinstance(rule.pattern, str):
            pattern = parse_snippet(rule.pattern, "pattern")
            # A name that both sides make and read is a scratch name, and need not mean the same in both.
            named = set(snippet.made) - (snippet.read & pattern.read) if snippet and snippet.outputs is None else ()
            text = TextPattern(pattern, graph, named)
            self._matcher, self._view, shared = text.matcher, text.layout.mapping, (text.references, text.captured)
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

    def run(self) -> tuple[int, str]:
        """The number of matches that were replaced, and a report."""
        tally = replace_matches(self._graph.index, self._matcher, self._objection, self._build)
        for scope in self._graph.index.main.walk() if self._text is None else ():
            scope.sorted_nodes()  # a function may have read a tensor from anywhere
        is_short = tally.replaced < (1 if self._rule.expect is None else self._rule.expect)
        return tally.replaced, _report(tally) + (self._nearest_miss() if is_short else "")

    def _objection(self, match: Match) -> str | None:
        return self._text.objection(match) if self._text else None

    def _build(self, match: Match) -> list[Tensor] | None:
        root = match.nodes[match.template.root]
        if self._text is not None:
            return self._text.build(match, root.name or match.tensors[match.template.outputs[0]].name)
        assert callable(self._rule.replacement)
        result = self._rule.replacement(self._graph, self._view(match))
        if result is None:
            return None
        items = result if isinstance(result, list | tuple) else [result]
        made = [tensor for item in items for tensor in (item.outputs if isinstance(item, Node) else [item])]
        return [EditSession.of(self._graph.index).tensor(tensor, root.scope) for tensor in made]

    def _nearest_miss(self) -> str:
        root = self._matcher.template.specs[self._matcher.template.root].ops
        candidates = [node for node in self._graph.nodes() if root.admits(node)]
        misses = [(miss, node) for node in candidates if (miss := self._matcher.miss(node, False, self._objection))]
        if not misses:
            return "" if candidates else f"; the model has no {root.text} node"
        miss, node = max(misses, key=lambda pair: pair[0].depth)
        return f"; the nearest miss ends at {node}: {miss.reason}"


def _as_rules(given: Any) -> list[Rule]:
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


def _report(tally: MatchCounts) -> str:
    skipped = {"for overlap": tally.overlapping, "to avoid a cycle": tally.cyclic, "as declined": tally.declined}
    reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items() if count)
    return f"replaced {_matches(tally.replaced)}" + (f" (skipped {reasons})" if reasons else "")


def _matches(count: int) -> str:
    return f"{count} match{'' if count == 1 else 'es'}"
