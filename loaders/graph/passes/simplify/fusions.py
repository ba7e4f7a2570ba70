"""Rules that fuse a group of elementary ops into a single op, if the model's opset has one."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.dtypes import Array, to_numpy
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult, OpTypePattern


def is_near(ctx: RuleContext, match: MatchResult, **wanted: float) -> bool:
    """Whether the named constants are close to the given values, and would not add axes to `x` by broadcasting."""
    for name, value in wanted.items():
        rank = len(ctx.shape(match[name]))
        adds_axes = rank and rank > len(ctx.shape(match["x"]))
        if adds_axes or not math.isclose(ctx.scalar(match[name]), value, rel_tol=1e-6):
            return False
    return True


def is_moderate(factors: Array) -> bool:
    """Whether factors are near enough to 1 to be multiplied into another constant, without leaving its range."""
    return bool(np.all((abs(factors) > 1e-6) & (abs(factors) < 1e6)))


def is_fusable(ctx: RuleContext, match: MatchResult) -> bool:
    """Whether the match is float32 and its intermediates have no other consumers. Its input is named `x`."""
    nodes = [node for node in match.get_nodes() if node is not match["x"].producer]
    inner = (tensor for node in nodes[1:] for tensor in node.outputs)
    is_self_contained = all(not tensor.is_output and set(nodes).issuperset(tensor.readers) for tensor in inner)
    return is_self_contained and ctx.info(ctx.result).dtype == TensorProto.FLOAT


def is_norm_of_last_axis(ctx: RuleContext, match: MatchResult, *means: str) -> bool:
    """Whether the named ReduceMean nodes, `scale` and `epsilon` suit a norm of the last axis of `x`.

    That axis must not be empty, since ONNX Runtime's norms refuse it.
    """
    shape = ctx.shape(match["x"])
    for mean in (match.get_op(name) for name in means):
        if ctx.node_context(mean).ints(1, "axes") not in ([-1], [len(shape) - 1]) or not mean.attribute("keepdims", 1):
            return False
    return ctx.shape(match["scale"]) == shape[-1:] != (0,) and len(ctx.shape(match["epsilon"])) <= len(shape)


def _layer_norms() -> list[OpTypePattern]:
    patterns = []
    for axes in ((), ("=axes",)):
        centred = op("Sub", "x", op("ReduceMean", "x", *axes, name="mean"), name="centred")
        for square in (op("Pow", centred, "=two"), op("Mul", centred, centred)):
            std_dev = op("Sqrt", op("Add", op("ReduceMean", square, *axes, name="variance"), "=epsilon"))
            patterns.append(op("Mul", op("Div", centred, std_dev), "=scale"))
    return patterns


@rule(_layer_norms())
def fuse_layer_norm(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace an expanded layer norm over the last axis with a LayerNormalization (opset 17 and later)."""
    if ctx.opset < 17 or not is_fusable(ctx, match) or not is_norm_of_last_axis(ctx, match, "mean", "variance"):
        return False
    if match.get_tensor("two") and not is_near(ctx, match, two=2):
        return False
    epsilon = float(ctx.scalar(match["epsilon"]))
    return ctx.replace_with("LayerNormalization", match["x"], match["scale"], axis=-1, epsilon=epsilon)


