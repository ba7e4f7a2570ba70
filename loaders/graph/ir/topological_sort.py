"""The order in which nodes can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxchain.errors import InputError
from onnxchain.loaders.graph.ir.builder import Index
from onnxchain.loaders.graph.ir.core import Node, Scope


def sorted_nodes(scope: Scope, wanted: Iterable[Node] | None = None) -> list[Node]:
    """The nodes of a scope, or the wanted ones and what they need, each after its producers.

    Nodes that are in order already keep their places.
    """

    def producers(node: Node) -> Iterator[Node]:
        return (t.producer for t in node.dependencies() if t.producer is not None and t.scope is scope)

    done: dict[Node, None] = {}
    for start in scope.nodes if wanted is None else wanted:
        if start in done:
            continue
        path, waiting = [start], {start: producers(start)}
        while path:
            node = path[-1]
            for producer in waiting[node]:
                if producer in waiting:
                    raise _cycle_error(path[path.index(producer) :])
                if producer not in done:
                    path.append(producer)
                    waiting[producer] = producers(producer)
                    break
            else:
                done[path.pop()] = None
                del waiting[node]
    return list(done)


def sort_nodes(index: Index) -> None:
    """Put the nodes of every scope in order."""
    for scope in list(index.main.walk()):
        scope.nodes = dict.fromkeys(sorted_nodes(scope))
    index.edited = True


def running_order(scope: Scope) -> Iterator[Node]:
    """All nodes within a scope, those of a subgraph before the node that holds it."""
    for node in sorted_nodes(scope):
        for inner in node.subgraphs:
            yield from running_order(inner)
        yield node


def _cycle_error(cycle: list[Node]) -> InputError:
    through = f", by way of {cycle[1]} ({len(cycle)} nodes in all)" if len(cycle) > 1 else ""
    return InputError(f"the graph has a cycle: {cycle[0]} depends on its own output{through}.")
