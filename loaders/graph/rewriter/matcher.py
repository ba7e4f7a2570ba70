"""The matcher: a search that starts at one node and backs up where it made a wrong choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.rewriter.pattern import COMMUTATIVE, NodeSpec, SearchStep, Template


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    """The node for each spec of a template, and the tensor for each slot."""

    template: Template
    nodes: dict[int, Node]
    tensors: dict[int, Tensor]


Objection: TypeAlias = Callable[[Match], str | None]
"""Says why a whole match will not do, if it will not. The search then goes on."""

_Readers: TypeAlias = dict[tuple[Tensor, int], list[Node]]
"""Which readers of a tensor have the op of a spec. It holds for as long as the graph does not change."""


@dataclass
class MatchFailure:
    """The failure of the attempt that came furthest."""

    depth: float = -1
    reason: str = ""


class Matcher:
    """Finds one template. Apart from the choice among a tensor's readers, its cost is that of the pattern."""

    def __init__(self, template: Template, objection: Objection | None = None) -> None:
        self.template = template
        self._objection = objection
        self._root = template.specs[template.root].ops
        template.route(template.root)  # refuses a pattern that falls apart

    def match(self, node: Node, objection: Objection | None = None) -> Match | None:
        """The first match whose root is this node."""
        if not self._root.admits(node):
            return None
        return self._search(objection).run(self.template.root, node)

    def match_all(self, nodes: Iterable[Node], objection: Objection | None = None) -> list[Match]:
        """A match for each of the nodes that is the root of one. No two have the very same nodes."""
        found: dict[frozenset[Node], Match] = {}
        readers: _Readers = {}
        for node in filter(self._root.admits, nodes):
            if match := self._search(objection, readers=readers).run(self.template.root, node):
                found.setdefault(frozenset(match.nodes.values()), match)
        return list(found.values())

    def miss(self, node: Node, anywhere: bool = False, objection: Objection | None = None) -> MatchFailure | None:
        """Why no match has this node as its root, or `anywhere` in it. None if one has."""
        miss, specs = MatchFailure(), self.template.specs
        starts = [number for number, spec in enumerate(specs) if anywhere and spec.ops.admits(node)]
        if anywhere and not starts:
            return MatchFailure(0, f"the pattern has no {node.op} node")
        for start in starts or [self.template.root]:
            if self._search(objection, miss).run(start, node):
                return None
        return miss

    def _search(
        self, objection: Objection | None, miss: MatchFailure | None = None, readers: _Readers | None = None
    ) -> _Search:
        objections = [given for given in (self._objection, objection) if given is not None]
        return _Search(self.template, objections, miss, {} if readers is None else readers)


