"""Recipes for what single rules of Simplify and Fuse look for, and for near misses."""

import numpy as np

from differential.builder import END, recipe, require
from differential.tensor_recipes import binary, concat, pad, slicing, unary


@recipe(4)
def reductions(b, x):
    x, kind = b.floats(x), "Reduce" + b.pick("Sum", "Mean", "Max", "Min", "L2")
    require(b.everywhere(np.size, x))
    axes, keepdims, way = b.axes(x.rank), b.pick(0, 1), b.rng.randrange(3)
    if way == 0:
        return b.op("Log", b.op("Softmax", b.op("Tanh", x), axis=b.pick(None, axes[0])))
    x = b.op(kind, x, axes=axes, keepdims=keepdims)
    if way == 1:
        return b.op(kind, x, axes=b.pick(None, b.axes(x.rank)), keepdims=b.pick(keepdims, keepdims, 1 - keepdims))
    return b.op("Squeeze" if keepdims else "Unsqueeze", x, axes=b.pick(axes, axes, axes[:1]))


@recipe(5)
def other_layout(b, x):
    require(x.rank > 1)
    order = b.rng.sample(range(x.rank), x.rank)
    x = b.op("Transpose", x, perm=order)
    for _ in range(b.pick(1, 2, 3)):
        b.pool.append(x)
        x = b.pick(unary, binary, binary, concat, pad, slicing, reductions)(b, x)
    return b.op("Transpose", x, perm=np.argsort(order).tolist()) if x.rank == len(order) else x


@recipe(2)
def scaled_input(b, x):
    x = b.floats(x)
    require(x.rank in (3, 4) and b.everywhere(lambda a: a.shape[1] == x.shape[1] > 0, x))
    shape = b.pick((), (x.shape[1], *[1] * (x.rank - 2)), x.shape[-1:])
    scaled = b.op(b.pick("Mul", "Div"), x, b.const(abs(b.numbers(shape, x.dtype)) + 0.5, x.dtype))
    groups = b.pick(1, x.shape[1])
    weight = b.weight([2 * groups, x.shape[1] // groups, *[2] * (x.rank - 2)], x.dtype)
    return b.op("Conv", scaled, weight, group=groups, pads=[1] * (2 * x.rank - 4))


@recipe(1)
def initial_state(b, x):
    x = b.floats(x)
    require(x.rank == 3 and b.everywhere(np.size, x))
    state = b.op("Expand", b.const(b.pick(0, 0, 1), x.dtype), b.listed([1, b.size(x, 1), 2]))
    weights = (b.weight([1, 6, width], x.dtype) for width in (x.shape[-1], 2))
    return b.op("GRU", x, *weights, hidden_size=2, initial_h=state)


@recipe(2)
def rms_norm(b, x):
    x = b.floats(x)
    require(x.rank and b.everywhere(np.size, x))
    mean = b.op("ReduceMean", b.op("Mul", x, x), axes=[b.pick(x.rank - 1, x.rank - 1, 0)])
    root = b.op("Sqrt", b.op("Add", mean, b.const(0.25, x.dtype)))
    normed = b.op("Div", x, root) if b.chance() else b.op("Mul", x, b.op("Reciprocal", root))
    return b.op("Mul", normed, b.weight(x.shape[-1:], x.dtype))


def _heads(b, x, count):
    """A tensor of the shape [batch, count, length, 4], made from one with three axes."""
    rows = b.op("MatMul", x, b.const(b.numbers([x.shape[-1], 4 * count], x.dtype) / 4, x.dtype))
    return b.op("Transpose", b.op("Reshape", rows, b.const([0, 0, count, 4])), perm=[0, 2, 1, 3])


def _rotated(b, x):
    half = b.op(
        "Mul",
        b.cast(b.op("Range", b.const(0), b.op("Squeeze", b.size(x, 2), axes=[0]), b.const(1)), x.dtype),
        b.const([[0.5], [0.25]], x.dtype),
    )
    half = b.op("Transpose", half, perm=[1, 0])
    angles = b.op("Concat", half, b.pick(half, half, b.op("Neg", half)), axis=1)
    first, second = (b.op("Slice", x, starts=[i], ends=[j], axes=[3]) for i, j in ((0, 2), (2, END)))
    turned = b.op("Concat", b.op("Neg", second), first, axis=3)
    return b.op("Add", b.op("Mul", x, b.op("Cos", angles)), b.op("Mul", turned, b.op("Sin", angles)))


@recipe(3)
def attention(b, x):
    require(x.rank == 3 and x.dtype == np.float32 and b.opset >= 11)
    b.narrow(lambda a: a.size and a.shape[2] == x.shape[2], x)  # backends refuse an empty attention
    x, heads = b.op("Tanh", x), b.pick(1, 2)
    q, k, v = _heads(b, x, 2), _heads(b, x, heads), _heads(b, x, heads)
    q = _rotated(b, q) if b.chance(0.4) else q
    scores = b.op(
        "MatMul", b.op("Mul", q, b.const(0.5, x.dtype)) if b.chance() else q, b.op("Transpose", k, perm=[0, 1, 3, 2])
    )
    for _ in range(b.pick(0, 1, 2)):
        mask = b.op("Unsqueeze", b.op("ReduceMean", x, axes=[2], keepdims=0), axes=b.pick([1, 2], [1, 3]))
        scores = b.op("Add", mask, scores) if b.chance() else b.op("Div", scores, b.const(b.pick(2, -2), x.dtype))
    return b.op("MatMul", b.op("Softmax", scores, axis=b.pick(3, 3, 3, 2)), v)
