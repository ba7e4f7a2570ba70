"""Rules that merge or cancel adjacent ops which only move or convert data, such as Reshape, Transpose and Cast."""

from __future__ import annotations

import itertools

import numpy as np

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import NotKnownError, normal_axis
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.passes.simplify.shape_arithmetic import constant_target
from onnxchain.loaders.graph.rewriter import MatchResult

_RESHAPING = "Reshape|Flatten|Squeeze|Unsqueeze|Transpose"
_MAX_PARTS = 256


def permutation(ctx: RuleContext, transpose: Node) -> list[int]:
    """Return a Transpose's `perm`, which defaults to reversing the axes."""
    return list(transpose.attribute("perm") or range(len(ctx.shape(transpose.inputs[0])))[::-1])


def _only_reshapes(ctx: RuleContext, node: Node) -> bool:
    if node.op != "Transpose":
        return True
    shape = ctx.shape(node.inputs[0])
    moved = [axis for axis in permutation(ctx, node) if shape[axis] != 1]
    return moved == sorted(moved)


@rule(chain(_RESHAPING, _RESHAPING))
def merge_reshapes(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive reshaping ops with one, or remove both if they cancel out.

    These are Reshape, Flatten, Squeeze, Unsqueeze, and a Transpose that only moves axes of size 1.
    """
    first, second = match.get_op("first"), ctx.node
    x = first.inputs[0]
    both_reshape = _only_reshapes(ctx, first) and _only_reshapes(ctx, second)
    if first.op == second.op == "Transpose" or ctx.opset < 5 or not both_reshape:
        return False
    before, after = ctx.info(x).shape, ctx.info(ctx.result).shape
    if before is not None and before == after:
        return ctx.forward(x)
    requested = ctx.info(second.inputs[1]) if second.op == "Reshape" else None
    if requested and (second.attribute("allowzero") or (requested.constant and 0 not in (requested.elements or [0]))):
        return ctx.replace_with("Reshape", x, second.inputs[1], like=second)
    if after is None:
        return False
    if before is not None:
        for op_type, short, long in (("Unsqueeze", before, after), ("Squeeze", after, before)):
            if (axes := _extra_ones(short, long)) is not None:
                return ctx.replace_with(op_type, x, axes=axes)
    target = constant_target(before, after, (requested and requested.elements) or ())
    return target is not None and ctx.replace_with("Reshape", x, ctx.constant(target))


def _extra_ones(short: tuple[object, ...], long: tuple[object, ...]) -> list[int] | None:
    """Return the axes of size 1 whose removal turns `long` into `short`, or None if that is not possible."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


@rule(chain("Unsqueeze", "Unsqueeze"))
def merge_unsqueezes(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive Unsqueezes with one, even if the rank is not known."""
    first = match.get_op("first")
    inner, outer = ctx.node_context(first).ints(1, "axes"), ctx.node_context().ints(1, "axes")
    if min(inner + outer) < 0:
        return False
    free = [axis for axis in range(max(inner) + len(outer) + 1) if axis not in outer]
    return ctx.replace_with("Unsqueeze", first.inputs[0], axes=sorted(outer + [free[axis] for axis in inner]))


@rule(op("Transpose", op("Transpose", "x", name="first")))
def merge_transposes(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive Transposes with one, or remove both if they cancel out."""
    inner = permutation(ctx, match.get_op("first"))
    order = [inner[axis] for axis in permutation(ctx, ctx.node)]
    return (order == sorted(order) and ctx.forward(match["x"])) or ctx.replace_with("Transpose", match["x"], perm=order)


@rule(op("Cast", op("Cast", "x", name="first")))
def merge_casts(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive Casts with one if the first is lossless."""
    onnx_types = [ctx.info(tensor).dtype for tensor in (match["x"], match["first"], ctx.result)]
    if not all(onnx_types):
        raise NotKnownError
    source, middle, target = map(dtypes.to_numpy, onnx_types)
    if not all(map(dtypes.is_native, (source, middle, target))):
        return False
    if source.kind in "iu" and middle.kind == "f":
        # An integer that overflows the target type wraps around, but for a float the result depends on the backend.
        fits_target = target.kind in "bf" or np.can_cast(source, target)
        is_exact = fits_target and 8 * source.itemsize <= np.finfo(middle).nmant
    else:
        is_exact = np.can_cast(source, middle)
    return bool(is_exact) and ctx.replace_with("Cast", match["x"], like=ctx.node)


@rule(op("Concat"))
def merge_concats(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace nested Concats on the same axis with one Concat."""
    axis = ctx.node.attribute("axis", 1)
    parts: list[Tensor] = []
    for tensor in ctx.node.inputs:
        inner = tensor.made_by("Concat")
        is_merged = inner and inner.attribute("axis", 1) == axis and ctx.is_single_use(tensor)
        parts += inner.inputs if inner and is_merged else [tensor]
    if parts == ctx.node.inputs or len(parts) > _MAX_PARTS:
        return False
    return ctx.replace_with("Concat", *parts, like=ctx.node)


@rule(op("Concat"))
def drop_split_concat(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Concat of all outputs of a Split, in order and on the same axis, with the Split's input."""
    if not (split := ctx.node.inputs[0].made_by("Split")) or split.outputs != ctx.node.inputs:
        return False
    rank = len(ctx.shape(ctx.result))
    same_axis = normal_axis(split.attribute("axis", 0), rank) == normal_axis(ctx.node.attribute("axis", 1), rank)
    return same_axis and ctx.forward(split.inputs[0])


def _ranges(ctx: RuleContext, node: Node) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of a Slice, by axis."""
    node_ctx = ctx.node_context(node)
    starts, ends = node_ctx.ints(1, "starts"), node_ctx.ints(2, "ends")
    axes = node_ctx.ints(3, "axes") or range(len(starts))
    axes = [axis if axis >= 0 else normal_axis(axis, len(node_ctx.shape(0))) for axis in axes]
    return dict(zip(axes, zip(starts, ends, node_ctx.ints(4) or [1] * len(starts), strict=True), strict=True))


@rule(chain("Slice", "Slice", 5))
def merge_slices(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive Slices with one. On an axis that both slice, no index may be negative."""
    first = match.get_op("first")
    ranges = _ranges(ctx, first)
    for axis, (start, end, step) in _ranges(ctx, ctx.node).items():
        if axis in ranges:
            offset, limit, stride = ranges[axis]
            if min(offset, limit, start, end) < 0 or stride != 1 or step < 1:
                return False
            start, end = min(offset + start, limit), min(offset + end, limit)
        ranges[axis] = (start, end, step)
    starts, ends, steps = map(list, zip(*ranges.values(), strict=True))
    if ctx.opset < 10:
        return ctx.replace_with("Slice", first.inputs[0], starts=starts, ends=ends, axes=list(ranges))
    return ctx.replace_with("Slice", first.inputs[0], *map(ctx.constant, (starts, ends, list(ranges), steps)))


@rule(op("Slice"))
def slices_to_split(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace several Slices that together partition an axis of one tensor with one Split."""
    x = ctx.node.inputs[0]
    if not 1 < len(x.readers) <= _MAX_PARTS or len(own := _ranges(ctx, ctx.node)) != 1:
        return False
    (axis,) = own
    if not isinstance(size := ctx.shape(x)[axis], int):
        return False
    parts = {}
    for node in (n for n in x.readers if n.op == "Slice" and n.scope is ctx.node.scope and n.inputs[0] is x):
        try:
            ranges = _ranges(ctx, node)
        except NotKnownError:
            continue
        if list(ranges) == [axis] and ranges[axis][2] == 1 and (kept := range(size)[slice(*ranges[axis])]):
            parts[kept.start, kept.stop] = node.outputs[0]
    spans = sorted(parts)
    is_tiled = len(spans) > 1 and all(a[1] == b[0] for a, b in itertools.pairwise([(0, 0), *spans, (size, size)]))
    if not is_tiled or ctx.result not in parts.values():
        return False
    lengths, outputs = [stop - start for start, stop in spans], [parts[span] for span in spans]
    if ctx.opset >= 13:
        return ctx.replace_with("Split", x, ctx.constant(lengths), outputs=outputs, axis=axis)
    return ctx.replace_with("Split", x, outputs=outputs, axis=axis, split=lengths)


@rule(op("Where", op("Not", "condition"), "yes", "no"))
def swap_where(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `Where(Not(c), a, b)` with `Where(c, b, a)`."""
    return ctx.replace_with("Where", match["condition"], match["no"], match["yes"])
