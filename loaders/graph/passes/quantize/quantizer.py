"""Writing a graph with a scheme for each layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnxchain.errors import listed
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Tensor, edits, remove_dead_nodes, remove_unused_initializers
from onnxchain.loaders.graph.passes.quantize.dynamic import FUSED_OPS, Dynamic, DynamicWriter
from onnxchain.loaders.graph.passes.quantize.layers import Layer, find_layers
from onnxchain.loaders.graph.passes.quantize.qdq import Calibration, Static, StaticWriter
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.weight_only import grid_for, write_dequantized, write_for_runtime
from onnxchain.loaders.graph.passes.quantize.weight_store import Constants, QuantizedWeights

Scheme = Grid | Dynamic | Static
"""How a node is quantized. A `Grid` stands for its weight alone."""
_VOCABULARY = 4096


@dataclass
class Quantizer:
    """Quantizes a prepared graph, or any number of copies of it in different ways."""

    target: str
    weights: QuantizedWeights
    calibration: Calibration = field(default_factory=Calibration)

    def apply(self, graph: Graph, schemes: Mapping[str, Scheme]) -> None:
        """Quantize the nodes whose first outputs have the given names."""
        layers, constants = find_layers(graph), Constants()
        keyed = ((next((t.name for t in node.outputs if t), ""), node) for node in graph.index.main.running_order())
        nodes = {node: schemes[key] for key, node in keyed if key in schemes}
        sources = list(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor))
        sources += (
            tensor for node in nodes for output in node.outputs for r in output.readers for tensor in r.inputs if tensor
        )
        by_node = {layer.node: layer for key, layer in layers.items() if key in schemes}
        tied = tied_weights(by_node.values())
        static = {node: scheme for node, scheme in nodes.items() if isinstance(scheme, Static)}
        StaticWriter(self.calibration, self.target, self.weights, constants).write(static, by_node)
        dynamic = DynamicWriter(self.weights, constants)
        for node, scheme in nodes.items():
            if isinstance(scheme, Dynamic) and node.op in FUSED_OPS:
                dynamic.write_fused(node, scheme)
            elif isinstance(scheme, Dynamic):
                dynamic.write(by_node[node], scheme, by_node[node].weight in tied and not by_node[node].is_transposed)
            elif isinstance(scheme, Grid) and scheme.block and self.target == "onnxruntime":
                write_for_runtime(by_node[node], scheme, self.weights, constants)
            elif isinstance(scheme, Grid) and by_node[node].kind == "table" and self.target == "onnxruntime":
                dynamic.write(by_node[node], Dynamic(), False)  # it would dequantize the whole table in each run
            elif isinstance(scheme, Grid):
                layer = by_node[node]
                by_columns = layer.kind == "matrix" and (bool(scheme.block) or layer.is_transposed)
                write_dequantized(layer, scheme, self.weights, constants, by_columns)
        released = remove_dead_nodes(tensor.producer for tensor in sources if tensor.producer)
        _freeze_unused_defaults(graph, [layer.weight for layer in by_node.values()])
        remove_unused_initializers([*sources, *released])


def _freeze_unused_defaults(graph: Graph, weights: list[Tensor]) -> None:
    main = graph.index.main
    if fixed := [tensor for tensor in dict.fromkeys(weights) if tensor.is_input and not tensor.is_used]:
        edits.set_inputs(main, [port for port in main.input_ports if port.tensor not in fixed])
        graph.notes.append(
            f"quantized the defaults of {listed([t.name for t in fixed], 4)}, which can no longer be fed"
        )


def tied_weights(layers: Collection[Layer]) -> set[Tensor]:
    """Return the embeddings that are also the weight of a head."""
    return {layer.weight for layer in layers if layer.kind == "table"} & {
        layer.weight for layer in layers if layer.kind == "matrix"
    }


def weight_grids(layers: Collection[Layer], bits: int, block_size: int, target: str) -> dict[str, Grid]:
    """Return the grid for each layer that can take one, by key.

    A vocabulary that is tied to the head gets 8 bits, since its errors go straight into the logits.
    """
    tied, grids = tied_weights(layers), {}
    for layer in layers:
        is_tied = layer.weight in tied and not layer.is_transposed
        is_vocabulary = is_tied and layer.shape[0] >= _VOCABULARY
        like = (
            next(other for other in layers if other.weight is layer.weight and other.kind == "table")
            if is_tied
            else layer
        )
        grid = grid_for(
            like, 8 if is_vocabulary else bits, max(block_size, 128) if is_vocabulary else block_size, target
        )
        if grid is not None or layer.kind == "table":
            grids[layer.key] = grid or Grid()
    return grids


def least_opset(layers: Collection[Layer], schemes: Mapping[str, Scheme], target: str) -> int:
    """Return the lowest opset that has the ops for some schemes."""
    needs = [11]
    for layer in (layer for layer in layers if layer.key in schemes):
        scheme = schemes[layer.key]
        if isinstance(scheme, Static) or (
            isinstance(scheme, Grid) and (target != "onnxruntime" or layer.kind == "conv")
        ):
            needs.append(21 if isinstance(scheme, Grid) and scheme.block else 13 if layer.dtype.itemsize == 4 else 19)
    return max(needs)
