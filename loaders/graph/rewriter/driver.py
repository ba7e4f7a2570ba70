"""The driver that applies rewrite rules to a graph, for both `Rewrite` and `Simplify`."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from onnxchain.loaders.graph.ir import Node, Tensor, remove_dead_nodes


class RewriteDriver:
    """Visits nodes in topological order, and tries rules on each.

    With `to_fixed_point`, the driver also visits new nodes, and revisits a node when a neighbour has changed. Otherwise
    it makes a single pass, which terminates whatever the rules do.
    """

    def __init__(self, order: Iterable[Node], to_fixed_point: bool) -> None:
        self.ranks = {node: rank for rank, node in enumerate(order)}
        """Each node's position in topological order. No node has a lower rank than one that it depends on."""
        self._to_fixed_point = to_fixed_point
        self._serial = itertools.count()
        self._heap = [(rank, next(self._serial), node) for node, rank in self.ranks.items()]
        self._waiting = set(self.ranks)

    def run(self, rewrite: Callable[[Node], str | None]) -> Counter[str]:
        """Call `rewrite` at each node, and count the names that it returns, such as that of the rule that applied.

        `rewrite` must report its edits to the driver.
        """
        outcomes: Counter[str] = Counter()
        while self._heap:
            node = heapq.heappop(self._heap)[2]
            self._waiting.discard(node)
            if node.is_present and (outcome := rewrite(node)):
                outcomes[outcome] += 1
        return outcomes

    def place(self, nodes: Sequence[Node], rank: int) -> None:
        """Assign a rank to new or moved nodes, and queue them as `revisit` does."""
        self.ranks |= dict.fromkeys(nodes, rank)
        self.revisit(nodes)

    def revisit(self, nodes: Iterable[Node]) -> None:
        """Queue nodes on which a rule may have become applicable. This does nothing without `to_fixed_point`."""
        for node in nodes if self._to_fixed_point else ():
            if node not in self._waiting:
                self._waiting.add(node)
                heapq.heappush(self._heap, (self.ranks[node], next(self._serial), node))

    def release(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Report tensors that have lost a consumer, and remove the nodes that are dead as a result.

        Returns the given tensors, and all others that lost a consumer through those removals.
        """
        released = [*reversed(tensors), *remove_dead_nodes(t.producer for t in tensors if t.producer is not None)]
        # Many rules apply only to a tensor that has a single consumer.
        self.revisit(reader for tensor in released if len(tensor.readers) == 1 for reader in tensor.readers)
        return released

    def precedes(self, tensor: Tensor, node: Node) -> bool:
        """Whether it is certain that a tensor does not depend on a node."""
        return tensor.producer is None or self.ranks[tensor.producer] < self.ranks[node]
