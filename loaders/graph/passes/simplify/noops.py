"""Nodes that change nothing."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph.analysis import Analysis, broadcast, normal_axis
from onnxchain.loaders.graph.dtypes import to_numpy
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
BROADCASTING = "Add|Sub|Mul|Div|Pow|And|Or|Xor|Equal|Less|LessOrEqual|Greater|GreaterOrEqual|Where|Max|Min"


def keeps_shape(g: RuleContext, source: Tensor) -> bool:
    return g.shape(source) == g.shape(g.result)


def uniform_value(analysis: Analysis, tensor: Tensor) -> object:
    """The value that all elements of a tensor have, or None."""
    node, fact = tensor.producer, analysis[tensor]
    if node is not None and node.op == "ConstantOfShape":
        fill = node.attribute("value")
        return 0 if fill is None else analysis.index.weights.read(fill).item()
    if not fact.constant or (fact.value is None and not (tensor.is_stored and (fact.nbytes or 0) <= 1 << 16)):
        return None
    value = analysis.value(tensor)
    return value.flat[0] if value.size and (value == value.flat[0]).all() else None


@rule(op("Identity|Concat|Sum|Mean|Max|Min", "x"), op("Split"))
def drop_identity(g: RuleContext, match: MatchResult) -> bool:
    """An Identity, a Concat or the like of one input, a Split into one part."""
    return len(g.node.outputs) == 1 and g.forward(g.node.inputs[0])


@rule(op("Dropout"))
def drop_dropout(g: RuleContext, match: MatchResult) -> bool:
    """A Dropout that is not in training mode, and whose mask nothing reads."""
    training = g.call().has(2) and g.scalar(g.node.inputs[2])
    return g.opset >= 7 and not training and g.forward(g.node.inputs[0])


@rule(op("Cast|CastLike"))
def drop_cast(g: RuleContext, match: MatchResult) -> bool:
    """A Cast to the type that its input has."""
    source = g.node.inputs[0]
    return g.info(source).dtype == g.info(g.result).dtype != 0 and g.forward(source)


@rule(op("Reshape|Flatten|Expand|Tile|Squeeze"))
def drop_reshape(g: RuleContext, match: MatchResult) -> bool:
    """A Reshape, Flatten, Expand, Tile or Squeeze to the shape that its input has."""
    return keeps_shape(g, g.node.inputs[0]) and g.forward(g.node.inputs[0])


@rule(op("Slice"))
def drop_slice(g: RuleContext, match: MatchResult) -> bool:
    """A Slice that keeps everything, in order."""
    return keeps_shape(g, g.node.inputs[0]) and min(g.call().ints(4), default=1) > 0 and g.forward(g.node.inputs[0])


@rule(op("Pad"))
def drop_pad(g: RuleContext, match: MatchResult) -> bool:
    """A Pad by nothing."""
    return set(g.call().ints(1, "pads")) == {0} and g.forward(g.node.inputs[0])


@rule(op("Gather", "x", "=indices"))
def drop_gather(g: RuleContext, match: MatchResult) -> bool:
    """A Gather of every row, in order."""
    if not keeps_shape(g, match["x"]):
        return False
    indices = g.value(match["indices"])
    return np.array_equal(indices, np.arange(indices.size)) and g.forward(match["x"])


@rule(op("Transpose", "x"))
def drop_transpose(g: RuleContext, match: MatchResult) -> bool:
    """A Transpose that moves no axis."""
    order = g.node.attribute("perm") or range(len(g.shape(match["x"])))[::-1]
    return list(order) == sorted(order) and g.forward(match["x"])


@rule(op("|".join(_NEUTRAL), "x", "other"))
def drop_neutral(g: RuleContext, match: MatchResult) -> bool:
    """Adding 0, multiplying by 1 and the like, where that does not broadcast."""
    x, other = match["x"], match["other"]
    if uniform_value(g.analysis, other) != _NEUTRAL[g.node.op] or g.opset < 7:
        return False
    return (g.info(other).shape == () or keeps_shape(g, x)) and g.forward(x)


@rule(op("Where", "condition", "yes", "no"))
def drop_where(g: RuleContext, match: MatchResult) -> bool:
    """A Where that always picks the same input."""
    condition = True if match["yes"] is match["no"] else uniform_value(g.analysis, match["condition"])
    picked = match["yes" if condition else "no"]
    return condition is not None and keeps_shape(g, picked) and g.forward(picked)


@rule(op("Neg", op("Neg", "x")), op("Not", op("Not", "x")))
def drop_double_negation(g: RuleContext, match: MatchResult) -> bool:
    """Neg of Neg, and Not of Not."""
    return g.forward(match["x"])


@rule(op(name, op(name, name="first")) for name in ("Abs", "Ceil", "Floor", "Relu", "Round", "Sign"))
def drop_repetition(g: RuleContext, match: MatchResult) -> bool:
    """Relu of Relu and the like."""
    return g.forward(match["first"])


@rule(op("Concat"))
def drop_empty_parts(g: RuleContext, match: MatchResult) -> bool:
    """Inputs of a Concat that have no length along its axis."""
    axis = g.node.attribute("axis", 1)
    parts = [t for t in g.node.inputs if (s := g.info(t).shape) is None or s[normal_axis(axis, len(s))] != 0]
    return 0 < len(parts) < len(g.node.inputs) and g.become("Concat", *parts, like=g.node)


@rule(op(BROADCASTING))
def drop_expand(g: RuleContext, match: MatchResult) -> bool:
    """An Expand or a ConstantOfShape before an op that broadcasts to that shape anyway."""
    inputs = g.node.inputs
    for position, tensor in enumerate(inputs):
        maker = tensor.producer
        if maker is None or maker.op not in ("Expand", "ConstantOfShape") or g.opset < 8:
            continue
        own = g.shape(maker.inputs[0]) if maker.op == "Expand" else ()
        others = [g.shape(other) for other in inputs[:position] + inputs[position + 1 :]]
        if broadcast(g.analysis.symbols, [own, *others]) == g.shape(g.result):
            dtype = to_numpy(g.info(tensor).dtype)
            small = maker.inputs[0] if maker.op == "Expand" else g.constant(uniform_value(g.analysis, tensor), dtype)
            return g.become(g.node.op, *inputs[:position], small, *inputs[position + 1 :], like=g.node)
    return False
