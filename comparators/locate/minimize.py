"""The fewest nodes that still show a failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxchain.loaders.graph.ir import Node

StillFails = Callable[[Sequence[Node]], bool]
_MAX_REMOVALS = 150


def shortest_prefix(nodes: Sequence[Node], fails: StillFails) -> Sequence[Node]:
    """Bisect for the node with which a failure sets in. All the nodes together are known to fail."""
    good, bad = 0, len(nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if fails(nodes[:middle]) else (middle, bad)
    return nodes[:bad]


def minimize_nodes(nodes: Sequence[Node], fails: StillFails) -> Sequence[Node]:
    """Drop nodes from a failing run that ends in the node that matters: its start, then ever smaller stretches."""
    if len(nodes) > 1 and fails(nodes[-1:]):
        return nodes[-1:]
    nodes = shortest_prefix(nodes[::-1], lambda tail: fails(tail[::-1]))[::-1]
    width, tries = len(nodes) // 2, 0
    while width:
        start = 0
        while start < len(nodes) and tries < _MAX_REMOVALS:
            rest, tries = [*nodes[:start], *nodes[start + width :]], tries + 1
            if rest and fails(rest):
                nodes = rest
            else:
                start += width
        width //= 2
    return nodes
