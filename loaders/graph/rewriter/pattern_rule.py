"""Replacing the matches of one pattern, without overlaps and without making a cycle."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxchain.errors import InputError
from onnxchain.loaders.graph.edit_session import Loan, innermost, is_within
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Node, Scope, Tensor
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes
from onnxchain.loaders.graph.passes.dead_code import is_dead
from onnxchain.loaders.graph.rewriter.matcher import Match, Matcher, Objection

Builder = Callable[[Match], Sequence[Tensor] | None]
"""Adds nodes, and gives a tensor for each output of the match. None leaves the match alone."""


@dataclass
class Tally:
    replaced: int = 0
    overlapping: int = 0
    cyclic: int = 0
    declined: int = 0


class Rewriter:
    """One pass. It does not look at the nodes that it adds, so it always ends."""

    def __init__(self, graph: Graph, matcher: Matcher, objection: Objection, build: Builder) -> None:
        self._loan = Loan.of(graph.index)
        self._matcher = matcher
        self._objection = objection
        self._build = build
        self._taken: set[Node] = set()
        self._levels = {
            node: level for scope in graph.index.main.walk() for level, node in enumerate(sorted_nodes(scope))
        }
        """No node has a lower level than one that it reads from."""

    def run(self) -> Tally:
        tally = Tally()
        for found in self._matcher.match_all(list(self._levels), self._objection):
            # The tensors of a match may have been replaced since, and its root may now have other partners.
            root = found.nodes[found.template.root]
            match = self._matcher.match(root, self._object) if root.is_present else None
            if match is None:
                tally.overlapping += 1
            elif (between := self._between(match)) is None:
                tally.cyclic += 1
            elif self._replace(match, between):
                tally.replaced += 1
            else:
                tally.declined += 1
        return tally

    def _object(self, match: Match) -> str | None:
        return self._objection(match) if self._taken.isdisjoint(match.nodes.values()) else "it overlaps"

    def _between(self, match: Match) -> set[Node] | None:
        """The nodes that need the match's outputs and come before its end, or None if the match needs one of them."""
        nodes, outputs = set(match.nodes.values()), outputs_of(match)
        if any(match.tensors.get(slot) in outputs for slot in match.template.inputs if match.tensors.get(slot)):
            return None
        scope, last = match.nodes[0].scope, max(self._levels.get(node, 0) for node in nodes)
        pending = [reader for reader in _readers(outputs, scope) if reader not in nodes]
        between: set[Node] = set()
        while pending:
            node = pending.pop()
            if node in nodes:
                return None
            if node not in between and self._levels.get(node, last) <= last:
                between.add(node)
                pending += _readers(node.outputs, scope)
        return between

    def _replace(self, match: Match, between: set[Node]) -> bool:
        nodes, scope, outputs = list(match.nodes.values()), match.nodes[0].scope, outputs_of(match)
        self._loan.scope = scope
        try:
            results = self._build(match)
        finally:
            self._loan.scope = scope.index.main
        added = self._added(scope)
        if results is not None:
            _connect(outputs, results, set(nodes), set(added))
            added = self._added(scope)
            self._taken.update(nodes)
        self._taken.update(added)
        self._levels |= dict.fromkeys([*added, *between], max(self._levels.get(node, 0) for node in nodes))
        _sweep(added if results is None else added + nodes)
        return results is not None

    def _added(self, scope: Scope) -> list[Node]:
        return list(itertools.takewhile(lambda node: node not in self._levels, reversed(scope.nodes)))


def outputs_of(match: Match) -> list[Tensor]:
    """The tensors that a replacement has to make."""
    return [match.tensors[slot] for slot in match.template.outputs]


def _readers(tensors: Iterable[Tensor], scope: Scope) -> list[Node]:
    """The nodes of a scope that read the tensors, themselves or in a subgraph."""
    return [reader.holder_in(scope) for tensor in tensors for reader in tensor.readers]


def _connect(outputs: Sequence[Tensor], results: Sequence[Tensor], matched: set[Node], added: set[Node]) -> None:
    """Give each output the value of its result. It stays the same tensor, with its name and what is declared of it."""
    if len(results) != len(outputs):
        raise InputError(f"the replacement gives {len(results)} tensors for the pattern's {len(outputs)} outputs.")
    pairs = {old: new for old, new in zip(outputs, results, strict=True) if old and old is not new}
    spares, insiders = {}, matched | added
    for old, new in pairs.items():
        if old.producer is None or not new.is_defined or innermost([old.scope, new.scope]) is not old.scope:
            raise InputError("the replacement must only add nodes, and give tensors that the matched nodes can see.")
        spares[old] = edits.new_tensor(old.scope, old.name)
        edits.set_output(old.producer, old.producer.outputs.index(old), spares[old])
        edits.redirect(old, spares[old], [node for node in old.readers if is_within(node, insiders)])
    moved: dict[Tensor, Tensor] = {}
    for old, result in pairs.items():
        source = spares.get(result, result)
        new = moved.get(source, source)
        if new.producer is not None and new.producer in added and source not in moved:
            edits.set_output(new.producer, new.producer.outputs.index(new), old)
            edits.redirect(new, old)
        else:
            edits.alias(old, new)
        if not new.is_defined:
            moved[source] = old


def _sweep(pending: list[Node]) -> None:
    """Remove those of the nodes that are dead, and whatever only they needed."""
    while pending:
        node = pending.pop()
        if node in node.scope.nodes and is_dead(node):
            needed = node.dependencies()
            edits.remove_node(node)
            pending += (tensor.producer for tensor in needed if tensor.producer is not None)
            for tensor in needed:
                if tensor.is_stored and not (tensor.is_used or tensor.is_fed):
                    edits.unstore(tensor)
