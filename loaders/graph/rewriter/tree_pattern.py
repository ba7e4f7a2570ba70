"""Patterns that are written as trees of op types, as in tf2onnx."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.rewriter.matcher import Match, Matcher
from onnxchain.loaders.graph.rewriter.pattern import NodeSpec, OpSet, Reorder, Template, is_constant

_CONSTANT = frozenset({"Const", "ConstV2"})


class OpTypePattern:
    """A pattern for a node and, recursively, for the producers of its inputs.

    `op_type` is an op type, `A|B`, `*` for anything, or `Const` for an initializer or a Constant node. Without
    `inputs`, any inputs match. A string in `inputs` is short for a pattern of that op type. Parts with the same `name`
    must match the same node or tensor. `allow_reorder` overrides the matcher's setting for this node.
    """

    def __init__(
        self,
        op_type: str | None,
        name: str | None = None,
        inputs: Sequence[OpTypePattern | str | None] | None = None,
        allow_reorder: bool | None = None,
    ) -> None:
        self.op_type = op_type or "*"
        self.name = name
        self.inputs = [item if isinstance(item, OpTypePattern) else OpTypePattern(item) for item in inputs or ()]
        self.allow_reorder = allow_reorder


class Tree:
    """An `OpTypePattern` compiled for the matcher. By default, only the inputs of commutative ops may be reordered."""

    def __init__(self, pattern: OpTypePattern, reorder: Reorder = "commutative") -> None:
        self.template = Template()
        self.places: dict[OpTypePattern | str, int] = {}
        """The slot for each part of the pattern, and for each name."""
        self.makers: dict[int, int] = {}
        """The spec that produces each slot. The slots of leaves (`*` and `Const`) have none."""
        self._reorder = reorder
        self._first_named: dict[str, int] = {}
        self.template.outputs.append(self._add_node(pattern))
        self.matcher = Matcher(self.template)

    def match(self, node: Node, accept: Callable[[MatchResult], object] | None = None) -> MatchResult | None:
        """Return the match whose root is this node. If `accept` rejects a match, other input orders are tried."""
        if accept is None:
            found = self.matcher.match(node)
        else:
            found = self.matcher.match(node, lambda match: None if accept(MatchResult(self, match)) else "declined")
        return MatchResult(self, found) if found else None

    def _add_node(self, pattern: OpTypePattern) -> int:
        specs, slot = self.template.specs, self.template.add_slot(pattern.name or "")
        reorder = self._reorder if pattern.allow_reorder is None else pattern.allow_reorder
        spec = NodeSpec(pattern.name or "", OpSet(pattern.op_type), None, [slot], True, reorder)
        if pattern.name:
            spec.same_as = self._first_named.setdefault(pattern.name, len(specs))
        self.makers[slot] = len(specs)
        specs.append(spec)
        self._remember(pattern, slot)
        spec.inputs = [self._add_input(item) for item in pattern.inputs] or None
        return slot

    def _add_input(self, pattern: OpTypePattern) -> int:
        ops = OpSet(pattern.op_type)
        if pattern.inputs or (ops.names is not None and _CONSTANT.isdisjoint(ops.names)):
            return self._add_node(pattern)
        slot = self.places.get(pattern.name or "")
        if slot is None:
            slot = self.template.add_slot(pattern.name or "")
            self.template.inputs.append(slot)
        if ops.names is not None:
            self.template.slots[slot].check = lambda tensor: _require_constant_or_op(ops, tensor)
        self._remember(pattern, slot)
        return slot

    def _remember(self, pattern: OpTypePattern, slot: int) -> None:
        self.places.setdefault(pattern, slot)
        if pattern.name:
            self.places.setdefault(pattern.name, slot)


def _require_constant_or_op(ops: OpSet, tensor: Tensor) -> str | None:
    fits = is_constant(tensor) or (tensor.producer is not None and ops.admits(tensor.producer))
    return None if fits else f"{tensor.name!r} is not {ops.text}"


class MatchResult:
    """One match of an `OpTypePattern`. Look up a part by its name, or by its `OpTypePattern` object."""

    __slots__ = ("_match", "_tree")

    def __init__(self, tree: Tree, match: Match) -> None:
        self._tree = tree
        self._match = match

    def __getitem__(self, part: OpTypePattern | str) -> Tensor:
        """Return the tensor that a part of the pattern matched."""
        if part not in self._tree.places:
            names = (name for name in self._tree.places if isinstance(name, str))
            raise InputError(f"the pattern has no part {part!r}.{did_you_mean(str(part), names)}")
        return self._match.tensors[self._tree.places[part]]

    def get_tensor(self, pattern_or_name: OpTypePattern | str, default: Any = None) -> Any:
        """Return the `Tensor` that a part matched: the one that its parent reads, or the root's first output."""
        return self._match.tensors.get(self._tree.places.get(pattern_or_name, -1), default)

    def get_op(self, pattern_or_name: OpTypePattern | str, default: Any = None) -> Any:
        """Return the `Node` that a part matched, or the `Tensor` if it matched a graph input or an initializer."""
        slot = self._tree.places.get(pattern_or_name)
        if slot is None:
            return default
        if slot in self._tree.makers:
            return self._match.nodes[self._tree.makers[slot]]
        return self._match.tensors[slot].producer or self._match.tensors[slot]

    def get_nodes(self) -> list[Node]:
        """Return the matched nodes, each once and the root first, including those that `*` and `Const` matched."""
        leaves = (self._match.tensors[slot].producer for slot in self._tree.template.inputs)
        return list(dict.fromkeys([*self._match.nodes.values(), *filter(None, leaves)]))


class GraphMatcher:
    """Finds the matches of an `OpTypePattern`. With `allow_reorder`, the inputs of any op match in any order."""

    def __init__(self, pattern: OpTypePattern, allow_reorder: bool = False) -> None:
        self._tree = Tree(pattern, bool(allow_reorder))

    def match_op(self, op: Node) -> MatchResult | None:
        """Return the match whose root is this node, or None."""
        return self._tree.match(op)

    def match_ops(self, ops: Iterable[Node]) -> Iterator[MatchResult]:
        """Yield a match for each root among the nodes and their subgraphs. It is safe to edit while iterating."""
        nodes = dict.fromkeys(ops)
        for holder in [node for node in nodes if node.subgraphs]:
            nodes |= {node: None for body in holder.subgraphs for scope in body.walk() for node in scope.nodes}
        for node in nodes:
            if node.is_present and (match := self._tree.match(node)):
                yield match

    def explain(self, op: Node) -> str | None:
        """Return the reason why this node is not the root of a match, or None if it is."""
        miss = self._tree.matcher.miss(op)
        return miss.reason if miss else None
