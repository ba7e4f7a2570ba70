"""Writing a graph with a scheme for each layer."""

from __future__ import annotations

from collections.abc import Mapping

from onnxchain.errors import listed
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Tensor, edits, remove_dead_nodes, remove_unused_initializers
from onnxchain.loaders.graph.passes.opset_change import raise_opset
from onnxchain.loaders.graph.passes.quantize.dynamic import INTEGER_OPSET
from onnxchain.loaders.graph.passes.quantize.layers import find_layers
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, WriteContext
from onnxchain.loaders.graph.passes.quantize.weight_store import QuantizedWeights
from onnxchain.loaders.graph.target import Target


class Quantizer:
    """Quantizes a prepared graph, or any number of copies of it in different ways."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self.weights = target, QuantizedWeights(graph.weights)

    def raise_opset(self, graph: Graph, *choices: Mapping[str, Scheme]) -> None:
        """Convert a graph to the lowest opset that has the ops for each of some choices of schemes."""
        layers = find_layers(graph)
        needs = (
            s.least_opset(layers[key], self.target) for each in choices for key, s in each.items() if key in layers
        )
        raise_opset(graph, max(needs, default=INTEGER_OPSET), "which the quantized layers need")

    def apply(self, graph: Graph, schemes: Mapping[str, Scheme]) -> None:
        """Quantize the nodes whose first outputs have the given names."""
        keyed = ((next((t.name for t in node.outputs if t), ""), node) for node in graph.index.main.running_order())
        nodes = {node: schemes[key] for key, node in keyed if key in schemes}
        near = [*nodes, *(reader for node in nodes for output in node.outputs for reader in output.readers)]
        sources = list(dict.fromkeys(tensor for node in near for tensor in node.inputs if tensor))
        layers = {layer.node: layer for key, layer in find_layers(graph).items() if key in schemes}
        context = WriteContext(self.target, self.weights, layers)
        for kind in dict.fromkeys(type(scheme) for scheme in schemes.values()):
            if own := {node: scheme for node, scheme in nodes.items() if type(scheme) is kind}:
                kind.write(context, own)
        released = remove_dead_nodes(tensor.producer for tensor in sources if tensor.producer)
        _freeze_unused_defaults(graph, [layer.weight for layer in layers.values()])
        remove_unused_initializers([*sources, *released])


def _freeze_unused_defaults(graph: Graph, weights: list[Tensor]) -> None:
    main = graph.index.main
    if fixed := [tensor for tensor in dict.fromkeys(weights) if tensor.is_input and not tensor.is_used]:
        edits.set_inputs(main, [port for port in main.input_ports if port.tensor not in fixed])
        graph.notes.append(
            f"quantized the defaults of {listed([t.name for t in fixed], 4)}, which can no longer be fed"
        )
