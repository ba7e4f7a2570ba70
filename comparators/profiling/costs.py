"""Count the multiply-adds, weight bytes and activation memory of a model on one feed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import memory_budget, trace

_Shape = Callable[[Tensor], tuple[int, ...]]
_MATRIX_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "MatMulNBits", "MatMulBnb4"}
_MATRIX_PRODUCTS |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_CONVOLUTION_WEIGHTS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3, "DeformConv": 1}
_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Costs:
    multiply_adds: dict[Node, int]
    """Of the nodes that have any: products, convolutions, recurrent layers and attention."""
    weight_bytes: dict[Node, int]
    """The stored bytes that a node reads, also through nodes that only transform weights."""
    total_weight_bytes: int
    peak_bytes: int
    """The most bytes of activations that are needed at once, if the nodes run one by one in the model's order."""


def count_costs(model: SubmodelExtractor) -> Costs:
    """Count from inferred shapes. The model is run only for the sizes that depend on data or on custom ops."""
    unknown = {t for t in model.results(model.nodes) if model.info(t).nbytes is None and not model.info(t).container}
    values = trace(model, memory_budget(), unknown) if unknown else None

    def form(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
        if values and tensor in unknown and (found := values.form(tensor)):
            return found[0].itemsize * math.prod(found[1]), found[1]
        return model.info(tensor).nbytes or 0, model.info(tensor).static_shape or ()

    stored = {t: {t} for node in model.nodes for t in node.dependencies() if model.is_constant(t)}
    weights, computing = set(stored), []
    for node in model.nodes:
        if all(tensor in stored for tensor in node.dependencies()):
            stored |= dict.fromkeys(node.outputs, _weights_of(node, stored))
        else:
            computing.append(node)
    counts = {node: _multiply_adds(node, lambda tensor: form(tensor)[1]) for node in computing}
    return Costs(
        {node: count for node, count in counts.items() if count},
        {node: sum(form(tensor)[0] for tensor in _weights_of(node, stored)) for node in computing},
        sum(form(tensor)[0] for tensor in weights),
        _peak_bytes(computing, lambda tensor: 0 if tensor in stored else form(tensor)[0]),
    )


def _weights_of(node: Node, stored: dict[Tensor, set[Tensor]]) -> set[Tensor]:
    return {weight for tensor in node.dependencies() for weight in stored.get(tensor, ())}


def _peak_bytes(nodes: Sequence[Node], size: Callable[[Tensor], int]) -> int:
    buffers: dict[Tensor, Tensor] = {}
    spans: dict[Tensor, list[int]] = {}
    for position, node in enumerate(nodes):
        for tensor in node.dependencies():
            span = spans.setdefault(buffers.setdefault(tensor, tensor), [0, 0])
            span[1] = max(span[1], position)
        for tensor in filter(None, node.outputs):
            buffers[tensor] = buffers[node.inputs[0]] if node.op in _VIEWS else tensor
            span = spans.setdefault(buffers[tensor], [position, position])
            span[1] = len(nodes) if tensor.is_output else span[1]
    changes = [0] * (len(nodes) + 2)
    for tensor, (first, last) in spans.items():
        changes[first] += size(tensor)
        changes[last + 1] -= size(tensor)
    return max(itertools.accumulate(changes))


def _multiply_adds(node: Node, shape: _Shape) -> int:
    op, inputs = node.proto.op_type, [shape(tensor) if tensor else () for tensor in node.inputs]
    if not (inputs and inputs[0]):
        return 0
    first, results = inputs[0], math.prod(shape(node.outputs[0])) if node.outputs[0] else 0
    if op in _MATRIX_PRODUCTS or op in ("Gemm", "FusedGemm", "QGemm"):
        return results * first[-2 if node.attribute("transA") else -1]
    if op in _CONVOLUTION_WEIGHTS:
        return results * math.prod(inputs[_CONVOLUTION_WEIGHTS[op]][1:])
    if op == "ConvTranspose":
        return math.prod(first) * math.prod(inputs[1][1:])
    if op in ("LSTM", "GRU", "RNN"):
        return math.prod(first[:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    if op == "Einsum" and len(inputs) > 1:
        return _einsum_multiply_adds(node.attribute("equation"), inputs)
    if op == "Attention" and node.domain:  # it projects its input to queries, keys and values itself
        return math.prod(first) * inputs[1][-1] + 2 * results * first[1]
    if op in ("Attention", "MultiHeadAttention", "GroupQueryAttention"):
        keys = shape(node.outputs[1]) if len(node.outputs) > 1 and node.outputs[1] else inputs[1] or first
        return 2 * results * keys[-2]
    return 0


def _einsum_multiply_adds(equation: str | bytes, shapes: list[tuple[int, ...]]) -> int:
    text = equation.decode() if isinstance(equation, bytes) else equation
    sizes: dict[object, int] = {}
    for term, shape in zip(text.replace(" ", "").partition("->")[0].split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        for label, size in zip(labels, shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())
