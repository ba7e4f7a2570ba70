"""Topological sort, without recursion, so that a chain of any length can be sorted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from onnxchain.errors import InputError

_Node = TypeVar("_Node")


def sort_topologically(nodes: Iterable[_Node], producers: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """Return the given nodes and all nodes that they depend on, each after its producers.

    Nodes that are already in order keep that order. A cycle raises `InputError`.
    """
    done: dict[_Node, None] = {}
    for start in nodes:
        if start in done:
            continue
        for producer in producers(start):
            if producer not in done:
                break
        else:  # nearly every node of a model that is in order
            done[start] = None
            continue
        path, waiting = [start], {start: iter(producers(start))}
        while path:
            node = path[-1]
            for producer in waiting[node]:
                if producer in waiting:
                    raise _cycle_error(path[path.index(producer) :])
                if producer not in done:
                    path.append(producer)
                    waiting[producer] = iter(producers(producer))
                    break
            else:
                done[path.pop()] = None
                del waiting[node]
    return list(done)


def _cycle_error(cycle: Sequence[object]) -> InputError:
    through = f", by way of {cycle[1]} ({len(cycle)} nodes in all)" if len(cycle) > 1 else ""
    return InputError(f"the graph has a cycle: {cycle[0]} depends on its own output{through}.")
