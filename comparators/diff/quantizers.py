"""See through quantization: align a float graph with its quantized form as if that had no Q/DQ nodes."""

from __future__ import annotations

from onnxchain.comparators.diff.alignment import Alignment
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, edits

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_CLAMPS = ("Relu", "Clip")
"""Ops that a quantizer drops, because the range of the next Q node has the same effect."""
_NORM = "BatchNormalization"


def is_qdq(node: Node) -> bool:
    return node.op_type in _QDQ


def before_quantizers(tensor: Tensor) -> Tensor:
    """Return the tensor from which a chain of Q and DQ nodes makes this one, or else the tensor itself."""
    while tensor.producer is not None and is_qdq(tensor.producer):
        tensor = tensor.producer.inputs[0]
    return tensor


def bypass_quantization(old: Graph, new: Graph) -> dict[Tensor, list[Tensor]]:
    """Remove the nodes that a quantizer adds or drops from both graphs, which then have one structure and cannot run.

    Return for each remaining tensor the chain of tensors that it stands for.
    """
    skipped = {*_QDQ, *_CLAMPS, *({_NORM} - {node.op for node in new.nodes()})}
    scopes = [scope for graph in (old, new) for scope in graph.index.main.walk()]
    chains = {tensor: [tensor] for scope in scopes for tensor in scope.tensors.values()}
    for node in (node for scope in scopes for node in scope.sorted_nodes()):
        if node.op_type in skipped and (is_qdq(node) or len(node.inputs[0].readers) == 1):
            source, result = node.inputs[0], node.outputs[0]
            edits.remove_node(node)
            edits.alias(result, source)
            chains[source] += chains[result]
            chains[result] = chains[result] if source.is_defined else chains[source]
    return chains


def align_through_quantizers(old: Graph, new: Graph) -> Alignment:
    """Pair the float tensors of a quantized main graph with a float one's, on both sides of each Q/DQ pair."""
    copies = old.copy(), new.copy()
    real = {
        tensor: graph.index.main.tensors.get(name, tensor)
        for graph, copy in zip((old, new), copies, strict=True)
        for name, tensor in copy.index.main.tensors.items()
    }
    chains, found, alignment = bypass_quantization(*copies), Alignment(), Alignment()
    found.align(copies[0].index.main, copies[1].index.main)
    for pair in found.pairs.items():
        ours, theirs = ([real[tensor] for tensor in chains[each] if tensor in real] for each in pair)
        clamp = next((i for i, tensor in enumerate(theirs) if i and _op(tensor) in _CLAMPS), len(theirs))
        clamps_at = _CLAMPS if any(_op(tensor) in _CLAMPS for tensor in ours[1:]) else _QDQ
        is_clamped = False
        for position, tensor in enumerate(ours):
            is_clamped |= position > 0 and _op(tensor) in clamps_at
            if not position or _op(tensor) != _QDQ[0]:
                alignment.force_pair(tensor, theirs[-1] if is_clamped else theirs[clamp - 1])
    return alignment


def _op(tensor: Tensor) -> str:
    return tensor.producer.op_type if tensor.producer else ""
