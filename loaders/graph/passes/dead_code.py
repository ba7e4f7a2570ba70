"""Removal of what no output depends on."""

from __future__ import annotations

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Node, Scope
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes


def prune(scope: Scope) -> None:
    """Drop dead nodes and unused initializers, in subgraphs too. Inputs stay, and so do their defaults."""
    for node in reversed(sorted_nodes(scope)):
        if is_dead(node):
            edits.remove_node(node)
        else:
            for inner in node.subgraphs:
                prune(inner)
    annotated = {
        entry.value for note in scope.proto.quantization_annotation for entry in note.quant_parameter_tensor_names
    }
    for tensor in list(scope.stored):
        if not (tensor.is_used or tensor.is_fed or tensor.name in annotated):
            edits.unstore(tensor)


def is_dead(node: Node) -> bool:
    """Whether nothing reads a node's outputs. A node with none can only be there for its effects."""
    return bool(node.outputs) and not any(tensor.is_used for tensor in node.outputs)
