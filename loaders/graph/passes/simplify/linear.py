"""What a Conv, a Gemm or a BatchNormalization can take in from its neighbours."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import NotKnownError, normal_axis
from onnxchain.loaders.graph.dtypes import Array, to_numpy
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.layout import permutation
from onnxchain.loaders.graph.passes.simplify.rule import chain, op, rule
from onnxchain.loaders.graph.rewriter import MatchResult

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_LAYERS = "Conv|ConvTranspose|Gemm|BatchNormalization"


def _is_inference(g: RuleContext, norm: Node) -> bool:
    is_plain = norm.attribute("spatial", 1) and not norm.attribute("training_mode") and not any(norm.outputs[1:])
    return bool(is_plain) and g.opset >= 7


def _channels(g: RuleContext, layer: Node) -> tuple[int, int, int]:
    """The rank of a layer's result, its channel axis and the size of that."""
    if layer.op in ("Conv", "ConvTranspose"):
        weight = g.shape(layer.inputs[1])
        rank, size = len(weight), weight[0] if layer.op == "Conv" else weight[1] * layer.attribute("group", 1)
    elif layer.op == "BatchNormalization":
        rank, size = len(g.shape(layer.inputs[0])), g.shape(layer.inputs[1])[0]
    else:
        weight = g.shape(layer.inputs[1])
        if len(weight) != 2:
            raise NotKnownError
        rank, size = (
            2 if layer.op == "Gemm" else len(g.shape(layer.inputs[0])),
            weight[0 if layer.attribute("transB") else 1],
        )
    if not isinstance(size, int):
        raise NotKnownError
    return rank, rank - 1 if layer.op == "MatMul" else 1, size


def _per_channel(g: RuleContext, layer: Node, tensor: Tensor) -> Array:
    """A constant that broadcasts along the layer's channels alone, with a value for each."""
    (rank, axis, size), shape = _channels(g, layer), g.shape(tensor)
    if len(shape) > rank or any(n != 1 and (i, n) != (axis, size) for i, n in enumerate(shape, rank - len(shape))):
        raise NotKnownError
    return np.broadcast_to(g.value(tensor).astype(np.float64).ravel(), size)


def _scaled_weight(layer: Node, weight: Array, scale: Array) -> Array:
    factors = scale.astype(np.promote_types(weight.dtype, np.float32))
    if layer.op == "ConvTranspose":
        groups = layer.attribute("group", 1)
        grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
        return np.reshape(grouped * factors.reshape(groups, 1, -1, 1), weight.shape)
    by_rows = layer.op == "Conv" or layer.attribute("transB")
    return np.asarray(weight * (factors.reshape(-1, *[1] * (weight.ndim - 1)) if by_rows else factors))


def _absorb(g: RuleContext, layer: Node, scale: Array | None, shift: Array | None) -> bool:
    """Put a layer in the root's place that gives `layer * scale + shift`."""
    call = g.call(layer)
    if call.inputs[1].dtype not in _FLOATS or not g.is_private(layer.outputs[0]) or g.opset < 7:
        return False
    if layer.op == "BatchNormalization" and not _is_inference(g, layer):
        return False
    dtype, changed = to_numpy(call.inputs[1].dtype), {}
    with np.errstate(all="ignore"):
        if call.has(2) or shift is not None:
            bias = np.zeros(1)
            if call.has(2):
                bias = _per_channel(g, layer, layer.inputs[2]) if layer.op == "Gemm" else g.value(layer.inputs[2])
            bias = bias.astype(np.float64) * layer.attribute("beta", 1.0) * (1 if scale is None else scale)
            changed[2] = (bias + (0 if shift is None else shift)).astype(dtype)
        if scale is not None:
            # A scale that is far from 1 could push weights out of their type's range, or make NaN of 0 * inf.
            limit = np.finfo(dtype).max ** 0.25 if dtype == np.float16 else 1e12
            if not g.info(layer.inputs[1]).constant or not np.all(np.abs(scale) <= limit * 16):
                return False
            if dtype == np.float16 and np.abs(scale).min() < 1 / limit:
                return False
            weight = g.value(layer.inputs[1])
            changed[1] = _scaled_weight(layer, weight, scale).astype(dtype, copy=False)
    if not all(np.isfinite(value).all() for value in changed.values()):
        return False
    if scale is not None and not g.may_replace(layer.inputs[1]):
        return False
    inputs = dict(enumerate(layer.inputs))
    inputs |= {i: g.constant(value, dtype, like=inputs.get(i)) for i, value in changed.items()}
    reset = {"beta": None} if layer.op == "Gemm" else {}
    return g.become(layer.op, *(inputs[position] for position in sorted(inputs)), like=layer, **reset)  # type: ignore[arg-type]


@rule(op("BatchNormalization", op(_LAYERS, name="layer"), "=scale", "=bias", "=mean", "=variance"))
def fold_batch_norm(g: RuleContext, match: MatchResult) -> bool:
    """A BatchNormalization goes into the weights of the Conv, ConvTranspose or Gemm before it."""
    gamma, beta, mean, variance = (g.value(tensor).astype(np.float64) for tensor in g.node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + g.node.attribute("epsilon", 1e-5))
        return _is_inference(g, g.node) and _absorb(g, match.get_op("layer"), scale, beta - mean * scale)


