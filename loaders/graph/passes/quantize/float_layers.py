"""What a quantizer leaves in floats: what the user keeps, what has to stay exact, and what it has no form for."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from onnx import TensorProto

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_or_default_value
from onnxchain.loaders.graph.passes.exact_nodes import exact_nodes
from onnxchain.loaders.graph.passes.node_selection import select_nodes
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_LARGE_VALUES = 4096
_LARGE_SHARE = 0.01
"""In floats, this share of the weights is 7% of a model with 4 bits."""


def kept_nodes(graph: Graph, keep_ops: Sequence[str] | None, keep_nodes: Sequence[str] | None) -> set[Node]:
    """Return the nodes that the user keeps, and the layers that compute angles, sines, indices or sizes."""
    kept, layers = set(select_nodes(graph, keep_ops, keep_nodes)), find_layers(graph).values()
    exact = exact_nodes(Analysis(graph.index), list(graph.index.main.running_order()))
    found = [layer for layer in layers if layer.node not in kept and (layer.node in exact or _is_rotation(layer))]
    if large := [layer.name for layer in found if not layer.is_small_table]:
        note = f"left {listed(large, 3)} in floats, since angles, indices or sizes are computed from it"
        graph.notes += [] if note in graph.notes else [note]
    return kept | {layer.node for layer in found}


def _is_rotation(layer: Layer) -> bool:
    """Return whether a table holds the sines or cosines of positions. Those of position 0 are all 0, or all 1."""
    if layer.kind != "table" or not any(reader.op_type in ("Mul", "RotaryEmbedding") for reader in _uses(layer.node)):
        return False
    rows = next(layer.slabs())
    return bool(rows[0].min() == rows[0].max() and rows[0, 0] in (0, 1) and 0.99 < abs(rows).max() <= 1)


def _uses(node: Node) -> list[Node]:
    """Return the nodes that compute with a node's result, past any change of its form."""
    tensors, found = list[Tensor](node.outputs), []
    for reader in (reader for tensor in tensors for reader in tensor.readers):
        if reader.op in op_traits.SELECTIONS or reader.op in ("Cast", "Concat"):
            tensors += (tensor for tensor in reader.outputs if tensor not in tensors)
        else:
            found.append(reader)
    return found


def warn_of_float_weights(graph: Graph, handled: Collection[Node]) -> None:
    """Name the large weights of the nodes that are not `handled`. Call this before the others are quantized."""
    layers = {layer.node: layer.weight for layer in find_layers(graph).values()}
    done = {tensor for node in handled for tensor in (*node.inputs, layers.get(node))}
    stored = ((t, stored_or_default_value(t)) for scope in graph.index.main.walk() for t in scope.tensors.values())
    sizes = {t: math.prod(value.dims) for t, value in stored if value is not None and value.data_type in _FLOATS}
    least = max(_LARGE_VALUES, _LARGE_SHARE * sum(sizes.values()))
    left = {
        tensor: next(iter(tensor.readers))
        for tensor in sorted(sizes, key=lambda tensor: -sizes[tensor])
        if tensor not in done and tensor.readers and not any(op_traits.is_quantized(r.op_type) for r in tensor.readers)
    }
    if (total := sum(sizes[tensor] for tensor in left if sizes[tensor] >= _LARGE_VALUES)) >= least:
        tensor, reader = next(iter(left.items()))
        graph.warn(
            f"{total / sum(sizes.values()):.0%} of the weights stay in floats, since this step has no form for their "
            f"nodes. The largest is {tensor.name!r}, of {reader}"
        )
