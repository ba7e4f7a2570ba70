"""Recipes that compute by element, or move and measure data."""

import numpy as np
from onnx import TensorProto

from differential.builder import END, EXOTIC, NATIVE, recipe, require


@recipe(4)
def unary(b, x):
    kind = b.pick("Relu", "Neg", "Abs", "Identity", "Tanh", "Sigmoid", "Floor", "Sign", "Dropout", "Erf", "Sum")
    x = b.op("Not" if x.dtype == bool else kind, x)
    return b.op("Not" if x.dtype == bool else kind, x) if b.chance(0.3) else x


@recipe(6)
def binary(b, x):
    other = b.operand(x)
    pair = [x, other] if b.chance(0.7) else [other, x]
    if x.dtype == bool:
        return b.op(b.pick("And", "Or", "Xor"), *pair)
    kind = b.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Mod", "Pow", "Mean", "Compare")
    if kind in ("Div", "Mod"):
        require(b.everywhere(lambda divisor: abs(divisor) >= 0.5, pair[1]))
    if kind == "Pow":
        pair = [x, b.const(b.pick(1, 2, [1], [[1]]), b.pick(x.dtype, "f4", "int64"))]
    if kind == "Compare":
        return b.comparison(*pair)
    return b.op(kind, *pair, fmod=int(x.dtype.kind == "f" or b.chance()) if kind == "Mod" else None)


@recipe(2)
def where(b, x):
    condition = b.pick(b.comparison, lambda *_: b.operand(b.cast(x, "bool")))(x, b.operand(x))
    return b.op("Where", b.op("Not", condition) if b.chance() else condition, *b.rng.sample([x, b.operand(x)], 2))


@recipe(2)
def clip(b, x):
    x = b.floats(x)
    if b.chance(0.4):
        return b.op(b.pick("Max", "Min"), *b.rng.sample([x, b.weight(b.pick((), (), (1,)), x.dtype)], 2))
    return b.op("Clip", x, min=b.pick(None, -1.0, 0.0, 1.0), max=b.pick(None, -0.5, 0.5, 6.0))


@recipe(4)
def casts(b, x):
    if b.chance(0.15):
        require(not x.rounded and b.everywhere(lambda a: abs(a.astype("f8")) < 8, x))
        first = b.node("Cast", x, to=b.pick(*EXOTIC))
        return b.add(first, b.node("Cast", first.output[0], to=TensorProto.FLOAT))[0]
    if x.dtype.kind in "iu" and b.chance(0.3):
        x = b.op("Mul", b.cast(x, "int64"), b.const(b.pick(37, 2**15 + 1, 2**24 + 1, 2**31 + 1, 2**53 + 1)))
    for _ in range(b.pick(1, 2, 2, 3)):
        x = b.cast(x, b.pick(*NATIVE))
    return b.cast(x, b.pick("f4", "f4", "int64")) if b.chance(0.7) else x


@recipe(7)
def reshape(b, x):
    """Join, split, keep or reorder axes, and spell each size in any way."""
    sizes, axis = [], 0
    while axis < x.rank:
        way = b.rng.randrange(8)
        if way == 0 and axis + 1 < x.rank:
            sizes.append(b.op("Mul", b.size(x, axis), b.size(x, axis + 1)))
            axis += 1
        elif way == 1 and x.shape[axis] % 2 == 0:
            sizes += b.rng.sample([2, b.op("Div", b.size(x, axis), b.const([2]))], 2)
        elif way == 2:
            sizes += [1, b.size(x, axis)]
        elif way == 3:
            sizes.append(b.pick(0, x.shape[axis]))
        else:
            twins = [(v, i) for v in b.pool for i in range(v.rank) if v.shape[i] == x.shape[axis]]
            sizes.append(b.size(*b.pick(*twins)) if twins and b.chance(0.3) else b.size(x, axis))
        axis += 1
    if b.chance(0.25):
        b.rng.shuffle(sizes)
    if sizes and b.chance(0.45):
        sizes[b.rng.randrange(len(sizes))] = -1
    require(len(sizes) < 6)
    may_allow_zero = b.opset >= 14 and (-1 not in sizes or (0 not in sizes and b.everywhere(np.size, x)))
    return b.reshaped(x, sizes, allowzero=1 if may_allow_zero and b.chance(0.3) else None)


