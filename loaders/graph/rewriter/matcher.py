"""The pattern matcher: a backtracking search that starts at one node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.rewriter.pattern import COMMUTATIVE, NodeSpec, SearchStep, Template


class Match(NamedTuple):
    """One occurrence of a template in a graph: the node that matched each spec, and the tensor bound to each slot."""

    template: Template
    nodes: dict[int, Node]
    tensors: dict[int, Tensor]


Objection: TypeAlias = Callable[[Match], str | None]
"""Checks a complete match, and returns a reason to reject it or None. The search continues after a rejection."""

_ConsumerCache: TypeAlias = dict[tuple[Tensor, int], list[Node]]
"""For a tensor and a spec, the tensor's consumers that have the spec's op. Valid until the graph changes."""


@dataclass
class MatchFailure:
    """Why a pattern did not match: the reason from the attempt that matched the most nodes."""

    depth: float = -1
    reason: str = ""


class Matcher:
    """Finds the matches of one template.

    The cost of an attempt depends only on the pattern, except where it must choose among a tensor's consumers.
    """

    def __init__(self, template: Template, objection: Objection | None = None) -> None:
        self.template = template
        self._objection = objection
        self._root_ops = template.specs[template.root].ops
        template.route(template.root)  # raises if the pattern is not connected
        self._is_one_node = len(template.specs) == 1 and not (template.sealed or template.specs[0].reorder)

    def match(self, node: Node, objection: Objection | None = None) -> Match | None:
        """Return the first match whose root is this node, or None."""
        if not self._root_ops.admits(node):
            return None
        if self._is_one_node:
            return self._match_one_node(node, objection)
        return self._search(objection).run(self.template.root, node)

    def match_all(self, nodes: Iterable[Node], objection: Objection | None = None) -> list[Match]:
        """Return a match for each node that is the root of one. Matches with the same set of nodes count once."""
        found: dict[frozenset[Node], Match] = {}
        readers: _ConsumerCache = {}
        for node in filter(self._root_ops.admits, nodes):
            if match := self._search(objection, readers=readers).run(self.template.root, node):
                found.setdefault(frozenset(match.nodes.values()), match)
        return list(found.values())

    def miss(self, node: Node, anywhere: bool = False, objection: Objection | None = None) -> MatchFailure | None:
        """Explain why no match has this node as its root or, with `anywhere`, contains it. None if a match does."""
        failure, specs = MatchFailure(), self.template.specs
        starts = [number for number, spec in enumerate(specs) if anywhere and spec.ops.admits(node)]
        if anywhere and not starts:
            return MatchFailure(0, f"the pattern has no {node.op} node")
        for start in starts or [self.template.root]:
            if self._search(objection, failure).run(start, node):
                return None
        return failure

    def _match_one_node(self, node: Node, objection: Objection | None) -> Match | None:
        """Most of Simplify's patterns are one node, for which there is nothing to search."""
        spec = self.template.specs[0]
        tensors: dict[int, Tensor] = {}
        if _count_mismatch(spec, node) or _bind_slots(self.template, tensors, spec, node, node.inputs, []):
            return None
        match = Match(self.template, {0: node}, tensors)
        is_rejected = (self._objection and self._objection(match)) or (objection and objection(match))
        return None if is_rejected else match

    def _search(
        self, objection: Objection | None, failure: MatchFailure | None = None, readers: _ConsumerCache | None = None
    ) -> _Search:
        objections = [given for given in (self._objection, objection) if given is not None]
        return _Search(self.template, objections, failure, {} if readers is None else readers)


