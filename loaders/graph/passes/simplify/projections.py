"""Linear layers on more than two axes, which ONNX spells as a MatMul and an Add."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.ir import Node, Tensor, edits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_PROJECTION = op("Add", op("MatMul", "x", "=weight", name="product"), "=bias", name="sum")


def _is_stored_float(g: RuleContext, tensor: Tensor) -> bool:
    return tensor.is_stored and g.info(tensor).constant and g.info(tensor).dtype == TensorProto.FLOAT


def _is_matrix(g: RuleContext, weight: Tensor) -> bool:
    return _is_stored_float(g, weight) and len(g.shape(weight)) == 2


def _is_projection(g: RuleContext, weight: Tensor, bias: Tensor) -> bool:
    return _is_matrix(g, weight) and _is_stored_float(g, bias) and g.shape(bias) == g.shape(weight)[1:]


@rule(op("Mul", _PROJECTION, "=factor"))
def scale_projection(g: RuleContext, match: MatchResult) -> bool:
    """A factor after a MatMul and an Add goes into their weight and bias."""
    weight, bias = match["weight"], match["bias"]
    if not _is_projection(g, weight, bias) or g.shape(match["factor"]) not in ((), (1,), g.shape(bias)) or g.opset < 7:
        return False
    factor = g.value(match["factor"])
    if not g.is_private(match["product"], match["sum"]) or not np.all(abs(factor) < 1e6) or not g.may_replace(weight):
        return False
    scaled = [g.constant(g.value(tensor) * factor, np.float32, like=tensor) for tensor in (weight, bias)]
    return g.become("Add", g.emit("MatMul", match["x"], scaled[0]), scaled[1])


def _siblings(g: RuleContext, x: Tensor) -> list[Node]:
    """The products of a tensor with float32 matrices that nothing else reads."""
    if g.opset < 13 or not 3 <= len(x.readers) <= 16:
        return []
    products = [n for n in x.readers if n.op == "MatMul" and n.scope is g.node.scope and n.inputs[0] is x]
    return [node for node in products if _is_matrix(g, node.inputs[1]) and g.is_private(node.inputs[1])]


def _joined_product(g: RuleContext, products: list[Node]) -> Tensor:
    weights = [node.inputs[1] for node in products]
    joined = g.analysis.index.weights.join_columns([g.analysis.message(weight) for weight in weights])
    return g.emit("MatMul", products[0].inputs[0], edits.add_constant(g.node.scope, weights[0].name, joined))


def _split(g: RuleContext, joined: Tensor, products: list[Node], results: list[Tensor]) -> bool:
    return g.become("Split", joined, g.constant([g.shape(n.inputs[1])[1] for n in products]), outputs=results, axis=-1)


def _starts(g: RuleContext, results: list[Tensor]) -> bool:
    """Whether there are enough to save a node, and the root makes the first."""
    return len(results) >= 3 and g.result in results and not any(map(g.comes_before_root, results))


def _bias_node(g: RuleContext, product: Node) -> tuple[Node, Tensor] | None:
    """The Add that completes a linear layer, and its bias."""
    result = product.outputs[0]
    for total in result.readers if g.is_private(result) else ():
        biases = [tensor for tensor in total.inputs if tensor is not result]
        is_add = total.op == "Add" and total.scope is product.scope
        if is_add and biases and _is_projection(g, product.inputs[1], biases[0]):
            return total, biases[0]
    return None


@rule(_PROJECTION)
def join_projections(g: RuleContext, match: MatchResult) -> bool:
    """Three or more linear layers on one input of a fixed shape become one, and a Split."""
    # With dynamic shapes, ONNX Runtime's attention fusion wants these layers apart.
    if g.info(match["x"]).static_shape is None:
        return False
    layers = {node: found for node in _siblings(g, match["x"]) if (found := _bias_node(g, node))}
    results = [total.outputs[0] for total, _ in layers.values()]
    if not _starts(g, results):
        return False
    biases = [bias for _, bias in layers.values()]
    bias = g.constant(np.concatenate([g.value(one) for one in biases]), np.float32, biases[0])
    return _split(g, g.emit("Add", _joined_product(g, list(layers)), bias), list(layers), results)


@rule(op("MatMul", "x", "=weight"))
def join_products(g: RuleContext, match: MatchResult) -> bool:
    """Three or more MatMuls of one input, without a bias, become one and a Split."""
    products = [node for node in _siblings(g, match["x"]) if not _bias_node(g, node)]
    results = [node.outputs[0] for node in products]
    return _starts(g, results) and _split(g, _joined_product(g, products), products, results)
