"""Rules that fold neighbouring ops into linear layers, such as Conv, Gemm and BatchNormalization."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import NotKnownError, normal_axis
from onnxchain.loaders.graph.dtypes import Array, to_numpy
from onnxchain.loaders.graph.ir import Node, Tensor, edits, stored_value
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.fusions import is_moderate
from onnxchain.loaders.graph.passes.simplify.layout import permutation
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_LAYERS = "Conv|ConvTranspose|Gemm|BatchNormalization"


def _is_inference(ctx: RuleContext, norm: Node) -> bool:
    is_plain = norm.attribute("spatial", 1) and not norm.attribute("training_mode") and not any(norm.outputs[1:])
    return bool(is_plain) and ctx.opset >= 7


def _channels(ctx: RuleContext, layer: Node) -> tuple[int, int, int]:
    """Return the rank of a layer's output, its channel axis and the number of channels."""
    if layer.op in ("Conv", "ConvTranspose"):
        weight = ctx.shape(layer.inputs[1])
        rank = len(weight)
        size = weight[0] if layer.op == "Conv" else weight[1] * layer.attribute("group", 1)
    elif layer.op == "BatchNormalization":
        rank, size = len(ctx.shape(layer.inputs[0])), ctx.shape(layer.inputs[1])[0]
    else:
        weight = ctx.shape(layer.inputs[1])
        if len(weight) != 2:
            raise NotKnownError
        rank = 2 if layer.op == "Gemm" else len(ctx.shape(layer.inputs[0]))
        size = weight[0 if layer.attribute("transB") else 1]
    if not isinstance(size, int):
        raise NotKnownError
    return rank, rank - 1 if layer.op == "MatMul" else 1, size


def _per_channel(ctx: RuleContext, layer: Node, tensor: Tensor) -> Array:
    """Return a constant as one value per channel. Raises `NotKnownError` if it varies along any other axis."""
    (rank, axis, size), shape = _channels(ctx, layer), ctx.shape(tensor)
    if len(shape) > rank or any(n != 1 and (i, n) != (axis, size) for i, n in enumerate(shape, rank - len(shape))):
        raise NotKnownError
    return np.broadcast_to(ctx.value(tensor).astype(np.float64).ravel(), size)


def _scaled_weight(layer: Node, weight: Array, scale: Array) -> Array:
    factors = scale.astype(np.promote_types(weight.dtype, np.float32))
    if layer.op == "ConvTranspose":
        groups = layer.attribute("group", 1)
        grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        return np.reshape(grouped * factors.reshape(groups, 1, -1, 1), weight.shape)
    by_rows = layer.op == "Conv" or layer.attribute("transB")
    return np.asarray(weight * (factors.reshape(-1, *[1] * (weight.ndim - 1)) if by_rows else factors))


def _absorb(ctx: RuleContext, layer: Node, scale: Array | None, shift: Array | None) -> bool:
    """Replace the root with a copy of `layer` whose weight and bias make it compute `layer * scale + shift`."""
    node_ctx = ctx.node_context(layer)
    if node_ctx.inputs[1].dtype not in _FLOATS or not ctx.is_single_use(layer.outputs[0]) or ctx.opset < 7:
        return False
    if layer.op == "BatchNormalization" and not _is_inference(ctx, layer):
        return False
    dtype = to_numpy(node_ctx.inputs[1].dtype)
    changed: dict[int, Array] = {}
    by_rows = None
    with np.errstate(all="ignore"):
        if node_ctx.has(2) or shift is not None:
            bias = np.zeros(1)
            if node_ctx.has(2):
                bias = _per_channel(ctx, layer, layer.inputs[2]) if layer.op == "Gemm" else ctx.value(layer.inputs[2])
            bias = bias.astype(np.float64) * layer.attribute("beta", 1.0) * (1 if scale is None else scale)
            changed[2] = (bias + (0 if shift is None else shift)).astype(dtype)
        if scale is not None:
            # A scale that is far from 1 could push weights out of their type's range, or give 0 * inf = NaN.
            limit = np.finfo(dtype).max ** 0.25 if dtype == np.float16 else 1e12
            if not ctx.info(layer.inputs[1]).constant or not np.all(np.abs(scale) <= limit * 16):
                return False
            if dtype == np.float16 and np.abs(scale).min() < 1 / limit:
                return False
            if (layer.op == "Conv" or layer.attribute("transB")) and (stored := stored_value(layer.inputs[1])):
                by_rows = layer.scope.index.weights.scale_rows(stored, scale)
            if by_rows is None:
                changed[1] = _scaled_weight(layer, ctx.value(layer.inputs[1]), scale).astype(dtype, copy=False)
    if not all(np.isfinite(value).all() for value in changed.values()):
        return False
    if scale is not None and not ctx.may_replace(layer.inputs[1]):
        return False
    inputs = dict(enumerate(layer.inputs))
    inputs |= {i: ctx.constant(value, dtype, like=inputs.get(i)) for i, value in changed.items()}
    if by_rows is not None:
        inputs[1] = edits.add_constant(ctx.node.scope, layer.inputs[1].name, by_rows)
    reset = {"beta": None} if layer.op == "Gemm" else {}
    return ctx.replace_with(layer.op, *(inputs[position] for position in sorted(inputs)), like=layer, **reset)  # type: ignore[arg-type]