class _Search:
    """The state of one backtracking search: the nodes and tensors that are bound so far."""

    __slots__ = ("_failure", "_nodes", "_objections", "_readers", "_template", "_tensors")

    def __init__(
        self, template: Template, objections: list[Objection], failure: MatchFailure | None, readers: _ConsumerCache
    ) -> None:
        self._template = template
        self._objections = [_inner_tensor_escape, *objections] if template.sealed else objections
        self._failure = failure
        self._readers = readers
        self._nodes: dict[int, Node] = {}
        self._tensors: dict[int, Tensor] = {}

    def run(self, start: int, node: Node) -> Match | None:
        route = self._template.route(start)
        choices = [self._bind_spec(start, [node])]
        while choices:
            if not next(choices[-1], False):
                choices.pop()
            elif len(choices) < len(route):
                step = route[len(choices)]
                choices.append(self._bind_spec(step.spec, self._candidates(step, node)))
            else:
                match = Match(self._template, dict(self._nodes), dict(self._tensors))
                for objection in self._objections:
                    if reason := objection(match):
                        self._fail(reason)
                        break
                else:
                    return match
        return None

    def _candidates(self, step: SearchStep, first: Node) -> Iterable[Node]:
        tensor, spec = self._tensors[step.slot], self._template.specs[step.spec]
        if not step.is_producer:
            key = (tensor, step.spec)
            if key not in self._readers:
                self._readers[key] = [node for node in tensor.readers if spec.ops.admits(node)]
            if not self._readers[key]:
                self._fail(f"no {spec.ops.text} node reads {tensor.name!r}", spec)
            return (node for node in self._readers[key] if node.scope is first.scope)
        if tensor.producer is not None and tensor.producer.scope is first.scope:
            return (tensor.producer,)
        if self._failure:
            source = "comes from outside the subgraph" if tensor.producer else "has no producer"
            self._fail(f"{tensor.name!r} {source}, and should come from {spec.ops.text}", spec)
        return ()

    def _bind_spec(self, number: int, candidates: Iterable[Node]) -> Iterator[bool]:
        """Bind a spec to the candidates in each possible way. Yield after each binding, and undo it when resumed."""
        spec = self._template.specs[number]
        for node in candidates:
            if not spec.ops.admits(node):
                if self._failure:
                    self._fail(f"found {node} where the pattern has {spec.ops.text}", spec)
                continue
            if reason := self._node_mismatch(spec, node):
                self._fail(reason, spec, 0.25)
                continue
            for inputs in _input_orders(spec, node):
                filled: list[int] = []
                if reason := _bind_slots(self._template, self._tensors, spec, node, inputs, filled):
                    self._fail(f"at {node}, {reason}" if self._failure else reason, spec, 0.5)
                else:
                    self._nodes[number] = node
                    yield True
                    del self._nodes[number]
                for slot in filled:
                    del self._tensors[slot]

    def _node_mismatch(self, spec: NodeSpec, node: Node) -> str | None:
        if reason := _count_mismatch(spec, node):
            return f"{node} {reason}" if self._failure else reason
        if self._template.sealed and node in self._nodes.values():
            return f"{node} is matched already"
        if spec.same_as is not None:
            specs = self._template.specs
            if any(specs[n].same_as == spec.same_as and other is not node for n, other in self._nodes.items()):
                return f"{node} is not the node that has this name elsewhere in the pattern"
        return None

    def _fail(self, reason: str, spec: NodeSpec | None = None, progress: float = 0) -> None:
        """Record the reason for a failure, if this attempt got further than all earlier ones."""
        if self._failure is not None and (depth := len(self._nodes) + progress) > self._failure.depth:
            where = f" (pattern node {spec.label!r})" if spec and spec.label else ""
            self._failure.depth, self._failure.reason = depth, reason + where


def _count_mismatch(spec: NodeSpec, node: Node) -> str | None:
    if spec.inputs is not None and not _has_count(node.inputs, len(spec.inputs)):
        return f"has {len(node.inputs)} inputs, not {len(spec.inputs)}"
    if not spec.any_output and not _has_count(node.outputs, len(spec.outputs)):
        return f"has {len(node.outputs)} outputs, not {len(spec.outputs)}"
    return None


def _bind_slots(
    template: Template,
    bound: dict[int, Tensor],
    spec: NodeSpec,
    node: Node,
    inputs: Sequence[Tensor],
    filled: list[int],
) -> str | None:
    """Bind a spec's slots to a node's tensors, and append the new ones to `filled`. Return the reason if that fails."""
    pairs = [*zip(spec.inputs, inputs, strict=False)] if spec.inputs else []
    if not spec.any_output or spec.outputs[0] not in bound:
        pairs += zip(spec.outputs, node.outputs, strict=False)
    for slot, tensor in pairs:
        known = bound.get(slot)
        if known is None:
            check = template.slots[slot].check
            if check is not None and (reason := check(tensor)):
                return reason
            bound[slot] = tensor
            filled.append(slot)
        elif known is not tensor:
            return f"found {tensor.name!r} where the pattern needs {known.name!r}"
    return spec.check(node) if spec.check else None


def _inner_tensor_escape(match: Match) -> str | None:
    """Return why the matched nodes cannot be removed, if a tensor other than their outputs is needed elsewhere."""
    template, nodes = match.template, dict.fromkeys(match.nodes.values())
    declared = {match.tensors[slot] for slot in template.outputs}
    produced = {slot for spec in template.specs for slot in spec.outputs}
    pattern_inputs = {tensor for slot, tensor in match.tensors.items() if slot not in produced}
    for node in nodes:
        for tensor in node.outputs:
            if not tensor or tensor in declared:
                continue
            if tensor.is_output:
                return f"the inner tensor {tensor.name!r} is also a graph output"
            if tensor in pattern_inputs:
                return f"the inner tensor {tensor.name!r} is also an input of the pattern"
            for reader in tensor.readers:
                if reader not in nodes:
                    return f"the inner tensor {tensor.name!r} is also read by {reader}"
    return None


def _has_count(tensors: Sequence[Tensor], count: int) -> bool:
    """Whether there are `count` tensors. Omitted optional tensors at the end need not be counted."""
    return len(tensors) == count or (len(tensors) > count and not any(tensors[count:]))


def _input_orders(spec: NodeSpec, node: Node) -> Iterable[Sequence[Tensor]]:
    if spec.inputs is None or not spec.reorder or (spec.reorder == "commutative" and node.op not in COMMUTATIVE):
        return (node.inputs,)
    return itertools.permutations(node.inputs[: len(spec.inputs)])