@recipe(5)
def change_rank(b, x):
    way = b.rng.randrange(5)
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if way == 0:
        return b.op("Flatten", x, axis=b.pick(b.axis(x.rank), x.rank))
    if way == 1:
        flat = b.op("Reshape", x, b.const(b.pick([-1], [0, -1], [1, -1], [-1, 1], [-1, *x.shape[-1:]])))
        return b.reshaped(unary(b, flat), [b.size(x, axis) for axis in range(x.rank)]) if b.chance() else flat
    if ones and way < 4:
        return b.op("Squeeze", x, axes=b.pick(None, ones, [b.pick(*ones)]))
    require(x.rank < 5)
    return b.op("Unsqueeze", x, axes=b.axes(x.rank + 1, 1) if b.chance(0.7) else b.rng.sample(range(x.rank + 2), 2))


@recipe(5)
def transpose(b, x):
    order = b.rng.sample(range(x.rank), x.rank)
    x = b.op("Transpose", x, perm=order if b.chance(0.85) else None)
    if b.chance(0.4):
        x = b.op("Transpose", b.pick(unary, binary, binary, clip)(b, x), perm=np.argsort(order).tolist())
    return x


@recipe(7)
def slicing(b, x):
    axes, dtype = b.axes(x.rank), b.pick("int64", "int64", "int64", "int32")
    end = int(np.iinfo(dtype).max)
    steps = [b.pick(1, 1, 1, 2, 3, -1, -1, -2) if b.opset >= 10 else 1 for _ in axes]

    def bound(axis, usual):
        if b.opset >= 10 and dtype == "int64" and b.chance(0.3):
            return b.op("Add", b.size(x, axis), b.const([b.rng.randint(-2, 1)])) if b.chance() else b.any_size(x)
        return b.pick(usual, usual, usual, b.rng.randint(-4, 4), b.rng.randint(-4, 4), b.pick(-100, 100, end, -end))

    starts = [bound(axis, b.pick(0, 1) if step > 0 else -1) for axis, step in zip(axes, steps, strict=True)]
    ends = [bound(axis, b.pick(end, -1, 2) if step > 0 else -end - 1) for axis, step in zip(axes, steps, strict=True)]
    if b.opset < 10:
        return b.op("Slice", x, starts=starts, ends=ends, axes=axes)
    spell = b.listed if dtype == "int64" else lambda items: b.const(items, dtype)
    given = [starts, ends, axes, steps] if set(steps) != {1} or b.chance() else [starts, ends, axes]
    result = b.op("Slice", x, *map(spell, given))
    require(result.arrays[0].size or b.chance(0.2))
    return result


@recipe(4)
def parts(b, x):
    axis, way = b.axis(x.rank), b.rng.randrange(5)
    cut = b.rng.randint(0, x.shape[axis])
    lengths = [cut, x.shape[axis] - cut]
    if way == 0:
        pieces = b.op("Split", x, outputs=2, axis=axis, split=lengths)
    elif way == 1:
        count = b.pick(1, 2, 3)
        pieces = b.op("Split", x, outputs=count, axis=axis, num_outputs=count if b.opset >= 18 else None)
    elif way == 2:
        cut = b.pick(cut, -1)
        pieces = [b.op("Slice", x, starts=[i], ends=[j], axes=[axis]) for i, j in ((0, cut), (cut, END))]
    elif way == 3:
        split = b.node("SplitToSequence", x, b.const(b.pick(lengths, 1, 2)), axis=axis, keepdims=b.pick(None, 0))
        return b.add(split, b.node("SequenceAt", split.output[0], b.const(b.pick(0, 1, -1))))[0]
    else:
        items = b.node("SequenceConstruct", x, b.op("Identity", x), x)
        joined = b.node("ConcatFromSequence", items.output[0], axis=axis, new_axis=b.pick(0, 1))
        return b.add(items, b.pick(joined, b.node("SequenceAt", items.output[0], b.const(-2))))[0]
    b.pool += pieces
    return b.op("Concat", *(pieces if b.chance(0.6) else pieces[::-1]), axis=axis)


