"""Recipes for the layers of networks, and for ops that change between opsets."""

import contextlib
import math

import numpy as np

from differential.builder import Builder, RejectedError, recipe, require
from differential.tensor_recipes import binary, change_rank, pad, slicing, transpose, unary


def after_layer(b, x):
    for _ in range(b.pick(0, 1, 1, 2, 3)):
        channels = x.shape[1] if x.rank > 1 else 1
        with contextlib.suppress(RejectedError):
            if b.chance(0.35):
                x = batch_norm(b, x)
            else:
                shapes = (), (1,), x.shape[-1:], (channels, *[1] * (x.rank - 2)), (1, channels, *[1] * (x.rank - 2))
                kind, other = b.pick("Add", "Sub", "Mul", "Div"), b.weight(b.pick(*shapes, (1,) * 5), x.dtype)
                require(kind != "Div" or other.arrays[0].all())
                x = b.op(kind, *((x, other) if kind == "Div" or b.chance(0.7) else (other, x)))
    return x


def batch_norm(b, x):
    require(x.rank > 1)
    scale, bias, mean = (b.weight(x.shape[1:2], x.dtype) for _ in range(3))
    variance = b.const(abs(b.numbers(x.shape[1:2], x.dtype)) + 0.25, x.dtype)
    return b.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=b.pick(None, 0.5))