class _Search:
    __slots__ = ("_miss", "_nodes", "_objections", "_readers", "_template", "_tensors")

    def __init__(
        self, template: Template, objections: list[Objection], miss: MatchFailure | None, readers: _Readers
    ) -> None:
        self._template = template
        self._objections = [_leak, *objections] if template.sealed else objections
        self._miss = miss
        self._readers = readers
        self._nodes: dict[int, Node] = {}
        self._tensors: dict[int, Tensor] = {}

    def run(self, start: int, node: Node) -> Match | None:
        route = self._template.route(start)
        choices = [self._place(start, [node])]
        while choices:
            if not next(choices[-1], False):
                choices.pop()
            elif len(choices) < len(route):
                move = route[len(choices)]
                choices.append(self._place(move.spec, self._candidates(move, node)))
            else:
                match = Match(self._template, dict(self._nodes), dict(self._tensors))
                reason = next(filter(None, (objection(match) for objection in self._objections)), None)
                if not reason:
                    return match
                self._fail(reason)
        return None

    def _candidates(self, move: SearchStep, first: Node) -> Iterable[Node]:
        tensor, spec = self._tensors[move.slot], self._template.specs[move.spec]
        if not move.is_producer:
            key = (tensor, move.spec)
            if key not in self._readers:
                self._readers[key] = [node for node in tensor.readers if spec.ops.admits(node)]
            if not self._readers[key]:
                self._fail(f"no {spec.ops.text} node reads {tensor.name!r}", spec)
            return (node for node in self._readers[key] if node.scope is first.scope)
        if tensor.producer is not None and tensor.producer.scope is first.scope:
            return (tensor.producer,)
        if self._miss:
            source = "comes from outside the subgraph" if tensor.producer else "is made by no node"
            self._fail(f"{tensor.name!r} {source}, and should come from {spec.ops.text}", spec)
        return ()

    def _place(self, number: int, candidates: Iterable[Node]) -> Iterator[bool]:
        """Yields with each way in which the spec can be placed, and takes that back when it is resumed."""
        spec = self._template.specs[number]
        for node in candidates:
            if not spec.ops.admits(node):
                if self._miss:
                    self._fail(f"{node} stands where the pattern has {spec.ops.text}", spec)
                continue
            if reason := self._misfit(spec, node):
                self._fail(reason, spec, 0.25)
                continue
            for inputs in _orders(spec, node):
                filled: list[int] = []
                pairs = list(zip(spec.inputs or (), inputs, strict=False))
                if not spec.any_output or spec.outputs[0] not in self._tensors:
                    pairs += zip(spec.outputs, node.outputs, strict=False)
                if reason := self._fill(pairs, filled) or (spec.check and spec.check(node)):
                    self._fail(f"at {node}, {reason}" if self._miss else reason, spec, 0.5)
                else:
                    self._nodes[number] = node
                    yield True
                    del self._nodes[number]
                for slot in filled:
                    del self._tensors[slot]

    def _misfit(self, spec: NodeSpec, node: Node) -> str | None:
        if spec.inputs is not None and not _has_count(node.inputs, len(spec.inputs)):
            return f"{node} has {len(node.inputs)} inputs, not {len(spec.inputs)}"
        if not spec.any_output and not _has_count(node.outputs, len(spec.outputs)):
            return f"{node} has {len(node.outputs)} outputs, not {len(spec.outputs)}"
        if self._template.sealed and node in self._nodes.values():
            return f"{node} is matched already"
        if spec.same_as is not None:
            specs = self._template.specs
            if any(specs[n].same_as == spec.same_as and other is not node for n, other in self._nodes.items()):
                return f"{node} is not the node that has this name elsewhere in the pattern"
        return None

    def _fill(self, pairs: Iterable[tuple[int, Tensor]], filled: list[int]) -> str | None:
        for slot, tensor in pairs:
            known = self._tensors.get(slot)
            if known is None:
                check = self._template.slots[slot].check
                if check is not None and (reason := check(tensor)):
                    return reason
                self._tensors[slot] = tensor
                filled.append(slot)
            elif known is not tensor:
                return f"{tensor.name!r} stands where the pattern needs {known.name!r}"
        return None

    def _fail(self, reason: str, spec: NodeSpec | None = None, progress: float = 0) -> None:
        if self._miss is not None and (depth := len(self._nodes) + progress) > self._miss.depth:
            where = f" (pattern node {spec.label!r})" if spec and spec.label else ""
            self._miss.depth, self._miss.reason = depth, reason + where


def _leak(match: Match) -> str | None:
    """Why the matched nodes could not be taken out, if more than their outputs is needed elsewhere."""
    template, nodes = match.template, dict.fromkeys(match.nodes.values())
    declared = {match.tensors[slot] for slot in template.outputs}
    made = {slot for spec in template.specs for slot in spec.outputs}
    taken_in = {tensor for slot, tensor in match.tensors.items() if slot not in made}
    for node in nodes:
        for tensor in node.outputs:
            if not tensor or tensor in declared:
                continue
            if tensor.is_output:
                return f"the inner tensor {tensor.name!r} is also a graph output"
            if tensor in taken_in:
                return f"the inner tensor {tensor.name!r} is also an input of the pattern"
            for reader in tensor.readers:
                if reader not in nodes:
                    return f"the inner tensor {tensor.name!r} is also read by {reader}"
    return None


def _has_count(tensors: Sequence[Tensor], count: int) -> bool:
    """Optional tensors that are left out at the end need not be counted."""
    return len(tensors) == count or (len(tensors) > count and not any(tensors[count:]))


def _orders(spec: NodeSpec, node: Node) -> Iterable[Sequence[Tensor]]:
    if spec.inputs is None or not spec.reorder or (spec.reorder == "commutative" and node.op not in COMMUTATIVE):
        return (node.inputs,)
    return itertools.permutations(node.inputs[: len(spec.inputs)])
