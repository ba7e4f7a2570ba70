"""Counting the multiply-adds of a node."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxchain.loaders.graph.ir import Node, Tensor, op_traits


def multiply_adds(node: Node, shape: Callable[[Tensor], tuple[int, ...]]) -> int:
    """Return the multiply-adds of a product, convolution, recurrent layer or attention, and 0 for any other node."""
    if not (kind := op_traits.layer_kind(node.op_type)) and node.op != "Einsum":
        return 0
    op = node.op_type
    inputs = [shape(tensor) if tensor else () for tensor in node.inputs]
    if not (inputs and inputs[0]):
        return 0
    first, results = inputs[0], math.prod(shape(node.outputs[0])) if node.outputs[0] else 0
    if kind == "matrix":
        return results * first[-2 if node.attribute("transA") else -1]
    if op == "ConvTranspose":
        return math.prod(first) * math.prod(inputs[1][1:])
    if kind == "conv":
        return results * math.prod(inputs[3 if op == "QLinearConv" else 1][1:])
    if kind == "recurrent":
        return math.prod(first[:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    if op == "Einsum" and len(inputs) > 1:
        return _einsum_multiply_adds(node.attribute("equation"), inputs)
    if op == "Attention" and node.domain:  # it projects its input to queries, keys and values itself
        return math.prod(first) * inputs[1][-1] + 2 * results * first[1]
    if op in ("Attention", "MultiHeadAttention", "GroupQueryAttention"):
        keys = shape(node.outputs[1]) if len(node.outputs) > 1 and node.outputs[1] else inputs[1] or first
        return 2 * results * keys[-2]
    return 0


def _einsum_multiply_adds(equation: str, shapes: list[tuple[int, ...]]) -> int:
    sizes: dict[object, int] = {}
    for term, shape in zip(equation.replace(" ", "").partition("->")[0].split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        for label, size in zip(labels, shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())
