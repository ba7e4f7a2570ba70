"""Rules that fuse GELU, RMS norm and rotary embedding, as the standard's ops. `Fuse` uses the matching half too."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import normal_axis
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.fusions import is_fusable, is_near, is_norm_of_last_axis
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult, OpTypePattern

_CUBES = op("Pow", "x", "=three"), op("Mul", op("Mul", "x", "x"), "x")
_CURVES = [
    op("Erf", op("Div|Mul", "x", "=root", name="scaled")),
    *(op("Tanh", op("Mul", op("Add", "x", op("Mul", cube, "=small")), "=root")) for cube in _CUBES),
]
GELUS = [
    pattern
    for gate in (op("Add", curve, "=one") for curve in _CURVES)
    for pattern in (
        op("Mul", op("Mul", "x", gate), "=half"),
        op("Mul", op("Mul", "x", "=half"), gate),
        op("Mul", op("Mul", gate, "=half"), "x"),
    )
]


def gelu_approximation(ctx: RuleContext, match: MatchResult) -> str | None:
    """Return the `approximate` of the Gelu that a match of `GELUS` computes, or None if it computes none."""
    if scaled := match.get_op("scaled"):
        wanted = {"root": math.sqrt(2 if scaled.op == "Div" else 0.5)}
    else:
        wanted = {"root": math.sqrt(2 / math.pi), "small": 0.044715}
        if match.get_tensor("three"):
            wanted["three"] = 3
    fits = is_near(ctx, match, one=1, half=0.5, **wanted) and is_fusable(ctx, match)
    return ("none" if scaled else "tanh") if fits else None


@rule(GELUS)
def fuse_gelu(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `0.5 * x * (1 + Erf(x / sqrt(2)))`, or its approximation by Tanh, with a Gelu (opset 20 and later)."""
    kind = gelu_approximation(ctx, match) if ctx.opset >= 20 else None
    return bool(kind) and ctx.replace_with("Gelu", match["x"], approximate=kind if kind == "tanh" else None)


def _rms_norms() -> list[OpTypePattern]:
    patterns: list[OpTypePattern] = []
    for axes in ((), ("=axes",)):
        for square in (op("Pow", "x", "=two"), op("Mul", "x", "x")):
            mean = op("Add", op("ReduceMean", square, *axes, name="mean"), "=epsilon")
            root = op("Sqrt", mean)
            inverses = op("Reciprocal", root), op("Div", "=one", root), op("Pow", mean, "=power")
            normed = [op("Div", "x", root), *(op("Mul", "x", inverse) for inverse in inverses)]
            patterns += (op("Mul", each, "=scale") for each in normed)
    return patterns


RMS_NORMS = _rms_norms()


def rms_epsilon(ctx: RuleContext, match: MatchResult) -> float | None:
    """Return the epsilon of a match of `RMS_NORMS`, or None if it is no norm over the last axis."""
    wanted = {name: n for name, n in {"two": 2, "one": 1, "power": -0.5}.items() if match.get_tensor(name)}
    fits = is_norm_of_last_axis(ctx, match, "mean") and is_near(ctx, match, **wanted) and is_fusable(ctx, match)
    return float(ctx.scalar(match["epsilon"])) if fits else None