@recipe(8)
def window(b, x):
    x = b.floats(x if x.rank in (3, 4) else b.pick(x, *(v for v in b.pool if v.rank in (3, 4))))
    require(x.rank in (3, 4) and b.everywhere(lambda a: a.shape[1] == x.shape[1] > 0, x))
    x = pad(b, x, first_axis=2) if b.chance(0.4) else x
    kind, rank = b.pick("Conv", "Conv", "Conv", "ConvTranspose", "ConvTranspose", "AveragePool", "MaxPool"), x.rank - 2

    def some(*choices, count=rank):
        return [b.pick(*choices) for _ in range(count)] if b.chance() else None

    kernel, padding = [b.pick(1, 2, 3) for _ in range(rank)], b.pick(*[None] * 6, "VALID", "SAME_UPPER", "SAME_LOWER")
    options = {"strides": some(1, 2, 3), "auto_pad": padding, "pads": None if padding else some(0, 1, count=2 * rank)}
    options["dilations"] = some(1, 1, 2) if "Conv" in kind or b.chance(0.3) else None
    if "Pool" in kind:
        b.narrow(lambda a: all(np.greater_equal(a.shape[2:], kernel)), x)  # a larger window is undefined
        options["count_include_pad"] = b.pick(None, 1) if kind == "AveragePool" else None
        return b.op(kind, x, kernel_shape=kernel, ceil_mode=b.pick(None, None, 1), **options)
    groups, each = b.pick(*(n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0)), b.pick(1, 2, 3)
    shape = (groups * each, x.shape[1] // groups) if kind == "Conv" else (x.shape[1], each)
    if kind == "ConvTranspose" and options["strides"] and b.chance():
        options["output_padding"] = [b.rng.randrange(stride) for stride in options["strides"]]
    bias = b.weight([groups * each], x.dtype) if b.chance() else None
    return after_layer(b, b.op(kind, x, b.weight([*shape, *kernel], x.dtype), bias, group=groups, **options))


@recipe(8)
def linear(b, x):
    x, width, way = b.floats(x), b.pick(1, 2, 3, 4), b.rng.randrange(6)
    require(x.rank)
    if way == 0:
        return after_layer(b, batch_norm(b, x))
    if way == 1:
        has_bias, start = b.chance(), x
        for width in b.rng.choices((1, 2, 3, 4), k=b.pick(3, 4)):
            x = b.op("MatMul", start, b.const(b.numbers([start.shape[-1], width], x.dtype), x.dtype))
            x = b.op("Add", x, b.weight([width], x.dtype)) if has_bias else x
            b.pool.append(x)
        return x
    if way == 2:
        rows = b.op("Reshape", x, b.const([-1, x.shape[-1]]))
        y = b.op("Gemm", rows, b.weight([x.shape[-1], width], x.dtype), b.weight(b.pick([width], [], [1]), x.dtype))
        return b.reshaped(y, [*(b.size(x, axis) for axis in range(x.rank - 1)), width])
    if way == 3:
        x = x if x.rank == 2 else b.op("Flatten", x, axis=x.rank - 1)
        x = b.op("Transpose", x, perm=[1, 0]) if b.chance(0.3) else x
        turn_a, turn_b = b.pick(0, 0, 1), b.pick(0, 1)
        weight = b.weight([x.shape[1 - turn_a], width][:: -1 if turn_b else 1], x.dtype)
        shapes = [width], [1, width], [], [x.shape[turn_a], 1]
        bias = b.weight(b.pick(*shapes), x.dtype) if b.opset < 11 or b.chance(0.7) else None
        options = {"alpha": b.pick(None, 0.5, -1.0), "beta": b.pick(None, 0.0, 2.0), "transA": turn_a, "transB": turn_b}
        return after_layer(b, b.op("Gemm", x, weight, bias, **options))
    if way == 4 and x.rank > 1:
        turned = b.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return binary(b, b.op("MatMul", *b.rng.sample([x, turned], 2)))
    shape = b.pick([x.shape[-1], width], [x.shape[-1], width], [x.shape[-1]], [1, x.shape[-1], width])
    return after_layer(b, b.op("MatMul", x, b.weight(shape, x.dtype)))


@recipe(3)
def spelt_out(b, x):
    """The forms that are fused, and near misses."""
    x, way = b.floats(x), b.rng.randrange(4)

    def near(number):
        return b.const(np.full(b.pick((), (), (), (1,), (1,) * 4), number * b.pick(*[1] * 12, 1.25)), x.dtype)

    if way == 0:
        axes = [b.pick(x.rank - 1, x.rank - 1, b.axis(x.rank))]
        centred = b.op("Sub", x, b.op("ReduceMean", x, axes=axes))
        square = b.op("Pow", centred, b.const(2, x.dtype)) if b.chance() else b.op("Mul", centred, centred)
        deviation = b.op("Sqrt", b.op("Add", b.op("ReduceMean", square, axes=axes), near(0.25)))
        scaled = b.op("Mul", b.op("Div", centred, deviation), b.weight(x.shape[-1:], x.dtype))
        return b.op("Add", scaled, b.weight(b.pick(x.shape[-1:], x.shape[-2:]), x.dtype))
    if way == 1:
        gate = b.op("Add", b.op("Erf", b.op("Div", x, near(math.sqrt(2)))), near(1))
        return b.op("Mul", b.op("Mul", x, gate), near(0.5))
    if way == 2:
        ramp = b.op("Clip", b.op("Add", x, near(3)), min=0.0, max=6.0)
        return b.op("Div", b.op("Mul", ramp, x) if b.chance() else ramp, near(6))
    return b.op("Mul", x, b.op("HardSigmoid", x, alpha=b.pick(1 / 6, None), beta=b.pick(None, 0.5, 0.6)))


@recipe(6)
def versioned(b, x):
    """Ops whose meaning or spelling changes between opsets."""
    way, axis = b.rng.randrange(11), b.axis(x.rank)
    if way < 2:
        return b.op(b.pick("Softmax", "LogSoftmax", "Hardmax"), b.floats(x), axis=b.pick(None, axis))
    if way < 4:
        kind = "Reduce" + b.pick("Sum", "Sum", "Mean", "Max", "Min", "L1", "L2")
        options = {"keepdims": b.pick(None, 0), "noop_with_empty_axes": b.pick(None, None, None, 1)}
        require(b.everywhere(np.size, x))
        return b.op(kind, b.floats(x), axes=b.pick(None, b.axes(x.rank), b.axes(x.rank)), **options)
    if way == 4:
        return b.op("ArgMax", x, axis=axis, keepdims=b.pick(0, 1), select_last_index=b.pick(None, 1))
    if way == 5:
        k = 1 if b.opset < 10 else [1]
        return b.pick(*b.op("TopK", x, outputs=2, axis=axis, k=k, largest=b.pick(None, 0)))
    if way == 6:
        return b.pick(lambda: b.op("NonZero", x), lambda: b.op("CumSum", x, b.const(axis)), lambda: b.op("Trilu", x))()
    if way == 7:
        indices = b.op("ArgMax", x, axis=axis)
        updates = b.op("Neg", b.op("ReduceMax", x, axes=[axis]))
        kind = "Scatter" if b.opset < 11 else "ScatterElements"
        return b.op(kind, x, indices, updates, axis=axis, reduction=b.pick(None, "add", "max"))
    if way == 8:
        return b.op("LayerNormalization", b.floats(x), b.weight(x.shape[axis:], "f4"), axis=axis, epsilon=0.25)
    require(x.rank > 2)
    scales = b.const([1, 1, *(b.pick(1, 2, 1.5, 0.5, 0.7) for _ in x.shape[2:])], "f4")
    mode = b.pick("nearest", "linear")
    if b.opset < 11:
        return b.op("Upsample" if b.opset < 10 else "Resize", b.floats(x), scales, mode=mode)
    frame = b.pick(None, "asymmetric", "align_corners", "pytorch_half_pixel")
    region = b.const([], "f4") if b.opset < 13 else None
    return b.op("Resize", b.floats(x), region, scales, mode=mode, coordinate_transformation_mode=frame)


@recipe(7)
def assorted(b, x):
    """Ops whose shapes come from ONNX's own inference, which can differ from what a backend computes."""
    x, axis = b.floats(x), b.axis(x.rank)
    policy, twos = b.pick(None, None, "not_larger", "not_smaller"), [2] * (x.rank - 2)
    return b.pick(
        lambda: b.op(b.pick("DepthToSpace", "SpaceToDepth"), x, blocksize=2),
        lambda: b.op(b.pick("GlobalAveragePool", "GlobalMaxPool", "EyeLike", "Softsign"), x),
        lambda: einsum(b, x, b.operand(x)),
        lambda: b.op("Compress", x, b.const(b.numbers([b.pick(1, 2)], bool), bool), axis=b.pick(None, axis)),
        lambda: b.op("OneHot", b.op("Shape", x), b.pick(b.const([3]), b.size(x, 0)), b.const([0, 1], "f4"), axis=axis),
        lambda: b.op("GatherND", x, b.const(b.pick([0], [[0]], [[0], [-1]], [[0, 0]])), batch_dims=b.pick(None, 1)),
        lambda: b.op("GatherElements", x, b.const(np.zeros([1] * x.rank)), axis=axis),
        lambda: b.op("ReduceSum", x, b.const([]), keepdims=b.pick(0, 1), noop_with_empty_axes=b.pick(0, 1)),
        lambda: b.op("ReduceSum", x, b.op("Mod", b.size(x, 0), b.const([x.rank])), keepdims=b.pick(0, 1)),
        lambda: b.op("Squeeze", x, b.const([])),
        lambda: b.op("CenterCropPad", x, b.listed([b.pick(2, 5, b.size(x, 0))]), axes=[axis]),
        lambda: b.op("Resize", x, sizes=b.any_size(x, 1), axes=[axis], keep_aspect_ratio_policy=policy),
        lambda: b.op("LpPool", x, kernel_shape=twos, strides=twos, ceil_mode=b.pick(None, 1)),
        lambda: b.op("DFT", b.op("Unsqueeze", x, axes=[x.rank]), onesided=b.pick(0, 1)),
        lambda: b.op("Split", x, b.listed([1, b.op("Sub", b.size(x, axis), b.const([1]))]), outputs=2, axis=axis)[1],
        lambda: recurrent(b, x),
        lambda: sequence(b, x),
        lambda: sequence(b, x),
        lambda: scan(b, x),
    )()


def einsum(b, x, other):
    b.narrow(lambda *arrays: all(map(np.size, arrays)), x, other)  # ONNX Runtime can crash on an empty operand
    return b.op("Einsum", x, other, equation=b.pick("...i,...i->...", "...ij,...kj", "ij,ij->ji", "i,..."))


def recurrent(b, x):
    (kind, gates), ways = b.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), b.pick(1, 2)
    weights = (b.weight([ways, 2 * gates, width], x.dtype) for width in (x.shape[-1], 2))
    direction = "bidirectional" if ways == 2 else b.pick("forward", "reverse")
    require(b.everywhere(np.size, x))
    return b.pick(*b.op(kind, x, *weights, outputs=2, hidden_size=2, direction=direction))


