"""Rules for reductions and Softmax."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import NotKnownError, normal_axis
from onnxchain.loaders.graph.ir import Node, op_traits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_PLAIN = "ReduceMax|ReduceMean|ReduceMin|ReduceProd|ReduceSum"


def _axes(ctx: RuleContext, node: Node) -> list[int]:
    """Return the axes that a reduction or a Squeeze removes, or that an Unsqueeze adds, in order and from the front."""
    rank = len(ctx.shape(node.outputs[0] if node.op == "Unsqueeze" else node.inputs[0]))
    axes = [node.attribute("axis", 0)] if node.op.startswith("Arg") else ctx.node_context(node).ints(1, "axes")
    if not axes and (node.attribute("noop_with_empty_axes") or "Reduce" not in node.op):
        raise NotKnownError
    return sorted({normal_axis(axis, rank) for axis in axes or range(rank)})


@rule(chain("|".join(["ArgMax", "ArgMin", *sorted(op_traits.REDUCTIONS)]), "Squeeze|Unsqueeze"))
def fold_keepdims(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold an Unsqueeze or a Squeeze of the reduced axes into the `keepdims` of the preceding reduction."""
    first, keepdims = match.get_op("first"), int(ctx.node.op == "Unsqueeze")
    if first.attribute("keepdims", 1) == keepdims or not ctx.is_single_use(match["first"]):
        return False
    is_same = _axes(ctx, first) == _axes(ctx, ctx.node)
    return is_same and ctx.replace_with(first.op, *first.inputs, like=first, keepdims=keepdims)


@rule(pattern for name in _PLAIN.split("|") for pattern in chain(name, name))
def merge_reductions(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive sums, means, products, maxima or minima with one."""
    first, keepdims = match.get_op("first"), ctx.node.attribute("keepdims", 1)
    if first.attribute("keepdims", 1) != keepdims or not ctx.is_single_use(match["first"]):
        return False
    dtype = dtypes.to_numpy(ctx.info(ctx.result).dtype or TensorProto.INT64)
    if first.op == "ReduceMean" and not dtypes.is_float(dtype):
        return False  # each mean of integers rounds
    inner = _axes(ctx, first)
    left = [axis for axis in range(len(ctx.shape(first.inputs[0]))) if keepdims or axis not in inner]
    axes = sorted({*inner, *(left[axis] for axis in _axes(ctx, ctx.node))})
    return ctx.replace_with(first.op, first.inputs[0], axes=axes, keepdims=keepdims)


@rule(op(_PLAIN))
def drop_reduction(ctx: RuleContext, match: MatchResult) -> bool:
    """Remove a sum, mean, product, maximum or minimum over axes of size 1, or replace it with a Squeeze."""
    x, axes = ctx.node.inputs[0], _axes(ctx, ctx.node)
    if not axes or any(ctx.shape(x)[axis] != 1 for axis in axes):
        return False
    if ctx.node.attribute("keepdims", 1):
        return ctx.forward(x) or ctx.replace_with("Identity", x)
    return ctx.replace_with("Squeeze", x, axes=axes)


@rule(op("Softmax|LogSoftmax", "x"))
def drop_softmax(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Softmax over an axis of size 1 with ones, and a LogSoftmax with zeros."""
    shape, info = ctx.shape(match["x"]), ctx.info(ctx.result)
    axis = normal_axis(ctx.node.attribute("axis", -1 if ctx.opset >= 13 else 1), len(shape))
    if set(shape[axis : axis + 1 if ctx.opset >= 13 else None]) != {1} or ctx.opset < 9 or not info.dtype:
        return False
    if (fill := np.full(1, ctx.node.op == "Softmax", dtypes.to_numpy(info.dtype))).dtype.kind != "f":
        return False
    sizes = ctx.emit("Shape", match["x"]) if info.static_shape is None else ctx.constant(info.static_shape)
    return ctx.replace_with("ConstantOfShape", sizes, value=fill)


@rule(op("Log", op("Softmax", "x", name="softmax")))
def fuse_log_softmax(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Softmax and a Log with a LogSoftmax, which stays finite where a probability rounds to zero."""
    like = match.get_op("softmax")
    return ctx.is_single_use(match["softmax"]) and ctx.replace_with("LogSoftmax", match["x"], like=like)
