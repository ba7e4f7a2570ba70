"""Which provider of a session runs each node."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from onnxchain.errors import BackendError, listed, one_line

CPU = "CPUExecutionProvider"
RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
SIZE_NODES = "onnxchain_size_nodes"
"""The attribute of a session with the names of the nodes that compute sizes. Their place is the CPU."""
_PERMUTES_SIZES = re.compile(r"Gather(_token_\d+)?")
"""The name of a node that ONNX Runtime adds to reorder a shape, as it changes the layout of a model."""


def require_work(session: Any) -> None:
    """Raise if the preferred provider has taken no node. The later ones are fallbacks, which need not take any."""
    preferred, nodes = session.get_providers()[0], _nodes_by_provider(session)
    if nodes and preferred not in nodes:
        ops = Counter(node.op_type for each in nodes.values() for node in each)
        raise BackendError(
            f"{preferred} started, but takes no node of this model, so {listed(nodes)} would run all of it. "
            f"The model's ops are {listed(ops, 6)}. Choose another provider, or set allow_idle_provider."
        )


def fallback_warnings(session: Any) -> list[str]:
    """Describe the nodes that the requested providers have left to the CPU, apart from shape arithmetic."""
    preferred, expected = session.get_providers()[0], set(getattr(session, SIZE_NODES, ()))
    nodes = {} if preferred == CPU else _nodes_by_provider(session)
    if not (
        left := [
            node for node in nodes.get(CPU, ()) if not (node.name in expected or _PERMUTES_SIZES.fullmatch(node.name))
        ]
    ):
        return []
    ops = ", ".join(f"{count:,} {op}" for op, count in Counter(node.op_type for node in left).most_common())
    names = listed((node.name for node in left if node.name), 8)
    total = sum(map(len, nodes.values()))
    return [f"{len(left):,} of {total:,} nodes fell back from {preferred} to the CPU ({ops}){names and ': '}{names}"]


def _nodes_by_provider(session: Any) -> dict[str, list[Any]]:
    """The result is empty for a session that has not recorded its assignment, and for an old ONNX Runtime."""
    nodes: dict[str, list[Any]] = {}
    find_parts = getattr(session, "get_provider_graph_assignment_info", None)
    try:
        parts = find_parts() if find_parts else []
    except Exception as error:  # ONNX Runtime's errors share no narrower type
        if RECORD_ASSIGNMENT in str(error):
            return nodes
        raise BackendError(f"ONNX Runtime cannot tell which provider runs each node: {one_line(error)}") from error
    for part in parts:
        nodes.setdefault(part.ep_name, []).extend(part.get_nodes())
    return nodes
