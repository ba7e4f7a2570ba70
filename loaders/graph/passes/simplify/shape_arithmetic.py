"""Rules that simplify run-time computations on dynamic shapes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import OPEN_END, Dim, Shape
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_SHAPE_OPS = (
    "Add|Cast|Concat|Div|Expand|Gather|Max|Min|Mul|Neg|ReduceProd|Reshape|Shape|Size|Slice|Squeeze|Sub|Unsqueeze|Where"
)


def constant_target(source: Shape | None, result: Shape, requested: Sequence[Dim]) -> list[int] | None:
    """Return a constant `shape` input that makes a Reshape turn `source` into `result`, or None if there is none.

    `requested` is the Reshape's current `shape` input, if its elements are known.
    """
    if 0 in result:
        return None
    target = [
        size if isinstance(size, int) else 0 if source and source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(result)
    ]
    # -1 is undefined if a copied size turns out to be 0, so combine the two only if -1 was already on that axis.
    had_minus_one = -1 in requested and -1 in target and requested.index(-1) == target.index(-1)
    return target if target.count(-1) + (0 in target) <= 1 or (had_minus_one and target.count(-1) == 1) else None


@rule(op("Reshape", "x", "shape"))
def constant_reshape(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Reshape's computed shape with a constant, using 0 for unchanged sizes and -1 for an inferred one."""
    requested = ctx.info(match["shape"])
    if requested.constant:
        return False
    target = constant_target(ctx.info(match["x"]).shape, ctx.shape(ctx.result), requested.elements or ())
    return target is not None and ctx.replace_with("Reshape", match["x"], ctx.constant(target))


@rule(op("Expand", "x", "shape"))
def constant_expand(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace an Expand's computed shape with a constant, using 1 for unchanged sizes."""
    source, result = ctx.shape(match["x"]), ctx.shape(ctx.result)
    before = (1,) * (len(result) - len(source)) + source
    target = [1 if old == new else new for old, new in zip(before, result, strict=True)]
    if ctx.info(match["shape"]).constant or not all(isinstance(size, int) for size in target):
        return False
    return ctx.replace_with("Expand", match["x"], ctx.constant(target))


@rule(op("Slice"))
def constant_slice(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Slice's computed `ends` with a constant if they are at a fixed offset from the end of the axis."""
    node_ctx = ctx.node_context()
    if not node_ctx.has(2) or node_ctx.inputs[2].constant or set(node_ctx.ints(4)) - {1}:
        return False
    ends, sizes = node_ctx.dims(2), node_ctx.shape(0)
    fixed: list[int] = []
    for end, axis in zip(ends, node_ctx.ints(3) or range(len(ends)), strict=True):
        gap = end - sizes[axis]
        if isinstance(end, int):
            fixed.append(end)
        elif isinstance(gap, int) and (gap >= 0 or ctx.analysis.symbols.is_size(end)):
            fixed.append(gap if gap < 0 else OPEN_END)
        else:
            return False
    dtype = np.int64 if node_ctx.inputs[2].dtype == TensorProto.INT64 else np.int32
    constant = ctx.constant([np.iinfo(dtype).max if end == OPEN_END else end for end in fixed], dtype)
    return ctx.replace_with("Slice", *ctx.node.inputs[:2], constant, *ctx.node.inputs[3:])


@rule(op(_SHAPE_OPS))
def share_sizes(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a shape computation with an earlier tensor that holds the same sizes, however it was computed."""
    info = ctx.info(ctx.result)
    if info.constant or info.elements is None:
        return False
    key = (info.dtype, info.shape, tuple(info.elements))
    if (known := ctx.earlier(key)) is not None:
        return ctx.forward(known)
    ctx.remember(key, ctx.result)
    if ctx.node.op == "Shape":
        for size in info.elements:
            ctx.remember(("among", size), ctx.result)
    return False


@rule(op(_SHAPE_OPS.replace("|Shape", "")))
def pick_sizes(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a chain of ops that only selects and reorders the sizes from one Shape with a Gather."""
    info = ctx.info(ctx.result)
    sizes = info.elements
    is_minimal = ctx.node.op in ("Gather", "Slice") and ctx.node.inputs[0].made_by("Shape")
    if info.constant or not sizes or info.dtype != TensorProto.INT64 or is_minimal:
        return False
    for size in sizes:
        shape_tensor = None if isinstance(size, int) else ctx.earlier(("among", size))
        all_sizes = ctx.info(shape_tensor).elements if shape_tensor else None
        if shape_tensor and all_sizes and set(all_sizes).issuperset(sizes):
            indices = np.reshape([all_sizes.index(dim) for dim in sizes], info.static_shape or ())
            return ctx.replace_with("Gather", shape_tensor, ctx.constant(indices))
    return False


@rule(chain("Shape", "Gather|Slice", 5))
def narrow_shape(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Gather or Slice of adjacent sizes from a single-use Shape with a Shape that has `start` and `end`."""
    sizes, x = tuple(ctx.info(ctx.result).elements or ()), match.get_op("first").inputs[0]
    if ctx.opset < 15 or not sizes or len(ctx.shape(ctx.result)) != 1 or not ctx.is_single_use(match["first"]):
        return False
    shape = ctx.shape(x)
    start = next((axis for axis in range(len(shape)) if shape[axis : axis + len(sizes)] == sizes), None)
    return start is not None and ctx.replace_with("Shape", x, start=start, end=start + len(sizes))


@rule(op("Shape|Size", "x"))
def measure_earlier(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `Shape(f(x))` with `Shape(x)` if `f` keeps the shape and has no other consumer. Likewise for Size."""
    x = match["x"]
    if x.producer is None or not ctx.is_single_use(x):
        return False
    same = [tensor for tensor in x.producer.inputs if tensor and ctx.info(tensor).shape == ctx.shape(x)]
    return bool(same) and ctx.replace_with(ctx.node.op, same[0], like=ctx.node)


@rule(op("CastLike", "x", "other"))
def plain_cast(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a CastLike to a known type with a Cast, which does not need the second input."""
    to = ctx.info(match["other"]).dtype
    return to != 0 and ctx.replace_with("Cast", match["x"], like=ctx.node, to=to)
