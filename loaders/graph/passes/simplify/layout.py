"""Neighbours that only move or convert data, and can do so in one go."""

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
_POINTWISE = "Abs|Cast|Clip|Elu|Erf|Exp|Gelu|HardSigmoid|HardSwish|LeakyRelu|Log|Neg|Relu|Sigmoid|Softplus|Sqrt|Tanh"
_MAX_PARTS = 256


def permutation(g: RuleContext, transpose: Node) -> list[int]:
    return list(transpose.attribute("perm") or range(len(g.shape(transpose.inputs[0])))[::-1])


def _only_reshapes(g: RuleContext, node: Node) -> bool:
    if node.op != "Transpose":
        return True
    shape = g.shape(node.inputs[0])
    moved = [axis for axis in permutation(g, node) if shape[axis] != 1]
    return moved == sorted(moved)


@rule(chain(_RESHAPING, _RESHAPING))
def merge_reshapes(g: RuleContext, match: MatchResult) -> bool:
    """Two of Reshape, Flatten, Squeeze, Unsqueeze and a Transpose of axes of size 1 become one, or none."""
    first, second = match.get_op("first"), g.node
    x = first.inputs[0]
    if (
        first.op == second.op == "Transpose"
        or g.opset < 5
        or not (_only_reshapes(g, first) and _only_reshapes(g, second))
    ):
        return False
    before, after = g.info(x).shape, g.info(g.result).shape
    if before is not None and before == after:
        return g.forward(x)
    asked = g.info(second.inputs[1]) if second.op == "Reshape" else None
    if asked and (second.attribute("allowzero") or (asked.constant and 0 not in (asked.elements or [0]))):
        return g.become("Reshape", x, second.inputs[1], like=second)
    if after is None:
        return False
    if before is not None:
        for op_type, short, long in (("Unsqueeze", before, after), ("Squeeze", after, before)):
            if (axes := _extra_ones(short, long)) is not None:
                return g.with_axes(op_type, x, axes)
    target = constant_target(before, after, (asked and asked.elements) or ())
    return target is not None and g.become("Reshape", x, g.constant(target))


def _extra_ones(short: tuple[object, ...], long: tuple[object, ...]) -> list[int] | None:
    """The axes of size 1 without which one shape is the other."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


@rule(chain("Unsqueeze", "Unsqueeze"))
def merge_unsqueezes(g: RuleContext, match: MatchResult) -> bool:
    """Two Unsqueezes become one, even where the rank is not known."""
    first = match.get_op("first")
    inner, outer = g.call(first).ints(1, "axes"), g.call().ints(1, "axes")
    if min(inner + outer) < 0:
        return False
    free = [axis for axis in range(max(inner) + len(outer) + 1) if axis not in outer]
    return g.with_axes("Unsqueeze", first.inputs[0], sorted(outer + [free[axis] for axis in inner]))


@rule(op("Transpose", op("Transpose", "x", name="first")))
def merge_transposes(g: RuleContext, match: MatchResult) -> bool:
    """Two Transposes become one, or none."""
    inner = permutation(g, match.get_op("first"))
    order = [inner[axis] for axis in permutation(g, g.node)]
    return (order == sorted(order) and g.forward(match["x"])) or g.become("Transpose", match["x"], perm=order)


@rule(op("Transpose", op(_POINTWISE + "|Add|Sub|Mul|Div", name="middle")))
def cancel_transposes(g: RuleContext, match: MatchResult) -> bool:
    """A Transpose that undoes those before an elementwise op goes, and they with it."""
    middle, order = match.get_op("middle"), permutation(g, g.node)
    sources: list[Tensor | None] = []
    for tensor in middle.inputs:
        maker = tensor.producer
        if maker is not None and maker.op == "Transpose":
            inner = permutation(g, maker)
            if len(inner) != len(order) or [inner[axis] for axis in order] != sorted(order):
                return False
            sources.append(maker.inputs[0])
        elif not tensor or (set(g.shape(tensor)) <= {1} and len(g.shape(tensor)) <= len(order)):
            sources.append(tensor)
        elif g.info(tensor).value is not None and g.info(tensor).constant:
            sources.append(None)
        else:
            return False
    has_transpose = any(t.producer is not None and t.producer.op == "Transpose" for t in middle.inputs)
    if not has_transpose or not g.is_private(match["middle"]) or g.opset < 7:
        return False

    def turned(tensor: Tensor) -> Tensor:
        value = g.value(tensor)
        return g.constant(value.reshape((1,) * (len(order) - value.ndim) + value.shape).transpose(order), value.dtype)

    inputs = [turned(old) if new is None else new for old, new in zip(middle.inputs, sources, strict=True)]
    return g.become(middle.op, *inputs, like=middle)


@rule(op("Cast", op("Cast", "x", name="first")))
def merge_casts(g: RuleContext, match: MatchResult) -> bool:
    """Two Casts become one where the first loses nothing."""
    kinds = [g.info(tensor).dtype for tensor in (match["x"], match["first"], g.result)]
    if not all(kinds):
        raise NotKnownError
    source, middle, target = map(dtypes.to_numpy, kinds)
    if any(dtype.kind not in "biuf" or dtype.isbuiltin == 2 for dtype in (source, middle, target)):
        return False
    if source.kind in "iu" and middle.kind == "f":
        # An integer that is too large for its target wraps, where a float does what the backend likes.
        is_exact = 8 * source.itemsize <= np.finfo(middle).nmant and (
            target.kind in "bf" or np.can_cast(source, target)
        )
    else:
        is_exact = np.can_cast(source, middle)
    return bool(is_exact) and g.become("Cast", match["x"], like=g.node)


@rule(op("Concat"))
def merge_concats(g: RuleContext, match: MatchResult) -> bool:
    """A Concat takes in the Concats before it on the same axis."""
    axis, parts = g.node.attribute("axis", 1), list[Tensor]()
    for tensor in g.node.inputs:
        maker = tensor.producer
        is_inner = maker is not None and maker.op == "Concat" and maker.attribute("axis", 1) == axis
        parts += maker.inputs if maker and is_inner and g.is_private(tensor) else [tensor]
    if parts == g.node.inputs or len(parts) > _MAX_PARTS:
        return False
    return g.become("Concat", *parts, like=g.node)


@rule(op("Concat"))
def drop_split_concat(g: RuleContext, match: MatchResult) -> bool:
    """A Concat of all parts of a Split, in order and on the same axis."""
    split = g.node.inputs[0].producer
    if split is None or split.op != "Split" or split.outputs != g.node.inputs:
        return False
    rank = len(g.shape(g.result))
    same_axis = normal_axis(split.attribute("axis", 0), rank) == normal_axis(g.node.attribute("axis", 1), rank)
    return same_axis and g.forward(split.inputs[0])


def _ranges(g: RuleContext, node: Node) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of a Slice, by axis."""
    call = g.call(node)
    starts, ends = call.ints(1, "starts"), call.ints(2, "ends")
    axes = call.ints(3, "axes") or range(len(starts))
    axes = [axis if axis >= 0 else normal_axis(axis, len(call.shape(0))) for axis in axes]
    return dict(zip(axes, zip(starts, ends, call.ints(4) or [1] * len(starts), strict=True), strict=True))


