"""Replacing the matches of one pattern, without overlaps and without making a cycle."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from onnxchain.errors import InputError
from onnxchain.loaders.graph.edit_session import EditSession, innermost, is_within
from onnxchain.loaders.graph.ir import Index, Node, Scope, Tensor, edits, remove_unused_initializers
from onnxchain.loaders.graph.rewriter.driver import RewriteDriver
from onnxchain.loaders.graph.rewriter.matcher import Match, Matcher, Objection

Builder = Callable[[Match], Sequence[Tensor] | None]
"""Adds the replacement nodes, and returns a tensor for each output of the match, or None to decline the match."""


def replace_matches(index: Index, matcher: Matcher, objection: Objection, build: Builder) -> Counter[str]:
    """Replace the matches of a pattern in one pass. The nodes that this adds are not matched again.

    Count the matches that were `replaced`, and those skipped as `overlapping`, `cyclic` or `declined` by the builder.
    """
    nodes = [node for scope in index.main.walk() for node in scope.sorted_nodes()]
    roots = {match.nodes[match.template.root] for match in matcher.match_all(nodes, objection)}
    driver = RewriteDriver(nodes, to_fixed_point=False)
    rule = _PatternRule(EditSession.of(index), driver, matcher, objection, build)
    counts = driver.run(lambda node: rule.apply(node) if node in roots else None)
    counts["overlapping"] = len(roots) - counts.total()
    return counts


@dataclass
class _PatternRule:
    """A user's pattern with its replacement, as a rule for the driver."""

    _session: EditSession
    _driver: RewriteDriver
    _matcher: Matcher
    _objection: Objection
    _build: Builder
    _claimed: set[Node] = field(default_factory=set)

    def apply(self, root: Node) -> str | None:
        # Match again, since earlier replacements may have changed the nodes around the root.
        if (match := self._matcher.match(root, self._reject)) is None:
            return None
        if (dependents := self._dependents_to_move(match)) is None:
            return "cyclic"
        return "replaced" if self._replace(match, dependents) else "declined"

    def _reject(self, match: Match) -> str | None:
        return self._objection(match) if self._claimed.isdisjoint(match.nodes.values()) else "it overlaps"

    def _dependents_to_move(self, match: Match) -> set[Node] | None:
        """Return the nodes that depend on the match's outputs but do not rank after its last node.

        These must move after the replacement. Returns None if the match itself depends on one of its outputs through
        another node or a pattern input, because replacing it would then create a cycle.
        """
        nodes, outputs = set(match.nodes.values()), outputs_of(match)
        if any(match.tensors.get(slot) in outputs for slot in match.template.inputs if match.tensors.get(slot)):
            return None
        scope, last = match.nodes[0].scope, self._last_rank(nodes)
        pending = [reader for reader in _consumers_in(outputs, scope) if reader not in nodes]
        dependents: set[Node] = set()
        while pending:
            node = pending.pop()
            if node in nodes:
                return None
            if node not in dependents and self._driver.ranks.get(node, last) <= last:
                dependents.add(node)
                pending += _consumers_in(node.outputs, scope)
        return dependents

    def _replace(self, match: Match, dependents: set[Node]) -> bool:
        nodes, scope, outputs = list(match.nodes.values()), match.nodes[0].scope, outputs_of(match)
        self._session.scope = scope
        try:
            results = self._build(match)
        finally:
            self._session.scope = scope.index.main
        added = self._new_nodes(scope)
        if results is not None:
            _connect(outputs, results, set(nodes), set(added))
            added = self._new_nodes(scope)
            self._claimed.update(nodes)
        self._claimed.update(added)
        self._driver.place([*added, *dependents], self._last_rank(nodes))
        maybe_dead = added if results is None else added + nodes
        remove_unused_initializers(self._driver.release([tensor for node in maybe_dead for tensor in node.outputs]))
        return results is not None

    def _last_rank(self, nodes: Iterable[Node]) -> int:
        return max(self._driver.ranks.get(node, 0) for node in nodes)

    def _new_nodes(self, scope: Scope) -> list[Node]:
        return list(itertools.takewhile(lambda node: node not in self._driver.ranks, reversed(scope.nodes)))


def outputs_of(match: Match) -> list[Tensor]:
    """Return the output tensors of a match, which a replacement has to produce."""
    return [match.tensors[slot] for slot in match.template.outputs]


def _consumers_in(tensors: Iterable[Tensor], scope: Scope) -> list[Node]:
    """Return the nodes of a scope that read the tensors, directly or in a subgraph."""
    return [reader.holder_in(scope) for tensor in tensors for reader in tensor.readers]


def _connect(outputs: Sequence[Tensor], results: Sequence[Tensor], matched: set[Node], added: set[Node]) -> None:
    """Give each output the value of its result. The output keeps its `Tensor` object, name and declared type."""
    if len(results) != len(outputs):
        raise InputError(f"the replacement gives {len(results)} tensors for the pattern's {len(outputs)} outputs.")
    pairs = {old: new for old, new in zip(outputs, results, strict=True) if old and old is not new}
    inner_nodes = matched | added
    detached = {}
    for old, new in pairs.items():
        if old.producer is None or not new.is_defined or innermost([old.scope, new.scope]) is not old.scope:
            raise InputError("the replacement must only add nodes, and give tensors that the matched nodes can see.")
        detached[old] = edits.new_tensor(old.scope, old.name)
        edits.set_output(old.producer, old.producer.outputs.index(old), detached[old])
        edits.redirect(old, detached[old], [node for node in old.readers if is_within(node, inner_nodes)])
    moved: dict[Tensor, Tensor] = {}
    for old, result in pairs.items():
        source = detached.get(result, result)
        new = moved.get(source, source)
        if new.producer is not None and new.producer in added and source not in moved:
            edits.set_output(new.producer, new.producer.outputs.index(new), old)
            edits.redirect(new, old)
        else:
            edits.alias(old, new)
        if not new.is_defined:
            moved[source] = old
