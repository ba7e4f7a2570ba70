"""Arithmetic on dynamic sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import OPEN_END, Dim, Shape
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_ON_SIZES = (
    "Add|Cast|Concat|Div|Expand|Gather|Max|Min|Mul|Neg|ReduceProd|Reshape|Shape|Size|Slice|Squeeze|Sub|Unsqueeze|Where"
)


def constant_target(source: Shape | None, result: Shape, asked: Sequence[Dim] = ()) -> list[int] | None:
    """A constant shape with which Reshape gets from one shape to another, given the one that it was `asked` for."""
    if 0 in result:
        return None
    target = [
        size if isinstance(size, int) else 0 if source and source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(result)
    ]
    # Beside a size that turns out to be zero, -1 has no meaning. That may only be so where it was before.
    was_open = -1 in asked and -1 in target and asked.index(-1) == target.index(-1)
    return target if target.count(-1) + (0 in target) <= 1 or (was_open and target.count(-1) == 1) else None


@rule(op("Reshape", "x", "shape"))
def constant_reshape(g: RuleContext, match: MatchResult) -> bool:
    """A computed shape becomes a constant, with 0 for a size that stays and -1 for the one that follows."""
    asked = g.info(match["shape"])
    if asked.constant:
        return False
    target = constant_target(g.info(match["x"]).shape, g.shape(g.result), asked.elements or ())
    return target is not None and g.become("Reshape", match["x"], g.constant(target))


@rule(op("Expand", "x", "shape"))
def constant_expand(g: RuleContext, match: MatchResult) -> bool:
    """A computed shape becomes a constant, with 1 for a size that stays."""
    source, result = g.shape(match["x"]), g.shape(g.result)
    before = (1,) * (len(result) - len(source)) + source
    target = [1 if old == new else new for old, new in zip(before, result, strict=True)]
    is_constant = all(isinstance(size, int) for size in target)
    return is_constant and not g.info(match["shape"]).constant and g.become("Expand", match["x"], g.constant(target))


@rule(op("Slice"))
def constant_slice(g: RuleContext, match: MatchResult) -> bool:
    """A computed end of a Slice becomes a constant where it is counted from the end of the axis."""
    call = g.call()
    if not call.has(2) or call.inputs[2].constant or set(call.ints(4)) - {1}:
        return False
    ends, sizes = call.dims(2), call.shape(0)
    fixed: list[Dim] = []
    for end, axis in zip(ends, call.ints(3) or range(len(ends)), strict=True):
        gap = end - sizes[axis]
        is_near_end = isinstance(gap, int) and (gap >= 0 or g.analysis.symbols.is_size(end))
        fixed.append(
            end if isinstance(end, int) or not is_near_end else gap if isinstance(gap, int) and gap < 0 else OPEN_END
        )
    if not all(isinstance(end, int) for end in fixed):
        return False
    is_long = call.inputs[2].dtype == TensorProto.INT64
    constant = g.constant(
        [2**63 - 1 if is_long and e == OPEN_END else e for e in fixed], np.int64 if is_long else np.int32
    )
    return g.become("Slice", *g.node.inputs[:2], constant, *g.node.inputs[3:])


@rule(op(_ON_SIZES))
def share_sizes(g: RuleContext, match: MatchResult) -> bool:
    """Sizes that an earlier node has found already, in whatever way."""
    fact = g.info(g.result)
    if fact.constant or fact.elements is None:
        return False
    key = (fact.dtype, fact.shape, tuple(fact.elements))
    if (known := g.earlier(key)) is not None:
        return g.forward(known)
    g.remember(key, g.result)
    if g.node.op == "Shape":
        for size in fact.elements:
            g.remember(("among", size), g.result)
    return False


@rule(op(_ON_SIZES.replace("|Shape", "")))
def pick_sizes(g: RuleContext, match: MatchResult) -> bool:
    """A chain that only picks and arranges the sizes of one Shape becomes a Gather."""
    fact, source = g.info(g.result), g.node.inputs[0].producer
    sizes = fact.elements
    is_short = g.node.op in ("Gather", "Slice") and source is not None and source.op == "Shape"
    if fact.constant or not sizes or fact.dtype != TensorProto.INT64 or is_short:
        return False
    for size in sizes:
        whole = None if isinstance(size, int) else g.earlier(("among", size))
        held = g.info(whole).elements if whole else None
        if whole and held and set(held).issuperset(sizes):
            indices = np.reshape([held.index(one) for one in sizes], fact.static_shape or ())
            return g.become("Gather", whole, g.constant(indices))
    return False


@rule(chain("Shape", "Gather|Slice", 5))
def narrow_shape(g: RuleContext, match: MatchResult) -> bool:
    """A run of sizes from a Shape that nothing else reads becomes a Shape with `start` and `end`."""
    sizes, x = tuple(g.info(g.result).elements or ()), match.get_op("first").inputs[0]
    if g.opset < 15 or not sizes or len(g.shape(g.result)) != 1 or not g.is_private(match["first"]):
        return False
    shape = g.shape(x)
    start = next((axis for axis in range(len(shape)) if shape[axis : axis + len(sizes)] == sizes), None)
    return start is not None and g.become("Shape", x, start=start, end=start + len(sizes))


@rule(op("Shape|Size", "x"))
def measure_earlier(g: RuleContext, match: MatchResult) -> bool:
    """A tensor that is computed only to be measured gives way to an input of the same shape."""
    x: Tensor = match["x"]
    if x.producer is None or not g.is_private(x):
        return False
    same = [tensor for tensor in x.producer.inputs if tensor and g.info(tensor).shape == g.shape(x)]
    return bool(same) and g.become(g.node.op, same[0], like=g.node)


@rule(op("CastLike", "x", "other"))
def plain_cast(g: RuleContext, match: MatchResult) -> bool:
    """A CastLike to a known type becomes a Cast, which frees the other input."""
    to = g.info(match["other"]).dtype
    return to != 0 and g.become("Cast", match["x"], like=g.node, to=to)
