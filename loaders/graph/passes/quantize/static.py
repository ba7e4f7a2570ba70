"""Choosing the nodes that static quantization covers."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxchain.errors import listed
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.passes.opset_change import raise_opset
from onnxchain.loaders.graph.passes.quantize.calibration import Observe, calibrate, nodes_of
from onnxchain.loaders.graph.passes.quantize.float_layers import kept_nodes
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers, prepare_for_quantizing
from onnxchain.loaders.graph.passes.quantize.qdq import Static, activations, nodes_between
from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, weight_bits
from onnxchain.loaders.graph.passes.quantize.statistics import Method
from onnxchain.loaders.graph.passes.quantize.weight_only import WeightOnly
from onnxchain.loaders.graph.passes.simplify.simplifier import PASSES, RULES, simplify_model
from onnxchain.loaders.graph.target import Target


def prepare_static(
    graph: Graph, target: Target, keep_ops: Sequence[str] | None, keep_nodes: Sequence[str] | None
) -> set[str]:
    """Fold what would come between a layer and its quantization. Return the keys of the nodes that the user keeps."""
    prepare_for_quantizing(graph)
    kept = kept_nodes(graph, keep_ops, keep_nodes)
    for node in kept:  # a layer keeps its name as it absorbs a batch norm, but not that of its output
        node.name = node.name or graph.index.fresh_node_name(node.op_type)
    names = {node.name for node in kept}
    if any(layer.dtype.itemsize == 4 for layer in find_layers(graph).values()):
        if target.activation_bits == 16:
            raise_opset(graph, 21, "which 16-bit activations need")
        raise_opset(graph, 13, "which a scale for each channel needs")
        notes, wanted = len(graph.notes), ("drop_identity", "fold_batch_norm", "fold_pad")
        simplify_model(graph, [name for name in (*RULES, *PASSES) if name not in wanted])
        del graph.notes[notes:]
    return {node.outputs[0].name for node in graph.nodes() if node.name in names and node.outputs}


def static_keys(graph: Graph, kept: Collection[str], target: Target) -> list[str]:
    """Return the keys of the nodes that static quantization covers."""
    layers = [layer for layer in _float32_layers(graph, kept) if layer.kind != "table"]
    between = (node.outputs[0].name for node in nodes_between(graph, layers, target))
    return [*(layer.key for layer in layers), *(key for key in between if key not in kept)]


def static_schemes(
    graph: Graph,
    kept: Collection[str],
    observe: Observe,
    quantizer: Quantizer,
    method: Method,
    reduce_range: bool | None,
) -> dict[str, Scheme]:
    """Smooth and calibrate a graph. Return the schemes of the nodes that a feed reached, and of its embeddings."""
    keys = set(static_keys(graph, kept, quantizer.target))
    reduce_range = reduce_range if quantizer.target.activation_bits == 8 else bool(reduce_range)
    grid = Grid(weight_bits(graph, reduce_range, quantizer.target))
    scheme = Static(grid, calibrate(graph, observe, keys, grid, method, quantizer))
    schemes, missed = dict[str, Scheme](), []
    for node in nodes_of(graph, keys):
        if all(tensor.name in scheme.calibration.ranges for tensor in activations([node], quantizer.target)):
            schemes[node.outputs[0].name] = scheme
        else:
            missed.append(node.name or node.outputs[0].name)
    if missed:
        graph.notes.append(f"left {listed(missed, 3)} in floats, since no feed ran there")
    tables = (layer for layer in _float32_layers(graph, kept) if layer.kind == "table" and not layer.is_small_table)
    return schemes | {layer.key: WeightOnly(Grid()) for layer in tables}


def _float32_layers(graph: Graph, kept: Collection[str]) -> list[Layer]:
    return [layer for key, layer in find_layers(graph).items() if key not in kept and layer.dtype.itemsize == 4]