@rule(RMS_NORMS)
def fuse_rms_norm(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace an expanded RMS norm over the last axis with an RMSNormalization (opset 23 and later)."""
    epsilon = rms_epsilon(ctx, match) if ctx.opset >= 23 else None
    return epsilon is not None and ctx.replace_with("RMSNormalization", match["x"], match["scale"], epsilon=epsilon)


_ROTATED = op("Concat", op("Neg", "second"), "first", name="rotated")
ROTARY = op("Add", op("Mul", "x", "cos", name="straight"), op("Mul", _ROTATED, "sin", name="crossed"))
_KEEPS_LAST_AXIS = {"Cast", "Cos", "Identity", "Sin"}


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding of `x`, which has the shape [batch, heads, length, width]."""

    x: Tensor
    cos: Tensor
    """It has the shape [batch, length, width / 2], as has `sin`."""
    sin: Tensor


def rotation(ctx: RuleContext, match: MatchResult) -> Rotation | None:
    """Return the rotary embedding that a match of `ROTARY` computes, with new nodes for its tables, or None."""
    x, shape = match["x"], ctx.shape(match["x"])
    if len(shape) != 4 or not isinstance(width := shape[3], int) or width % 2 or ctx.opset < 13:
        return None
    halves = [_part(ctx, match[name], x) for name in ("first", "second")]
    on_last_axis = match.get_op("rotated").attribute("axis") in (-1, 3)
    if halves != [range(width // 2), range(width // 2, width)] or not on_last_axis:
        return None
    is_float = ctx.info(x).dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
    if not (is_float and ctx.is_single_use(match["straight"], match["crossed"])):
        return None
    for table in match["cos"], match["sin"]:
        sizes = (1, 1, 1, 1, *ctx.shape(table))[-4:]
        if len(ctx.shape(table)) > 4 or (sizes[1], sizes[3]) != (1, width) or not _has_equal_halves(ctx, table):
            return None
        # A table may also be larger than `x` where that has a size of 1.
        if any(own == 1 != size for own, size in zip(shape, sizes, strict=True)):
            return None
    return Rotation(x, *(_half_table(ctx, match[name], x) for name in ("cos", "sin")))


def _part(ctx: RuleContext, tensor: Tensor, x: Tensor) -> range | None:
    """Return the part of the last axis of `x` that a tensor is, or None."""
    node, width = tensor.made_by("Slice", "Split"), ctx.shape(x)[-1]
    if node is None or node.inputs[0] is not x or not isinstance(width, int):
        return None
    if node.op == "Split":
        sizes = [ctx.shape(part)[-1] for part in node.outputs[: node.outputs.index(tensor) + 1]]
        is_known = node.attribute("axis", 0) in (-1, 3) and all(isinstance(size, int) for size in sizes)
        return range(sum(sizes[:-1]), sum(sizes)) if is_known else None  # type: ignore[arg-type]
    given = ctx.node_context(node)
    if given.ints(3) not in ([-1], [3]) or given.ints(4) not in ([], [1]):
        return None
    return range(width)[given.ints(1)[0] : given.ints(2)[0]]


def _has_equal_halves(ctx: RuleContext, table: Tensor) -> bool:
    """Whether the second half of the last axis repeats the first."""
    axis = -1
    while not ctx.info(table).constant or not (table.is_stored or ctx.info(table).value is not None):
        if (node := table.producer) is None:
            return False
        table, rank = node.inputs[0], len(ctx.shape(node.outputs[0]))
        if node.op == "Concat":
            return node.inputs == [table, table] and normal_axis(node.attribute("axis"), rank) == rank + axis
        if node.op == "Transpose" and node.attribute("perm"):
            axis = node.attribute("perm")[axis] - rank
        elif node.op == "Mul" and ctx.shape(node.inputs[1]) == ():
            continue
        elif node.op in ("Gather", "Slice", "Unsqueeze", "Squeeze", "Reshape", "Expand") and axis == -1:
            if ctx.shape(table)[-1] != ctx.shape(node.outputs[0])[-1] or _reorders_last_axis(ctx, node):
                return False
        elif node.op not in _KEEPS_LAST_AXIS:
            return False
    first, second = np.split(ctx.value(table), 2, axis)
    return np.array_equal(first, second)


def _reorders_last_axis(ctx: RuleContext, node: Node) -> bool:
    rank = len(ctx.shape(node.inputs[0]))
    if node.op == "Slice":
        return min(ctx.node_context(node).ints(4), default=1) < 0
    return node.op == "Gather" and normal_axis(node.attribute("axis", 0), rank) == rank - 1


def _half_table(ctx: RuleContext, table: Tensor, x: Tensor) -> Tensor:
    """Return the first half of a table, for each row of the batch and each position of `x`."""
    batch, _, length, width = ctx.shape(x)
    if known := ctx.earlier(key := ("half table", table, batch, length)):
        return known
    new, rank = ctx.builder(), len(ctx.shape(table))
    assert isinstance(width, int)
    half = new.op("Slice", table, starts=[0], ends=[width // 2], axes=[-1])
    half = new.op("Squeeze", half, axes=[rank - 3]) if rank > 2 else half
    sizes = (size if isinstance(size, int) else new.size(x, axis) for axis, size in ((0, batch), (2, length)))
    half = new.op("Expand", half, new.joined(*sizes, 1))
    ctx.adopt(new)
    ctx.remember(key, half)
    return half


@rule(ROTARY)
def fuse_rotary_embedding(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `x * cos + rotate_half(x) * sin` with a RotaryEmbedding (opset 23 and later)."""
    found = rotation(ctx, match) if ctx.opset >= 23 else None
    return found is not None and ctx.replace_with("RotaryEmbedding", found.x, found.cos, found.sin)
