"""The nodes that rules have yet to look at."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Node, Tensor
from onnxchain.loaders.graph.passes.dead_code import is_dead


class WorkList:
    """Gives the earliest waiting node first. A node waits again only when something beside it has changed."""

    def __init__(self, running_order: Iterable[Node]) -> None:
        # No node has a lower rank than one that it depends on. A new node takes that of the one it stands in for.
        self._rank = {node: rank for rank, node in enumerate(running_order)}
        self._serial = itertools.count()
        self._heap = [(rank, next(self._serial), node) for node, rank in self._rank.items()]
        self._waiting = set(self._rank)

    def __iter__(self) -> Iterator[Node]:
        while self._heap:
            node = heapq.heappop(self._heap)[2]
            self._waiting.discard(node)
            if node.is_present:
                yield node

    def add(self, node: Node, *replaced: Node) -> None:
        self._rank[node] = min(self._rank[old] for old in replaced)
        self.revisit([node])

    def revisit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._waiting:
                self._waiting.add(node)
                heapq.heappush(self._heap, (self._rank[node], next(self._serial), node))

    def precedes(self, tensor: Tensor, node: Node) -> bool:
        """Whether it is sure that a tensor does not depend on a node."""
        return tensor.producer is None or self._rank[tensor.producer] < self._rank[node]

    def release(self, tensors: list[Tensor]) -> None:
        """These have lost a reader. Drop what is now dead, and look again at each reader that now has one to itself."""
        while tensors:
            tensor = tensors.pop()
            if (node := tensor.producer) is not None and is_dead(node):
                tensors += node.dependencies()
                edits.remove_node(node)
            elif len(tensor.readers) == 1:
                self.revisit(tensor.readers)
