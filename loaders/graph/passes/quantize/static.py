"""Choosing the nodes that static quantization covers."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.opset_change import raise_opset
from onnxchain.loaders.graph.passes.quantize.calibration import Covered, Observe, calibrate, nodes_of
from onnxchain.loaders.graph.passes.quantize.float_layers import kept_nodes
from onnxchain.loaders.graph.passes.quantize.integer_nodes import activations, nodes_between
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers, prepare_for_quantizing
from onnxchain.loaders.graph.passes.quantize.qdq import Static
from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, weight_bits
from onnxchain.loaders.graph.passes.quantize.statistics import Method
from onnxchain.loaders.graph.passes.quantize.views import find_views
from onnxchain.loaders.graph.passes.quantize.weight_only import WeightOnly
from onnxchain.loaders.graph.passes.simplify.simplifier import PASSES, RULES, simplify_model
from onnxchain.loaders.graph.target import Target

_FOLDING = ("drop_identity", "fold_batch_norm", "fold_bias", "fold_pad", "fold_scale", "fuse_hard_sigmoid")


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
        notes = len(graph.notes)
        simplify_model(graph, [name for name in (*RULES, *PASSES) if name not in _FOLDING])
        del graph.notes[notes:]
        if target.edits_integers:
            _expand_hard_swish(graph)
    return {node.outputs[0].name for node in graph.nodes() if node.name in names and node.outputs}


def _expand_hard_swish(graph: Graph) -> None:
    """Only its two halves can run in integers."""
    for node in [node for node in graph.nodes() if node.op == "HardSwish"]:
        new, x = NodeBuilder(node.scope, node.outputs[0].name), node.inputs[0]
        new.replace(node, new.op("Mul", x, new.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)))


def static_nodes(graph: Graph, kept: Collection[str], target: Target) -> Covered:
    """Return what static quantization covers."""
    analysis, layers = Analysis(graph.index), [layer for layer in _float32_layers(graph, kept) if layer.kind != "table"]
    views = find_views(analysis) if target.edits_integers else {}
    between = [node.outputs[0].name for node in nodes_between(analysis, layers, views, target)]
    between = [key for key in between if key not in kept]
    keys = {layer.key for layer in layers}.union(key for key in between if key not in views)
    return Covered(keys, {key: views[key] for key in between if key in views})


def static_schemes(
    graph: Graph,
    kept: Collection[str],
    covered: Covered,
    observe: Observe,
    quantizer: Quantizer,
    method: Method,
    reduce_range: bool | None,
) -> dict[str, Scheme]:
    """Smooth and calibrate a graph. Return the schemes of the nodes that a feed reached, and of its embeddings."""
    reduce_range = reduce_range if quantizer.target.activation_bits == 8 else bool(reduce_range)
    grid = Grid(weight_bits(graph, reduce_range, quantizer.target))
    scheme = Static(grid, calibrate(graph, observe, covered, grid, method, quantizer))
    schemes, missed = dict[str, Scheme](), []
    for node in nodes_of(graph, covered.keys):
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
