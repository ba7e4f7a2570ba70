"""Rules for projections: linear layers on inputs of more than two axes, which ONNX expresses as MatMul and Add."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.ir import Node, Tensor, edits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_PROJECTION = op("Add", op("MatMul", "x", "=weight", name="product"), "=bias", name="sum")


def _is_stored_float(ctx: RuleContext, tensor: Tensor) -> bool:
    return tensor.is_stored and ctx.info(tensor).constant and ctx.info(tensor).dtype == TensorProto.FLOAT


def _is_matrix(ctx: RuleContext, weight: Tensor) -> bool:
    return _is_stored_float(ctx, weight) and len(ctx.shape(weight)) == 2


def _is_projection(ctx: RuleContext, weight: Tensor, bias: Tensor) -> bool:
    return _is_matrix(ctx, weight) and _is_stored_float(ctx, bias) and ctx.shape(bias) == ctx.shape(weight)[1:]


@rule(op("Mul", _PROJECTION, "=factor"))
def scale_projection(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold a Mul by a constant into the weight and bias of the preceding MatMul and Add."""
    weight, bias = match["weight"], match["bias"]
    if ctx.opset < 7 or not _is_projection(ctx, weight, bias) or not ctx.is_single_use(match["product"], match["sum"]):
        return False
    if ctx.shape(match["factor"]) not in ((), (1,), ctx.shape(bias)):
        return False
    factor = ctx.value(match["factor"])
    if not np.all(abs(factor) < 1e6) or not ctx.may_replace(weight):
        return False
    scaled = [ctx.constant(ctx.value(tensor) * factor, np.float32, like=tensor) for tensor in (weight, bias)]
    return ctx.replace_with("Add", ctx.emit("MatMul", match["x"], scaled[0]), scaled[1])


def _sibling_matmuls(ctx: RuleContext, x: Tensor) -> list[Node]:
    """Return the MatMuls that multiply `x` by a float32 weight matrix which has no other consumer."""
    if ctx.opset < 13 or not 3 <= len(x.readers) <= 16:
        return []
    products = [n for n in x.readers if n.op == "MatMul" and n.scope is ctx.node.scope and n.inputs[0] is x]
    return [node for node in products if _is_matrix(ctx, node.inputs[1]) and ctx.is_single_use(node.inputs[1])]


def _joined_product(ctx: RuleContext, products: list[Node]) -> Tensor:
    weights = [node.inputs[1] for node in products]
    joined = ctx.analysis.index.weights.join_columns([ctx.analysis.message(weight) for weight in weights])
    return ctx.emit("MatMul", products[0].inputs[0], edits.add_constant(ctx.node.scope, weights[0].name, joined))


def _split(ctx: RuleContext, joined: Tensor, products: list[Node], results: list[Tensor]) -> bool:
    widths = [ctx.shape(node.inputs[1])[1] for node in products]
    return ctx.replace_with("Split", joined, ctx.constant(widths), outputs=results, axis=-1)


def _should_join_at_root(ctx: RuleContext, results: list[Tensor]) -> bool:
    """Whether there are enough results for joining them to save a node, and the root produces the earliest."""
    return len(results) >= 3 and ctx.result in results and not any(map(ctx.comes_before_root, results))


def _bias_node(ctx: RuleContext, product: Node) -> tuple[Node, Tensor] | None:
    """Return the Add that adds a bias to a MatMul's output, together with the bias, or None."""
    result = product.outputs[0]
    for add in result.readers if ctx.is_single_use(result) else ():
        biases = [tensor for tensor in add.inputs if tensor is not result]
        is_add = add.op == "Add" and add.scope is product.scope
        if is_add and biases and _is_projection(ctx, product.inputs[1], biases[0]):
            return add, biases[0]
    return None


@rule(_PROJECTION)
def join_projections(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace three or more MatMul and Add pairs on the same input of static shape with one pair and a Split."""
    # With dynamic shapes, ONNX Runtime's attention fusion needs these layers to stay separate.
    if ctx.info(match["x"]).static_shape is None:
        return False
    layers = {node: found for node in _sibling_matmuls(ctx, match["x"]) if (found := _bias_node(ctx, node))}
    results = [add.outputs[0] for add, _ in layers.values()]
    if not _should_join_at_root(ctx, results):
        return False
    biases = [bias for _, bias in layers.values()]
    bias = ctx.constant(np.concatenate([ctx.value(tensor) for tensor in biases]), np.float32, biases[0])
    return _split(ctx, ctx.emit("Add", _joined_product(ctx, list(layers)), bias), list(layers), results)


@rule(op("MatMul", "x", "=weight"))
def join_products(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace three or more MatMuls of the same input by weights, without a bias, with one MatMul and a Split."""
    products = [node for node in _sibling_matmuls(ctx, match["x"]) if not _bias_node(ctx, node)]
    results = [node.outputs[0] for node in products]
    return _should_join_at_root(ctx, results) and _split(ctx, _joined_product(ctx, products), products, results)