@recipe(3)
def concat(b, x):
    alike = [v for v in [x, *b.pool] if v.dtype == x.dtype and v.rank == x.rank]
    items, axis = [x, *b.rng.choices(alike, k=b.pick(0, 1, 1, 2))], b.axis(x.rank)
    # ONNX Runtime lets an empty part have any sizes, which the standard does not.
    require(b.everywhere(lambda *arrays: len({tuple(np.delete(a.shape, axis)) for a in arrays}) == 1, *items))
    return b.op("Concat", *b.rng.sample(items, len(items)), axis=axis)


@recipe(4)
def spread(b, x):
    if b.chance(0.3):
        return b.op("Tile", x, b.listed([b.pick(1, 1, 2, b.size(x, 0)) for _ in x.shape]))
    sizes = [b.any_size(x, 1) if n == 1 and b.chance() else b.pick(1, b.size(x, i)) for i, n in enumerate(x.shape)]
    return b.op("Expand", x, b.listed([b.any_size(x, 1)] * (x.rank < 4 and b.chance(0.3)) + sizes))


@recipe(3)
def gather(b, x):
    axis = b.axis(x.rank)
    if b.chance(0.4):
        limit = b.op("Squeeze", b.size(x, axis), axes=[0])
        return b.op("Gather", x, b.op("Range", b.const(b.pick(0, 0, 1)), limit, b.const(b.pick(1, 2))), axis=axis)
    every = list(range(x.shape[axis]))
    return b.op("Gather", x, b.const(b.pick(0, -1, [0], [[0]], every, every[::-1]), b.pick("i4", "i8")), axis=axis)


@recipe(6)
def measure(b, x):
    way = b.rng.randrange(7)
    if way == 0:
        return b.op(b.pick("Shape", "Shape", "Size"), x)
    if way == 1:
        return b.op("Shape", x, start=b.rng.randint(-5, 3), end=b.pick(None, b.rng.randint(-5, 5)))
    if way == 2:
        return b.op("ReduceProd", b.op("Shape", x), keepdims=b.pick(0, 1))
    if way == 3:
        start, limit = (b.op("Squeeze", b.any_size(x, 1), axes=[0]) for _ in range(2))
        return b.op("Range", b.pick(start, b.const(0)), limit, b.const(b.pick(1, 1, 2, -1, -2)))
    if way == 4:
        return b.op("ConstantOfShape", b.listed([b.any_size(x), b.pick(1, 2, b.any_size(x))]))
    if way == 5:
        return b.comparison(b.any_size(x), b.pick(b.any_size(x), b.const(b.pick(-1, 0, 1, 2))))
    return b.listed([b.any_size(x, 3) for _ in range(b.pick(1, 2, 3))])


@recipe(2)
def pad(b, x, first_axis=0):
    axes = b.axes(x.rank) if b.opset >= 18 and not first_axis and b.chance(0.3) else None
    pads = [b.pick(0, 0, 1, 1, 2, -1) * (i >= first_axis) for _ in range(2) for i in range(len(axes or x.shape))]
    if pads and b.opset >= 11 and b.chance(0.15):
        pads = b.listed([*pads[:-1], b.any_size(x, 1)])
    fill = {"value" if b.opset < 11 else "constant_value": b.pick(None, None, 0.0, 1.0)}
    mode = b.pick(None, None, None, "constant", "edge", "reflect", "wrap" if b.opset >= 19 else None)
    return b.op("Pad", x, pads=pads, axes=axes, mode=mode, **fill)