@rule(op("Mul|Div", op(_LAYERS + "|MatMul", name="layer"), "=factor"))
def fold_scale(g: RuleContext, match: MatchResult) -> bool:
    """A factor for each channel goes into the weights of the layer before it."""
    layer = match.get_op("layer")
    factor = _per_channel(g, layer, match["factor"])
    with np.errstate(all="ignore"):
        return _absorb(g, layer, factor if g.node.op == "Mul" else 1 / factor, None)


@rule(op("Add|Sub", op(_LAYERS, name="layer"), "=term"))
def fold_bias(g: RuleContext, match: MatchResult) -> bool:
    """A term for each channel goes into the bias of the layer before it."""
    layer = match.get_op("layer")
    term = _per_channel(g, layer, match["term"])
    is_spread = not g.call(layer).has(2) and g.value(match["term"]).size < term.size
    if is_spread and not g.may_add(term.size * (g.info(match["term"]).nbytes or 0)):
        return False
    return _absorb(g, layer, None, term if g.node.op == "Add" else -term)


@rule(chain("Pad", "Conv|AveragePool", 3))
def fold_pad(g: RuleContext, match: MatchResult) -> bool:
    """Zeros around an image go into the `pads` of a Conv or an AveragePool."""
    pad, node = match.get_op("first"), g.node
    call = g.call(pad)
    fill = g.scalar(pad.inputs[2]) if call.has(2) else pad.attribute("value", 0)
    if (
        pad.attribute("mode", "constant") != "constant"
        or fill != 0
        or node.attribute("auto_pad", "NOTSET").startswith("SAME")
    ):
        return False
    given, axes = call.ints(1, "pads"), call.ints(3)
    pads = np.reshape(given, (2, -1))
    if axes:
        rank = len(call.shape(0))
        pads = np.zeros((2, rank), int)
        pads[:, [normal_axis(axis, rank) for axis in axes]] = np.reshape(given, (2, -1))
    own = node.attribute("pads", [0])
    if pads[:, :2].any() or pads.min() < 0:
        return False
    total = (pads[:, 2:].ravel() + own).tolist()
    if node.op == "Conv":
        return g.become("Conv", pad.inputs[0], *node.inputs[1:], like=node, pads=total, auto_pad=None)
    counts_pads = node.attribute("count_include_pad") or not any(own)
    if (
        not counts_pads
        or node.attribute("ceil_mode")
        or g.opset < 7
        or max(total) >= min(node.attribute("kernel_shape"))
    ):
        return False
    return g.become(node.op, pad.inputs[0], like=node, pads=total, auto_pad=None, count_include_pad=1)


@rule(op("Add", op("MatMul", "a", "b", name="product"), "c"))
def fuse_gemm(g: RuleContext, match: MatchResult) -> bool:
    """A MatMul of two matrices and an Add become a Gemm."""
    a, b, c, product = match["a"], match["b"], match["c"], match["product"]
    if len(g.shape(a)) != 2 or len(g.shape(b)) != 2 or g.info(a).dtype not in _FLOATS or g.opset < 7:
        return False
    return (
        g.is_private(product)
        and c is not product
        and g.shape(product) == g.shape(g.result)
        and g.become("Gemm", a, b, c)
    )


@rule(op("Gemm|MatMul"))
def fold_transpose(g: RuleContext, match: MatchResult) -> bool:
    """A Transpose of a matrix goes into `transA` or `transB`. A quantized weight keeps the form that backends know."""
    node = g.node
    for position, flag in enumerate(("transA", "transB")):
        maker = node.inputs[position].producer
        if maker is None or maker.op != "Transpose" or permutation(g, maker) != [1, 0]:
            continue
        source = maker.inputs[0].producer
        if source is not None and source.op == "DequantizeLinear":
            continue
        is_matrix = all(len(g.shape(tensor)) == 2 for tensor in node.inputs[:2])
        if is_matrix and g.info(g.result).dtype in _FLOATS and (node.op == "Gemm" or g.opset >= 11):
            inputs = [maker.inputs[0] if i == position else tensor for i, tensor in enumerate(node.inputs)]
            return g.become("Gemm", *inputs, like=node, **{flag: 1 - node.attribute(flag, 0)})
    return False


@rule(op("Reshape", op("Gemm", op("Reshape|Flatten", name="rows"), "weight", "bias", name="gemm"), "shape"))
def unflatten_gemm(g: RuleContext, match: MatchResult) -> bool:
    """Reshape, Gemm and Reshape back become MatMul and Add, which need no computed shapes."""
    gemm, x, bias = match.get_op("gemm"), match.get_op("rows").inputs[0], match["bias"]
    settings = [
        gemm.attribute(name, default) for name, default in (("transA", 0), ("transB", 0), ("alpha", 1), ("beta", 1))
    ]
    before, after, weight = g.shape(x), g.shape(g.result), g.shape(match["weight"])
    if settings != [0, 0, 1, 1] or (before[-1:], after) != (weight[:1], before[:-1] + weight[1:]):
        return False
    if len(g.shape(bias)) > 1 or not g.is_private(match["gemm"]) or len(before) < 3 or g.opset < 7:
        return False
    return g.become("Add", g.emit("MatMul", x, match["weight"]), bias)
