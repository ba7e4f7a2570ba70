"""`QuantizeDynamic`: 8-bit weights, with activations that are quantized at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import Raised, quantize
from onnxchain.loaders.graph.target import Target, TargetLike, as_target

_RUNTIME_OPS = ("Attention", "EmbedLayerNormalization")
_MIN_FAST_WEIGHT = 64 * 64
"""With a smaller weight, quantizing the input takes longer than the product."""


@dataclass(frozen=True)
class QuantizeDynamic(CheckedTransform):
    """Apply dynamic quantization: store weights in 8 bits, and quantize activations at run time.

    It covers MatMul, Gemm, Conv, Gather, LSTM and ONNX Runtime's Attention. It suits transformers and recurrent models
    on a CPU, and warns where it will make a model slower. Local functions are inlined.
    """

    weight_type: Literal["int8", "uint8"] | None = None
    """The type of the quantized weights, `int8` or `uint8`. The default is `int8`."""
    per_channel: bool | None = None
    """If False, use one scale per tensor instead of one per output channel, which is less accurate."""
    reduce_range: bool | None = None
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. By default they do, if the target may
    be such a CPU."""
    op_types: Sequence[str] | None = None
    """The op types to quantize. The default is all that the step supports."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    target: TargetLike = "onnxruntime"
    """The runner that the result is for. TensorRT has no dynamic quantization."""
    raise_nodes: Raised | None = None
    """Layers that are calibrated with the others, but keep a higher precision. It maps a node's first output to
    `weights`, for 8-bit weights with float activations, or to `float`. `optimize` writes it into a recipe."""

    def transform(self, graph: Graph) -> None:
        if plan := self.plan(graph):
            plan.apply(self.raise_nodes)

    def plan(self, graph: Graph) -> quantize.Plan | None:
        """Prepare a graph, and return how to quantize it."""
        if self.weight_type not in (None, "int8", "uint8"):
            raise InputError(f"weight_type must be 'int8' or 'uint8', not {self.weight_type!r}.")
        if (target := as_target(self.target)).dynamic is None:
            raise InputError(f"{target.name} cannot run dynamic quantization. Use QuantizeStatic or QuantizeWeights.")
        quantize.prepare_for_quantizing(graph)
        passes.select_nodes(graph, [op for op in as_list(self.op_types) if op not in _RUNTIME_OPS], None)
        nodes = self._nodes(graph, target)
        kept = quantize.kept_nodes(graph, self.keep_ops, self.keep_nodes)
        if not self.op_types:
            quantize.warn_of_float_weights(graph, [*nodes.values(), *kept])
        if not (nodes := {key: node for key, node in nodes.items() if node not in kept}):
            graph.notes.append(quantize.nothing_to_quantize(graph))
            return None
        quantizer = quantize.Quantizer(graph, target)
        quantizer.raise_opset(graph)
        is_unsigned = self.weight_type == "uint8"
        # Unsigned weights never overflow.
        bits = quantize.weight_bits(graph, bool(self.reduce_range) if is_unsigned else self.reduce_range, target)
        scheme = quantize.Dynamic(quantize.Grid(bits, per_tensor=self.per_channel is False), is_unsigned)
        _warn_of_slow_layers(graph, nodes, target)
        return quantize.Plan(graph, quantizer, dict.fromkeys(nodes, scheme))

    def _nodes(self, graph: Graph, target: Target) -> dict[str, Node]:
        op_types = as_list(self.op_types)
        nodes = {key: layer.node for key, layer in quantize.find_layers(graph).items()}
        fused = (node for node in graph.nodes() if quantize.FUSED_OPS.get(node.op) in target.quantized_ops)
        nodes |= {next(tensor.name for tensor in node.outputs if tensor): node for node in fused}
        if "MatMul" in op_types:
            op_types.append("Gemm")
        return {key: node for key, node in nodes.items() if not op_types or node.op_type in op_types}


quantize_dynamic = immediate(QuantizeDynamic)


def _warn_of_slow_layers(graph: Graph, nodes: dict[str, Node], target: Target) -> None:
    layers = [layer for key, layer in quantize.find_layers(graph).items() if key in nodes and layer.kind != "table"]
    if convolutions := [layer.name for layer in layers if layer.kind == "conv"]:
        graph.warn(
            f"dynamically quantized convolutions are slower than float ones, often several times: "
            f"{listed(convolutions, 2)}. Use QuantizeStatic, or give keep_ops: [Conv]"
        )
    elif target.dynamic == "floats":
        graph.warn(f"{target.name} runs this form in floats, and slower. Use QuantizeStatic or QuantizeWeights")
    elif layers and max(layer.size for layer in layers) < _MIN_FAST_WEIGHT:
        graph.warn("the layers are so small that quantizing their inputs will make the model slower")
