"""Dead code elimination on the index: removing unused nodes and initializers."""

from __future__ import annotations

from collections.abc import Iterable

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Node, Scope, Tensor


def eliminate_dead_code(scope: Scope) -> None:
    """Remove the nodes and initializers that no output depends on, in subgraphs too. Inputs and their defaults stay."""
    remove_dead_nodes(node for inner in scope.walk() for node in inner.nodes)
    remove_unused_initializers([tensor for inner in scope.walk() for tensor in inner.stored])


def is_dead(node: Node) -> bool:
    """Whether none of a node's outputs is used. A node without outputs exists for its side effects and is not dead."""
    for tensor in node.outputs:
        if tensor.readers or tensor.output_count:
            return False
    return bool(node.outputs)


def remove_dead_nodes(candidates: Iterable[Node]) -> list[Tensor]:
    """Remove the candidates that are dead, and then every producer that becomes dead as a result.

    Returns the tensors that have lost a consumer.
    """
    pending = list(candidates)
    released: list[Tensor] = []
    while pending:
        node = pending.pop()
        if is_dead(node) and node.is_present:
            needed = node.dependencies()
            edits.remove_node(node)
            released += needed
            pending += (tensor.producer for tensor in needed if tensor.producer is not None)
    return released


def remove_unused_initializers(candidates: Iterable[Tensor]) -> None:
    """Remove the candidates that are unused initializers. Defaults of inputs and quantization parameters are kept."""
    parameters: dict[Scope, set[str]] = {}
    for tensor in candidates:
        if tensor.is_stored and not (tensor.is_used or tensor.is_fed):
            if tensor.scope not in parameters:
                annotations = tensor.scope.proto.quantization_annotation
                parameters[tensor.scope] = {e.value for a in annotations for e in a.quant_parameter_tensor_names}
            if tensor.name not in parameters[tensor.scope]:
                edits.remove_initializer(tensor)