def sequence(b, x):
    other = b.pick(x, *(value for value in b.pool if value.dtype == x.dtype))
    if b.chance():
        nodes = [b.node("SequenceConstruct", x, b.pick(x, other))]
    else:
        nodes = [b.node("SplitToSequence", x, b.pick(None, b.const(2)), axis=b.axis(x.rank), keepdims=b.pick(0, 1))]
    if nodes[0].op_type == "SequenceConstruct" and b.chance():
        edit = b.pick(("SequenceInsert", other), ("SequenceInsert", other, b.const(0)), ("SequenceErase",))
        nodes.append(b.node(edit[0], nodes[-1].output[0], *edit[1:]))
    items = nodes[-1].output[0]
    # ONNX Runtime can abort on joining no items, or items of different ranks.
    if nodes[-1].op_type != "SequenceErase" and other.rank == x.rank and b.everywhere(np.size, x) and b.chance():
        return b.add(*nodes, b.node("ConcatFromSequence", items, axis=b.pick(0, -1), new_axis=b.pick(0, 1)))[0]
    return b.add(*nodes, b.node("SequenceAt", items, b.const(b.pick(0, -1))))[0]


def scan(b, x):
    axis, inner = b.axis(x.rank), Builder(b.rng, b.opset, b.feeds, b)
    require(b.depth < 2 and b.everywhere(np.size, x))
    row = inner.define({feed: np.asarray(x.arrays[feed].take(0, axis)) for feed in b.feeds}, rounded=True, peak=x.peak)
    body = inner.body([row.info(with_rank=False)], [b.pick(unary, transpose, slicing, change_rank, pad)(inner, row)])
    b.serial = inner.serial
    return b.op("Scan", x, body=body, num_scan_inputs=1, scan_input_axes=[axis], scan_output_axes=[b.pick(0, -1)])


@recipe(3)
def constant(b, x):
    """Some are above 1 KiB, from where on a step leaves them on the disk."""
    return b.weight([b.pick(1, 2, 3, 4, 12, 24) for _ in range(b.rng.randint(0, 3))], b.pick(x.dtype, "f4", "int64"))
