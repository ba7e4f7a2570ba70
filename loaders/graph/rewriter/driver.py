"""The driver that applies rewrite rules to a graph, for both `Rewrite` and `Simplify`."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from onnxchain.loaders.graph.ir import Node, Tensor, remove_dead_nodes


class RewriteRule(Protocol):
    """What the driver needs from a rule."""

    @property
    def name(self) -> str: ...

    def apply(self, root: Node) -> bool:
        """Rewrite the graph at a node, and return whether that was done. The rule reports its edits to the driver."""


class RewriteDriver:
    """Visits nodes in topological order, and tries rules on each.

    With `to_fixed_point`, it also visits new nodes, and visits a node again when a neighbour has changed. Without,
    it makes one pass, and so ends whatever the rules are.
    """

    def __init__(self, order: Iterable[Node], to_fixed_point: bool) -> None:
        self.ranks = {node: rank for rank, node in enumerate(order)}
        """The nodes' places in topological order. No node has a lower rank than one that it depends on."""
        self._to_fixed_point = to_fixed_point
        self._serial = itertools.count()
        self._heap = [(rank, next(self._serial), node) for node, rank in self.ranks.items()]
        self._waiting = set(self.ranks)

    def run(self, rules_for: Callable[[Node], Iterable[RewriteRule]]) -> Counter[str]:
        """At each node, try its rules until one applies. Returns how often each rule did."""
        applied: Counter[str] = Counter()
        while self._heap:
            node = heapq.heappop(self._heap)[2]
            self._waiting.discard(node)
            for rule in rules_for(node) if node.is_present else ():
                if rule.apply(node):
                    applied[rule.name] += 1
                    break
        return applied

    def place(self, nodes: Sequence[Node], rank: int) -> None:
        """Give new or moved nodes their rank."""
        self.ranks |= dict.fromkeys(nodes, rank)
        self.revisit(nodes)

    def revisit(self, nodes: Iterable[Node]) -> None:
        """Report nodes on which a rule may now apply that did not before."""
        for node in nodes if self._to_fixed_point else ():
            if node not in self._waiting:
                self._waiting.add(node)
                heapq.heappush(self._heap, (self.ranks[node], next(self._serial), node))

    def release(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Report tensors that have lost a reader, and remove the nodes that are now dead.

        Returns these tensors, and all others that have lost a reader as a result.
        """
        released = [*reversed(tensors), *remove_dead_nodes(t.producer for t in tensors if t.producer is not None)]
        # Many rules apply only to a tensor that has a single reader.
        self.revisit(reader for tensor in released if len(tensor.readers) == 1 for reader in tensor.readers)
        return released

    def precedes(self, tensor: Tensor, node: Node) -> bool:
        """Whether it is certain that a tensor does not depend on a node."""
        return tensor.producer is None or self.ranks[tensor.producer] < self.ranks[node]
