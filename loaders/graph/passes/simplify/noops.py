"""Rules that remove no-op nodes."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph.analysis import Analysis, broadcast, normal_axis
from onnxchain.loaders.graph.dtypes import to_numpy
from onnxchain.loaders.graph.ir import Tensor, op_traits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}


def keeps_shape(ctx: RuleContext, source: Tensor) -> bool:
    """Whether the root's output has the same shape as `source`."""
    return ctx.shape(source) == ctx.shape(ctx.result)


def uniform_value(analysis: Analysis, tensor: Tensor) -> object:
    """Return the value that all elements of a tensor share, or None if they differ or are not known."""
    info = analysis[tensor]
    if node := tensor.made_by("ConstantOfShape"):
        fill = node.attribute("value")
        return 0 if fill is None else analysis.index.weights.read(fill).item()
    if not info.constant or (info.value is None and not (tensor.is_stored and (info.nbytes or 0) <= 1 << 16)):
        return None
    value = analysis.value(tensor)
    return value.flat[0] if value.size and (value == value.flat[0]).all() else None


@rule(op("Identity|Concat|Sum|Mean|Max|Min", "x"), op("Split"))
def drop_identity(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove an Identity, a Split with one output, or a Concat, Sum, Mean, Max or Min with one input."""
    return len(ctx.node.outputs) == 1 and ctx.forward(ctx.node.inputs[0])


@rule(op("Dropout"))
def drop_dropout(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Dropout that is not in training mode and whose mask is unused."""
    training = ctx.node_context().has(2) and ctx.scalar(ctx.node.inputs[2])
    return ctx.opset >= 7 and not training and ctx.forward(ctx.node.inputs[0])


@rule(op("Cast|CastLike"))
def drop_cast(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Cast or CastLike to the type that its input already has."""
    source = ctx.node.inputs[0]
    return ctx.info(source).dtype == ctx.info(ctx.result).dtype != 0 and ctx.forward(source)


@rule(op("Reshape|Flatten|Expand|Tile|Squeeze"))
def drop_reshape(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Reshape, Flatten, Expand, Tile or Squeeze that does not change the shape."""
    return keeps_shape(ctx, ctx.node.inputs[0]) and ctx.forward(ctx.node.inputs[0])


@rule(op("Squeeze", "x", "=axes"))
def drop_empty_axes(ctx: RuleContext, match: MatchResult) -> bool:
    """Leave out a Squeeze's empty list of axes. Backends read it as all axes of size 1, and ONNX's checker as none."""
    return not ctx.value(match["axes"]).size and ctx.replace_with("Squeeze", match["x"])


@rule(op("Slice"))
def drop_slice(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Slice that keeps every element, in order."""
    x = ctx.node.inputs[0]
    return keeps_shape(ctx, x) and min(ctx.node_context().ints(4), default=1) > 0 and ctx.forward(x)


@rule(op("Pad"))
def drop_pad(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Pad whose pads are all zero."""
    return set(ctx.node_context().ints(1, "pads")) == {0} and ctx.forward(ctx.node.inputs[0])


@rule(op("Gather", "x", "=indices"))
def drop_gather(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Gather that selects every index of its axis, in order."""
    if not keeps_shape(ctx, match["x"]):
        return False
    indices = ctx.value(match["indices"])
    return np.array_equal(indices, np.arange(indices.size)) and ctx.forward(match["x"])


@rule(op("Transpose", "x"))
def drop_transpose(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a Transpose that moves no axis."""
    order = ctx.node.attribute("perm") or range(len(ctx.shape(match["x"])))[::-1]
    return list(order) == sorted(order) and ctx.forward(match["x"])


@rule(op("|".join(_NEUTRAL), "x", "other"))
def drop_neutral(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `x + 0`, `x * 1` and other ops with a neutral operand with `x`, unless they broadcast `x`."""
    x, other = match["x"], match["other"]
    if uniform_value(ctx.analysis, other) != _NEUTRAL[ctx.node.op] or ctx.opset < 7:
        return False
    return (ctx.info(other).shape == () or keeps_shape(ctx, x)) and ctx.forward(x)


@rule(op("Where", "condition", "yes", "no"))
def drop_where(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Where that always selects the same input with that input."""
    condition = True if match["yes"] is match["no"] else uniform_value(ctx.analysis, match["condition"])
    picked = match["yes" if condition else "no"]
    return condition is not None and keeps_shape(ctx, picked) and ctx.forward(picked)


@rule(op("Neg", op("Neg", "x")), op("Not", op("Not", "x")))
def drop_double_negation(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `Neg(Neg(x))` and `Not(Not(x))` with `x`."""
    return ctx.forward(match["x"])


@rule(op(name, op(name, name="first")) for name in ("Abs", "Ceil", "Floor", "Relu", "Round", "Sign"))
def drop_repetition(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `Relu(Relu(x))` with `Relu(x)`, and likewise for Abs, Ceil, Floor, Round and Sign."""
    return ctx.forward(match["first"])


@rule(op("Concat"))
def drop_empty_parts(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove the inputs of a Concat that have size 0 along its axis."""
    axis = ctx.node.attribute("axis", 1)
    parts = [t for t in ctx.node.inputs if (s := ctx.info(t).shape) is None or s[normal_axis(axis, len(s))] != 0]
    return 0 < len(parts) < len(ctx.node.inputs) and ctx.replace_with("Concat", *parts, like=ctx.node)


@rule(op("|".join(sorted(op_traits.BROADCASTING))))
def drop_expand(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace an Expand with its input, or a ConstantOfShape with a scalar, if the consumer broadcasts it anyway."""
    inputs = ctx.node.inputs
    for position, tensor in enumerate(inputs):
        if not (producer := tensor.made_by("Expand", "ConstantOfShape")) or ctx.opset < 8:
            continue
        source = producer.inputs[0] if producer.op == "Expand" else None
        unexpanded_shape = () if source is None else ctx.shape(source)
        others = [ctx.shape(other) for other in inputs[:position] + inputs[position + 1 :]]
        if broadcast(ctx.analysis.symbols, [unexpanded_shape, *others]) == ctx.shape(ctx.result):
            dtype = to_numpy(ctx.info(tensor).dtype)
            unexpanded = ctx.constant(uniform_value(ctx.analysis, tensor), dtype) if source is None else source
            return ctx.replace_with(ctx.node.op, *inputs[:position], unexpanded, *inputs[position + 1 :], like=ctx.node)
    return False


@rule(op("GRU|LSTM|RNN"))
def drop_zero_state(ctx: RuleContext, match: MatchResult) -> bool:
    """Leave out an initial state of a GRU, LSTM or RNN that is all zeros, as it is by default."""
    node = ctx.node
    zeros = [t for t in node.inputs[5:7] if t and _is_all_zeros(ctx, t)]
    inputs = [ctx.analysis.index.omitted if i in (5, 6) and t in zeros else t for i, t in enumerate(node.inputs)]
    while not inputs[-1]:
        inputs.pop()
    return bool(zeros) and ctx.replace_with(node.op, *inputs, like=node, outputs=node.outputs)


def _is_all_zeros(ctx: RuleContext, tensor: Tensor) -> bool:
    while node := tensor.made_by("Expand", "Reshape", "Slice", "Tile", "Unsqueeze"):
        tensor = node.inputs[0]
    return uniform_value(ctx.analysis, tensor) == 0