@rule(chain("Slice", "Slice", 5))
def merge_slices(g: RuleContext, match: MatchResult) -> bool:
    """Two Slices become one: on different axes, or on the same if both count from its start."""
    first = match.get_op("first")
    ranges = _ranges(g, first)
    for axis, (start, end, step) in _ranges(g, g.node).items():
        if axis in ranges:
            offset, limit, stride = ranges[axis]
            if min(offset, limit, start, end) < 0 or stride != 1 or step < 1:
                return False
            start, end = min(offset + start, limit), min(offset + end, limit)
        ranges[axis] = (start, end, step)
    starts, ends, steps = map(list, zip(*ranges.values(), strict=True))
    if g.opset < 10:
        return g.become("Slice", first.inputs[0], starts=starts, ends=ends, axes=list(ranges))
    return g.become("Slice", first.inputs[0], *map(g.constant, (starts, ends, list(ranges), steps)))


@rule(op("Slice"))
def slices_to_split(g: RuleContext, match: MatchResult) -> bool:
    """Slices that between them cut an axis into parts become one Split."""
    x = g.node.inputs[0]
    if not 1 < len(x.readers) <= _MAX_PARTS or len(own := _ranges(g, g.node)) != 1:
        return False
    (axis,) = own
    size, parts = g.shape(x)[axis], {}
    if not isinstance(size, int):
        return False
    for node in (n for n in x.readers if n.op == "Slice" and n.scope is g.node.scope and n.inputs[0] is x):
        try:
            ranges = _ranges(g, node)
        except NotKnownError:
            continue
        if list(ranges) == [axis] and ranges[axis][2] == 1 and (kept := range(size)[slice(*ranges[axis])]):
            parts[kept.start, kept.stop] = node.outputs[0]
    spans = sorted(parts)
    is_tiled = len(spans) > 1 and all(a[1] == b[0] for a, b in itertools.pairwise([(0, 0), *spans, (size, size)]))
    if not is_tiled or g.result not in parts.values():
        return False
    lengths, outputs = [stop - start for start, stop in spans], [parts[span] for span in spans]
    if g.opset >= 13:
        return g.become("Split", x, g.constant(lengths), outputs=outputs, axis=axis)
    return g.become("Split", x, outputs=outputs, axis=axis, split=lengths)


@rule(op("Where", op("Not", "condition"), "yes", "no"))
def swap_where(g: RuleContext, match: MatchResult) -> bool:
    """A Where of a negated condition swaps its inputs."""
    return g.become("Where", match["condition"], match["no"], match["yes"])
