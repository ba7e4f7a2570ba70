"""Which nodes and tensors static quantization puts into integers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_value
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.views import View
from onnxchain.loaders.graph.target import Target

MOVING = op_traits.RESHAPES | {"MaxPool", "Resize", "Split", "Transpose"}
"""Ops that stay in integers if their input and their output have the same range."""


def nodes_between(
    analysis: Analysis, layers: Collection[Layer], views: Mapping[str, View], target: Target
) -> list[Node]:
    """Return the nodes without weights that should run in integers too, so that data stays in 8 bits between layers.

    They include the `views` on the way.
    """
    quantized = {result_of(layer.node).name for layer in layers if layer.kind == "conv"}
    candidates = []
    for node in (node for node in analysis.index.main.running_order() if node.outputs):
        if view := views.get(node.outputs[0].name):
            if view.source in quantized:
                candidates.append(node)
                quantized.add(node.outputs[0].name)
        elif node.op in target.integer_ops:
            inputs = data_inputs(node)
            is_float = all(analysis[t].dtype == TensorProto.FLOAT and stored_value(t) is None for t in inputs)
            is_plain = (len(node.outputs) == 1 or node.op == "Split") and node.attribute("mode", "nearest") == "nearest"
            if is_float and is_plain and (any if node.op == "Add" else all)(t.name in quantized for t in inputs):
                candidates.append(node)
                quantized.update(tensor.name for tensor in results_of(node))
    useful = {layer.node for layer in layers if layer.kind == "conv"}
    for node in reversed(candidates):
        if any(not useful.isdisjoint(result.readers) for result in results_of(node)):
            useful.add(node)
    return [node for node in candidates if node in useful]


def data_inputs(node: Node) -> list[Tensor]:
    return node.inputs if node.op in ("Add", "Concat", "Mul") else node.inputs[:1]


def result_of(node: Node) -> Tensor:
    """Return a node's output, or that of a Relu or Clip after it, which the range of the integers then stands for."""
    result = node.outputs[0]
    reader = next(iter(result.readers)) if len(result.readers) == 1 and not result.is_output else None
    if reader is None or reader.scope is not node.scope or node.op in MOVING or reader.op not in ("Clip", "Relu"):
        return result
    return reader.outputs[0] if all(not t or stored_value(t) is not None for t in reader.inputs[1:]) else result


def results_of(node: Node) -> list[Tensor]:
    return [result_of(node), *node.outputs[1:]]


def activations(nodes: Collection[Node], target: Target) -> Iterator[Tensor]:
    """Yield the tensors that need a range."""
    for node in nodes:
        yield from data_inputs(node)
        if needs_quantized_result(node, target):
            yield from results_of(node)


def needs_quantized_result(node: Node, target: Target) -> bool:
    return target.quantizes_products if node.op in ("Gemm", "MatMul") else target.quantizes_results
