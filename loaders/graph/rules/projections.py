"""Linear layers on more than two axes, which ONNX spells as a MatMul and an Add."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.patterns.trees import MatchResult
from onnxchain.loaders.graph.rules.rewriter import Rewriter
from onnxchain.loaders.graph.rules.rule import op, rule

_MOST_JOINED_BYTES = 64 << 20
_PROJECTION = op("Add", op("MatMul", "x", "=weight", name="product"), "=bias", name="sum")


def _is_projection(g: Rewriter, weight: Tensor, bias: Tensor) -> bool:
    facts = g.fact(weight), g.fact(bias)
    if not all(fact.constant and fact.dtype == TensorProto.FLOAT for fact in facts):
        return False
    return weight.is_stored and bias.is_stored and len(g.shape(weight)) == 2 and g.shape(bias) == g.shape(weight)[1:]


@rule(op("Mul", _PROJECTION, "=factor"))
def scale_projection(g: Rewriter, match: MatchResult) -> bool:
    """A factor after a MatMul and an Add goes into their weight and bias."""
    weight, bias = match["weight"], match["bias"]
    if not _is_projection(g, weight, bias) or g.shape(match["factor"]) not in ((), (1,), g.shape(bias)) or g.opset < 7:
        return False
    factor = g.value(match["factor"])
    if not g.is_private(match["product"], match["sum"]) or not np.all(abs(factor) < 1e6) or not g.may_replace(weight):
        return False
    scaled = [g.constant(g.value(tensor) * factor, np.float32, like=tensor) for tensor in (weight, bias)]
    return g.become("Add", g.emit("MatMul", match["x"], scaled[0]), scaled[1])


@rule(_PROJECTION)
def join_projections(g: Rewriter, match: MatchResult) -> bool:
    """Three or more linear layers on one input of a fixed shape become one, and a Split."""
    x = match["x"]
    # The fused attention kernels for dynamic shapes look for query, key and value apart.
    if g.fact(x).static_shape is None or g.opset < 13 or not 3 <= len(x.readers) <= 16:
        return False
    layers = [layer for node in x.readers if node.scope is g.node.scope and (layer := _layer(g, node, x))]
    if len(layers) < 3 or sum(g.fact(weight).nbytes or 0 for weight, _, _ in layers) > _MOST_JOINED_BYTES:
        return False
    weights, biases, results = zip(*layers, strict=True)
    if g.result not in results or any(map(g.comes_before_root, results)):
        return False
    weight, bias = (
        g.constant(np.concatenate([*map(g.value, some)], -1), np.float32, some[0]) for some in (weights, biases)
    )
    joined = g.emit("Add", g.emit("MatMul", x, weight), bias)
    return g.become("Split", joined, g.constant([g.shape(one)[0] for one in biases]), outputs=results, axis=-1)


def _layer(g: Rewriter, product: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The weight, bias and result of a linear layer that starts with this node."""
    if product.op != "MatMul" or product.inputs[0] is not x or not g.is_private(product.inputs[1], product.outputs[0]):
        return None
    (total,) = product.outputs[0].readers
    biases = [tensor for tensor in total.inputs if tensor is not product.outputs[0]]
    if (
        total.op == "Add"
        and total.scope is product.scope
        and biases
        and _is_projection(g, product.inputs[1], biases[0])
    ):
        return product.inputs[1], biases[0], total.outputs[0]
    return None