@rule(op("Add", op("LayerNormalization", "x", "scale", name="norm"), "=bias"))
def fold_norm_bias(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold an Add of a constant into the bias of the preceding LayerNormalization, if that has no bias."""
    norm = match.get_op("norm")
    is_private = len(norm.outputs) == 1 and ctx.is_single_use(match["norm"])
    if not is_private or ctx.shape(match["bias"]) != ctx.shape(match["scale"]):
        return False
    return ctx.replace_with(norm.op, match["x"], match["scale"], match["bias"], like=norm)


_RAMP = op("Clip", op("Add", "x", "=three"), "=zero", "=top")


@rule(op("Div", _RAMP, "=six"), op("Div", op("Mul", _RAMP, "x", name="gated"), "=six"))
def fuse_hard_sigmoid(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `Clip(x + 3, 0, 6) / 6` with a HardSigmoid."""
    if not (is_near(ctx, match, three=3, zero=0, top=6, six=6) and is_fusable(ctx, match)):
        return False
    if match.get_op("gated") is None:
        return ctx.replace_with("HardSigmoid", match["x"], alpha=1 / 6, beta=0.5)
    return ctx.replace_with("Mul", match["x"], ctx.emit("HardSigmoid", match["x"], alpha=1 / 6, beta=0.5))


@rule(op("Mul", "x", op("HardSigmoid", "x", name="gate")))
def fuse_hard_swish(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `x * HardSigmoid(x)` with a HardSwish (opset 14 and later)."""
    gate = match.get_op("gate")
    fits = math.isclose(gate.attribute("alpha", 0.2), 1 / 6, rel_tol=1e-6) and gate.attribute("beta", 0.5) == 0.5
    return fits and ctx.opset >= 14 and is_fusable(ctx, match) and ctx.replace_with("HardSwish", match["x"])


def _limits(ctx: RuleContext, node: Node) -> tuple[float, float]:
    """Return the lower and upper bound that a Relu, Clip, Max or Min applies."""
    if node.op == "Relu":
        return 0, math.inf
    if node.op == "Clip":
        node_ctx = ctx.node_context(node)
        largest = float(np.finfo(np.float32).max)  # an omitted limit still catches an infinity
        low, high = (ctx.scalar(node.inputs[i]) if node_ctx.has(i) else d for i, d in ((1, -largest), (2, largest)))
        return low, high
    _, bound = node.inputs
    if ctx.shape(bound):
        raise ValueError("a limit with axes would broadcast")
    return (ctx.scalar(bound), math.inf) if node.op == "Max" else (-math.inf, ctx.scalar(bound))


@rule(chain("Relu|Clip|Max|Min", "Relu|Clip|Max|Min", 3))
def merge_clips(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace two consecutive clamps (Relu, Clip, or Max or Min with a scalar constant) with one Clip."""
    first, dtype = match.get_op("first"), ctx.info(ctx.result).dtype
    if ctx.opset < 11 or dtype != TensorProto.FLOAT or ctx.node.inputs[0] is not match["first"]:
        return False
    (a, b), (c, d) = _limits(ctx, first), _limits(ctx, ctx.node)
    low, high = max(a, c), min(b, d)
    if not (a <= b and c <= d and low <= high and ctx.is_single_use(match["first"])):
        return False
    return ctx.replace_with("Clip", first.inputs[0], ctx.constant(low, np.float32), ctx.constant(high, np.float32))


@rule(op("Mul", op("Mul", "x", "=a", name="first"), "=b"), op("Add", op("Add", "x", "=a", name="first"), "=b"))
def merge_constants(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace `(x * a) * b` with `x * (a * b)` for small constant tensors `a` and `b`, and likewise for Add.

    Adds are merged only for integers, since float terms could cancel each other.
    """
    a, b = match["a"], match["b"]
    if ctx.info(a).value is None or ctx.info(b).value is None or not ctx.is_single_use(match["first"]) or ctx.opset < 7:
        return False
    first, second = ctx.value(a), ctx.value(b)
    dtype = to_numpy(ctx.info(a).dtype)
    may_merge_floats = ctx.node.op == "Mul" and dtype in (np.float32, np.float64)
    if not (dtype.kind in "iu" or (may_merge_floats and is_moderate(first) and is_moderate(second))):
        return False
    merged = np.multiply(first, second) if ctx.node.op == "Mul" else np.add(first, second)
    is_small = merged.size <= max(first.size, second.size)
    return is_small and ctx.replace_with(ctx.node.op, match["x"], ctx.constant(merged, dtype))
