"""Dead code elimination."""

from __future__ import annotations

from onnxchain.loaders.graph.ir import Scope, remove_dead_nodes, remove_unused_initializers


def eliminate_dead_code(scope: Scope) -> None:
    """Remove the nodes and initializers that no output depends on, in subgraphs too. Inputs and their defaults stay."""
    remove_dead_nodes(node for inner in scope.walk() for node in inner.nodes)
    remove_unused_initializers([tensor for inner in scope.walk() for tensor in inner.stored])
