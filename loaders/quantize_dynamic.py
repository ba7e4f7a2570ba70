"""`QuantizeDynamic`: 8-bit weights, with activations that are quantized at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.ir import Node

_RUNTIME_OPS = ("Attention", "EmbedLayerNormalization")
_MIN_FAST_WEIGHT = 64 * 64


@dataclass(frozen=True)
class QuantizeDynamic(Transform):
    """Apply dynamic quantization: store weights in 8 bits, and quantize activations at run time.

    It covers MatMul, Gemm, Conv, Gather, LSTM and ONNX Runtime's Attention. It suits transformers and recurrent models
    on a CPU, and warns where it will make a model slower. Local functions are inlined.
    """

    weight_type: Literal["int8", "uint8"] | None = None
    """The type of the quantized weights, `int8` or `uint8`. The default is `int8`."""
    per_channel: bool | None = None
    """If False, use one scale per tensor instead of one per output channel, which is less accurate."""
    reduce_range: bool | None = None
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. The default suits this CPU."""
    op_types: Sequence[str] | None = None
    """The op types to quantize. The default is all that the step supports."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    target: Literal["onnxruntime", "openvino", "tensorrt"] = "onnxruntime"
    """The backend that the result is for. TensorRT has no dynamic quantization."""

    def transform(self, graph: Graph) -> None:
        if self.weight_type not in (None, "int8", "uint8"):
            raise InputError(f"weight_type must be 'int8' or 'uint8', not {self.weight_type!r}.")
        if self.target == "tensorrt":
            raise InputError("TensorRT cannot run dynamic quantization. Use QuantizeStatic or QuantizeWeights.")
        passes.prepare_for_quantizing(graph, self.target)
        passes.select_nodes(graph, [op for op in as_list(self.op_types) if op not in _RUNTIME_OPS], None)
        if not self._nodes(graph):
            graph.notes.append(passes.nothing_to_quantize(graph))
            return
        passes.raise_opset(graph, 11, "which dynamic quantization needs")
        nodes = self._nodes(graph)
        is_unsigned = self.weight_type == "uint8"  # such weights never overflow
        is_narrow = (
            bool(self.reduce_range) if is_unsigned else passes.reduces_range(graph, self.reduce_range, self.target)
        )
        scheme = passes.Dynamic(self.per_channel is not False, is_unsigned, is_narrow)
        self._warn_of_slow_layers(graph, nodes)
        passes.Quantizer(self.target, passes.QuantizedWeights(graph.weights)).apply(graph, dict.fromkeys(nodes, scheme))

    def _nodes(self, graph: Graph) -> dict[str, Node]:
        kept, op_types = passes.select_nodes(graph, self.keep_ops, self.keep_nodes), as_list(self.op_types)
        nodes = {key: layer.node for key, layer in passes.find_layers(graph).items()}
        fused = (node for node in graph.nodes() if node.op in passes.FUSED_OPS and self.target == "onnxruntime")
        nodes |= {next(tensor.name for tensor in node.outputs if tensor): node for node in fused}
        op_types += ["Gemm"] * ("MatMul" in op_types)
        return {
            key: node for key, node in nodes.items() if node not in kept and (not op_types or node.op_type in op_types)
        }

    def _warn_of_slow_layers(self, graph: Graph, nodes: dict[str, Node]) -> None:
        layers = [layer for key, layer in passes.find_layers(graph).items() if key in nodes and layer.kind != "table"]
        if convolutions := [layer.name for layer in layers if layer.kind == "conv"]:
            graph.notes.append(
                f"warns: dynamically quantized convolutions are slower than float ones, often several times: "
                f"{listed(convolutions, 2)}. Use QuantizeStatic, or give keep_ops: [Conv]"
            )
        elif self.target == "openvino":
            graph.notes.append(
                "warns: OpenVINO runs this form in floats, and slower. Use QuantizeStatic or QuantizeWeights"
            )
        elif layers and max(layer.shape[0] * layer.shape[1] for layer in layers) < _MIN_FAST_WEIGHT:
            graph.notes.append("warns: the layers are so small that quantizing their inputs will make the model slower")


quantize_dynamic = immediate(QuantizeDynamic)
