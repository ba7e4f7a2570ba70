"""Find a small set of nodes that still reproduces a failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxchain.loaders.graph.ir import Node

StillFails = Callable[[Sequence[Node]], bool]
_MAX_REMOVALS = 150


def shortest_prefix(nodes: Sequence[Node], fails: StillFails) -> Sequence[Node]:
    """Bisect for the shortest prefix of `nodes` that fails. The whole sequence must be known to fail."""
    good, bad = 0, len(nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if fails(nodes[:middle]) else (middle, bad)
    return nodes[:bad]


def minimize_nodes(nodes: Sequence[Node], fails: StillFails) -> Sequence[Node]:
    """Remove nodes from a failing sequence while it still fails, as in delta debugging.

    The last node should be the one that triggers the failure. This first bisects for the shortest failing suffix, and
    then tries to remove ever smaller ranges of nodes.
    """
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
