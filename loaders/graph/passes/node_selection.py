"""Selection of nodes by op type or by name pattern."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypeAlias

from onnx import defs

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node
from onnxchain.name_patterns import matching


def select_nodes(graph: Graph, op_types: Iterable[str] | None, patterns: Iterable[str] | None) -> set[Node]:
    """Return the nodes that have one of the op types or match a pattern, and all nodes in their subgraphs.

    A pattern is a name or a glob, and is matched against the names of each node and of its outputs.
    """
    nodes = list(graph.nodes())
    present = {node.op_type for node in nodes}
    chosen: set[Node] = set()
    for op_type in as_list(op_types):
        # One list may serve many models, so a standard op that this model lacks is not an error.
        if op_type not in present and not defs.has(op_type):
            raise InputError(f"unknown op type {op_type!r}.{did_you_mean(op_type, present)}")
        chosen.update(node for node in nodes if node.op_type == op_type)
    by_name: dict[str, list[Node]] = {}
    for node in nodes:
        for name in filter(None, {node.name, *(tensor.name for tensor in node.outputs)}):
            by_name.setdefault(name, []).append(node)
    for pattern in as_list(patterns):
        if not (names := matching(pattern, by_name)):
            raise InputError(f"unknown node {pattern!r}.{did_you_mean(pattern, by_name)}")
        chosen.update(node for name in names for node in by_name[name])
    return chosen.union(inner for node in chosen for body in node.subgraphs for s in body.walk() for inner in s.nodes)


Raised: TypeAlias = Mapping[str, Literal["weights", "float"]]
"""Nodes by their first output. With `weights`, only a node's weights are rounded, and with `float` nothing is."""


def require_raisable(raised: Raised, keys: Collection[str]) -> None:
    for key, kind in raised.items():
        if key not in keys:
            raise InputError(f"raise_nodes has {key!r}, which no node of this step gives.{did_you_mean(key, keys)}")
        if kind not in ("weights", "float"):
            raise InputError(f"raise_nodes takes 'weights' or 'float' for a node, not {kind!r}.")