@rule(op("BatchNormalization", op(_LAYERS, name="layer"), "=scale", "=bias", "=mean", "=variance"))
def fold_batch_norm(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold a BatchNormalization into the weights of the preceding Conv, ConvTranspose, Gemm or BatchNormalization."""
    gamma, beta, mean, variance = (ctx.value(tensor).astype(np.float64) for tensor in ctx.node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + ctx.node.attribute("epsilon", 1e-5))
        return _is_inference(ctx, ctx.node) and _absorb(ctx, match.get_op("layer"), scale, beta - mean * scale)


@rule(op("Mul|Div", op(_LAYERS + "|MatMul", name="layer"), "=factor"))
def fold_scale(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold a Mul or Div by a per-channel constant into the weights of the preceding layer.

    The layer may be a Conv, ConvTranspose, Gemm, MatMul or BatchNormalization.
    """
    layer = match.get_op("layer")
    factor = _per_channel(ctx, layer, match["factor"])
    with np.errstate(all="ignore"):
        return _absorb(ctx, layer, factor if ctx.node.op == "Mul" else 1 / factor, None)


@rule(op("Conv", op("Mul|Div", "x", "=factor", name="scaled"), "=weight", *bias) for bias in ((), ("bias",)))
def fold_input_scale(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold a Mul or Div by a constant, a single one or one for each channel, into the weights of the following Conv."""
    x, weight, groups = match["x"], match["weight"], ctx.node.attribute("group", 1)
    if ctx.info(weight).dtype != TensorProto.FLOAT or not ctx.is_single_use(match["scaled"]) or ctx.opset < 7:
        return False
    kernel, shape = ctx.shape(weight), ctx.shape(match["factor"])
    others = [size for axis, size in enumerate(shape, len(kernel) - len(shape)) if axis != 1]
    if ctx.shape(x) != ctx.shape(match["scaled"]) or set(others) - {1}:
        return False
    factor = ctx.value(match["factor"]).astype(np.float64).ravel()
    if not is_moderate(factor) or not ctx.may_replace(weight):
        return False
    value = ctx.value(weight)
    by_group = np.resize(factor if match.get_op("scaled").op == "Mul" else 1 / factor, (groups, 1, value.shape[1], 1))
    scaled = value.reshape(groups, -1, value.shape[1], value[0, 0].size) * by_group.astype(np.float32)
    new = ctx.constant(scaled.reshape(value.shape), np.float32, like=weight)
    return ctx.replace_with("Conv", x, new, *ctx.node.inputs[2:], like=ctx.node)


@rule(op("Add|Sub", op(_LAYERS, name="layer"), "=term"))
def fold_bias(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold an Add or Sub of a per-channel constant into the bias of the preceding layer.

    The layer may be a Conv, ConvTranspose, Gemm or BatchNormalization.
    """
    layer = match.get_op("layer")
    term = _per_channel(ctx, layer, match["term"])
    needs_larger_bias = not ctx.node_context(layer).has(2) and ctx.value(match["term"]).size < term.size
    if needs_larger_bias and not ctx.may_add(term.size * (ctx.info(match["term"]).nbytes or 0)):
        return False
    return _absorb(ctx, layer, None, term if ctx.node.op == "Add" else -term)


@rule(chain("Pad", "Conv|AveragePool", 3))
def fold_pad(ctx: RuleContext, match: MatchResult) -> bool:
    """Fold a Pad that adds zeros on the spatial axes into the `pads` of the following Conv or AveragePool."""
    pad, node = match.get_op("first"), ctx.node
    node_ctx = ctx.node_context(pad)
    fill = ctx.scalar(pad.inputs[2]) if node_ctx.has(2) else pad.attribute("value", 0)
    adds_zeros = pad.attribute("mode", "constant") == "constant" and fill == 0
    if not adds_zeros or node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return False
    given, axes = node_ctx.ints(1, "pads"), node_ctx.ints(3)
    pads = np.reshape(given, (2, -1))
    if axes:
        rank = len(node_ctx.shape(0))
        pads = np.zeros((2, rank), int)
        pads[:, [normal_axis(axis, rank) for axis in axes]] = np.reshape(given, (2, -1))
    existing_pads = node.attribute("pads", [0])
    if pads[:, :2].any() or pads.min() < 0:
        return False
    total = (pads[:, 2:].ravel() + existing_pads).tolist()
    if node.op == "Conv":
        return ctx.replace_with("Conv", pad.inputs[0], *node.inputs[1:], like=node, pads=total, auto_pad=None)
    counts_pads = node.attribute("count_include_pad") or not any(existing_pads)
    if not counts_pads or node.attribute("ceil_mode") or ctx.opset < 7:
        return False
    if max(total) >= min(node.attribute("kernel_shape")):
        return False
    return ctx.replace_with(node.op, pad.inputs[0], like=node, pads=total, auto_pad=None, count_include_pad=1)


@rule(op("Add", op("MatMul", "a", "b", name="product"), "c"))
def fuse_gemm(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a MatMul of two matrices followed by an Add with a Gemm."""
    a, b, c, product = match["a"], match["b"], match["c"], match["product"]
    if len(ctx.shape(a)) != 2 or len(ctx.shape(b)) != 2 or ctx.info(a).dtype not in _FLOATS or ctx.opset < 7:
        return False
    is_bias = c is not product and ctx.shape(product) == ctx.shape(ctx.result)
    return is_bias and ctx.is_single_use(product) and ctx.replace_with("Gemm", a, b, c)


@rule(op("Gemm|MatMul"))
def fold_transpose(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Transpose of a matrix before a Gemm or MatMul with `transA` or `transB` on a Gemm.

    A Transpose after a DequantizeLinear stays, since backends recognize quantized weights in that form.
    """
    node = ctx.node
    for position, flag in enumerate(("transA", "transB")):
        producer = node.inputs[position].made_by("Transpose")
        if producer is None or permutation(ctx, producer) != [1, 0] or producer.inputs[0].made_by("DequantizeLinear"):
            continue
        is_matrix = all(len(ctx.shape(tensor)) == 2 for tensor in node.inputs[:2])
        if is_matrix and ctx.info(ctx.result).dtype in _FLOATS and (node.op == "Gemm" or ctx.opset >= 11):
            inputs = [producer.inputs[0] if i == position else tensor for i, tensor in enumerate(node.inputs)]
            return ctx.replace_with("Gemm", *inputs, like=node, **{flag: 1 - node.attribute(flag, 0)})
    return False


@rule(op("Reshape", op("Gemm", op("Reshape|Flatten", name="rows"), "weight", "bias", name="gemm"), "shape"))
def unflatten_gemm(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a Reshape to 2D, a Gemm and a Reshape back with a MatMul and an Add, which need no computed shapes."""
    gemm, x, bias = match.get_op("gemm"), match.get_op("rows").inputs[0], match["bias"]
    defaults = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    is_plain = all(gemm.attribute(name, default) == default for name, default in defaults.items())
    before, after, weight = ctx.shape(x), ctx.shape(ctx.result), ctx.shape(match["weight"])
    if not is_plain or (before[-1:], after) != (weight[:1], before[:-1] + weight[1:]):
        return False
    if len(ctx.shape(bias)) > 1 or not ctx.is_single_use(match["gemm"]) or len(before) < 3 or ctx.opset < 7:
        return False
    return ctx.replace_with("Add", ctx.emit("MatMul", x, match["weight"]), bias)
