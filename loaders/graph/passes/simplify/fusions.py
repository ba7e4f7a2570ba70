"""Spelt-out forms of ops that the model's opset has."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.dtypes import to_numpy
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult, OpTypePattern


def _is_near(g: RuleContext, match: MatchResult, **wanted: float) -> bool:
    """Whether named constants have these values, and do not add axes to `x`."""
    for name, value in wanted.items():
        rank = len(g.shape(match[name]))
        if not math.isclose(g.scalar(match[name]), value, rel_tol=1e-6) or (rank and rank > len(g.shape(match["x"]))):
            return False
    return True


def _is_closed(g: RuleContext, match: MatchResult, *leaves: str) -> bool:
    """Whether nothing else needs what the matched nodes make on the way, and they work on float32."""
    outside = {match[name].producer for name in leaves}
    nodes = [node for node in match.get_nodes() if node not in outside]
    inner = (tensor for node in nodes[1:] for tensor in node.outputs)
    is_sealed = all(not tensor.is_output and set(nodes).issuperset(tensor.readers) for tensor in inner)
    return is_sealed and g.info(g.result).dtype == TensorProto.FLOAT


def _layer_norms() -> list[OpTypePattern]:
    patterns = []
    for axes in ((), ("=axes",)):
        centred = op("Sub", "x", op("ReduceMean", "x", *axes, name="mean"), name="centred")
        for square in (op("Pow", centred, "=two"), op("Mul", centred, centred)):
            spread = op("Sqrt", op("Add", op("ReduceMean", square, *axes, name="variance"), "=epsilon"))
            patterns.append(op("Mul", op("Div", centred, spread), "=scale"))
    return patterns


@rule(_layer_norms())
def fuse_layer_norm(g: RuleContext, match: MatchResult) -> bool:
    """A layer norm over the last axis becomes a LayerNormalization, from opset 17."""
    x = match["x"]
    if g.opset < 17 or not _is_closed(g, match, "x") or (match.get_tensor("two") and not _is_near(g, match, two=2)):
        return False
    shape = g.shape(x)
    for mean in (match.get_op("mean"), match.get_op("variance")):
        if g.call(mean).ints(1, "axes") not in ([-1], [len(shape) - 1]) or not mean.attribute("keepdims", 1):
            return False
    if g.shape(match["scale"]) != shape[-1:] or len(g.shape(match["epsilon"])) > len(shape):
        return False
    return g.become("LayerNormalization", x, match["scale"], axis=-1, epsilon=float(g.scalar(match["epsilon"])))


@rule(op("Add", op("LayerNormalization", "x", "scale", name="norm"), "=bias"))
def fold_norm_bias(g: RuleContext, match: MatchResult) -> bool:
    """An Add after a LayerNormalization without a bias becomes that bias."""
    norm = match.get_op("norm")
    if len(norm.outputs) > 1 or not g.is_private(match["norm"]) or g.shape(match["bias"]) != g.shape(match["scale"]):
        return False
    return g.become(norm.op, match["x"], match["scale"], match["bias"], like=norm)


_GATE = op("Add", op("Erf", op("Div|Mul", "x", "=root", name="scaled")), "=one")


@rule(
    op("Mul", op("Mul", "x", _GATE), "=half"),
    op("Mul", op("Mul", "x", "=half"), _GATE),
    op("Mul", op("Mul", _GATE, "=half"), "x"),
)
def fuse_gelu(g: RuleContext, match: MatchResult) -> bool:
    """The form of GELU with Erf becomes a Gelu, from opset 20."""
    root = math.sqrt(2 if match.get_op("scaled").op == "Div" else 0.5)
    fits = g.opset >= 20 and _is_near(g, match, root=root, one=1, half=0.5) and _is_closed(g, match, "x")
    return fits and g.become("Gelu", match["x"])


_RAMP = op("Clip", op("Add", "x", "=three"), "=zero", "=top")


@rule(op("Div", _RAMP, "=six"), op("Div", op("Mul", _RAMP, "x", name="gated"), "=six"))
def fuse_hard_sigmoid(g: RuleContext, match: MatchResult) -> bool:
    """`Clip(x + 3, 0, 6) / 6` becomes a HardSigmoid."""
    if not (_is_near(g, match, three=3, zero=0, top=6, six=6) and _is_closed(g, match, "x")):
        return False
    if match.get_op("gated") is None:
        return g.become("HardSigmoid", match["x"], alpha=1 / 6, beta=0.5)
    return g.become("Mul", match["x"], g.emit("HardSigmoid", match["x"], alpha=1 / 6, beta=0.5))


@rule(op("Mul", "x", op("HardSigmoid", "x", name="gate")))
def fuse_hard_swish(g: RuleContext, match: MatchResult) -> bool:
    """`x * HardSigmoid(x)` becomes a HardSwish, from opset 14."""
    gate = match.get_op("gate")
    fits = math.isclose(gate.attribute("alpha", 0.2), 1 / 6, rel_tol=1e-6) and gate.attribute("beta", 0.5) == 0.5
    return fits and g.opset >= 14 and _is_closed(g, match, "x") and g.become("HardSwish", match["x"])


def _limits(g: RuleContext, node: Node) -> tuple[float, float]:
    if node.op == "Relu":
        return 0, math.inf
    if node.op == "Clip":
        call = g.call(node)
        largest = float(np.finfo(np.float32).max)  # an omitted limit still catches an infinity
        low, high = (g.scalar(node.inputs[i]) if call.has(i) else d for i, d in ((1, -largest), (2, largest)))
        return low, high
    _, bound = node.inputs
    if g.shape(bound):
        raise ValueError("a limit with axes would broadcast")
    return (g.scalar(bound), math.inf) if node.op == "Max" else (-math.inf, g.scalar(bound))


@rule(chain("Relu|Clip|Max|Min", "Relu|Clip|Max|Min", 3))
def merge_clips(g: RuleContext, match: MatchResult) -> bool:
    """Two of Relu, Clip, and Max or Min with a number become one Clip."""
    first, dtype = match.get_op("first"), g.info(g.result).dtype
    if g.opset < 11 or dtype != TensorProto.FLOAT or g.node.inputs[0] is not match["first"]:
        return False
    (a, b), (c, d) = _limits(g, first), _limits(g, g.node)
    low, high = max(a, c), min(b, d)
    if not (a <= b and c <= d and low <= high and g.is_private(match["first"])):
        return False
    return g.become("Clip", first.inputs[0], g.constant(low, np.float32), g.constant(high, np.float32))


@rule(op("Mul", op("Mul", "x", "=a", name="first"), "=b"), op("Add", op("Add", "x", "=a", name="first"), "=b"))
def merge_constants(g: RuleContext, match: MatchResult) -> bool:
    """Two small constant factors become one, and so do two integer terms. Float terms could cancel each other."""
    a: Tensor = match["a"]
    if g.info(a).value is None or g.info(match["b"]).value is None or not g.is_private(match["first"]) or g.opset < 7:
        return False
    first, second, dtype = g.value(a), g.value(match["b"]), to_numpy(g.info(a).dtype)
    is_tame = dtype in (np.float32, np.float64) and all(
        np.all((abs(v) > 1e-6) & (abs(v) < 1e6)) for v in (first, second)
    )
    if not (dtype.kind in "iu" or (is_tame and g.node.op == "Mul")):
        return False
    merged = np.multiply(first, second) if g.node.op == "Mul" else np.add(first, second)
    return merged.size <= max(first.size, second.size) and g.become(g.node.op, match["x"], g.constant(merged, dtype))
