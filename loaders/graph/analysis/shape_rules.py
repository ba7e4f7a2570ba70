"""Per-op shape inference rules, which give output shapes as symbolic expressions of the input dimensions.

ONNX's own inference gives up where a size is computed at run time, so the ops that read such sizes have a rule here. So
do the most common ops, for speed. A rule raises `NotKnownError` to leave a node to ONNX.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Shape, Symbols, divide_exactly
from onnxchain.loaders.graph.analysis.tensor_info import NodeContext, NotKnownError, TensorInfo, normal_axis
from onnxchain.loaders.graph.ir import op_traits

Rule = Callable[[NodeContext], TensorInfo]
OPEN_END = 2**31 - 1
"""A Slice end of this value or more means "to the end of the axis"."""


def broadcast(symbols: Symbols, shapes: Sequence[Shape]) -> Shape:
    """Return the shape that these shapes broadcast to."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(symbols.broadcast, column) for column in columns)[::-1]


def _like_input(ctx: NodeContext, shape: Sequence[Dim]) -> TensorInfo:
    return TensorInfo(ctx.inputs[0].dtype, tuple(shape))


def _same_as_input(ctx: NodeContext) -> TensorInfo:
    return ctx.inputs[0].without_value()


def _broadcasting(typed_like: int = 0, dtype: int = 0) -> Rule:
    def rule(ctx: NodeContext) -> TensorInfo:
        if ctx.opset < 7:
            raise NotKnownError
        shapes = [info.shape for info in ctx.inputs if info.shape is not None]
        shape = broadcast(ctx.symbols, shapes) if len(shapes) == len(ctx.inputs) else None
        return TensorInfo(dtype or ctx.inputs[typed_like].dtype, shape)

    return rule


def _cast(ctx: NodeContext) -> TensorInfo:
    to = ctx.node.attribute("to")
    if not isinstance(to, int) or not dtypes.is_known(to):
        raise NotKnownError
    return TensorInfo(to, ctx.inputs[0].shape)


def _shape(ctx: NodeContext) -> TensorInfo:
    if ctx.inputs[0].shape is None:
        return TensorInfo(TensorProto.INT64, (ctx.symbols.fresh(),))
    sizes = ctx.shape(0)[ctx.node.attribute("start", 0) : ctx.node.attribute("end")]
    return TensorInfo(TensorProto.INT64, (len(sizes),))


def _input_elements(ctx: NodeContext, position: int) -> list[Dim]:
    """Return the list of integers that an input holds, with a new symbol for each unknown element."""
    info = ctx.inputs[position]
    if (elements := info.elements) is not None:
        return elements
    if (shape := info.static_shape) is None or len(shape) != 1 or shape[0] > 64:
        raise NotKnownError
    return [ctx.symbols.element(info, i) for i in range(shape[0])]


def _input_sizes(ctx: NodeContext, position: int) -> Shape:
    """Like `_input_elements`, for an op that fails on a negative size, so that no element can be negative."""
    sizes = _input_elements(ctx, position)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{sizes} is not a shape")
    return tuple(size if ctx.symbols.is_size(size) else ctx.symbols.derived(("size", size)) for size in sizes)


def _reshape(ctx: NodeContext) -> TensorInfo:
    if not ctx.has(1):
        raise NotKnownError
    source, copies_zero = ctx.inputs[0].shape, not ctx.node.attribute("allowzero")
    sizes: list[Dim | None] = []
    for axis, size in enumerate(_input_elements(ctx, 1)):
        if size == 0 and copies_zero:
            sizes.append(None if source is None else source[axis])
        else:
            # If a computed size turns out to be 0, Reshape copies the input's size instead.
            is_literal = not copies_zero or (source is not None and axis >= len(source))
            is_certain = ctx.symbols.is_size(size) and (is_literal or ctx.symbols.is_positive(size, source or ()))
            sizes.append(size if is_certain else None)
    if source is not None and sizes.count(None) == 1:
        total, rest = math.prod(source), math.prod(size for size in sizes if size is not None)
        missing = divide_exactly(total, rest)
        sizes[sizes.index(None)] = ctx.symbols.derived(("/", total, rest)) if missing is None else missing
    return _like_input(ctx, [ctx.symbols.fresh() if size is None else size for size in sizes])


def _constant_of_shape(ctx: NodeContext) -> TensorInfo:
    fill = ctx.node.attribute("value")
    return TensorInfo(TensorProto.FLOAT if fill is None else fill.data_type, _input_sizes(ctx, 0))


def _range(ctx: NodeContext) -> TensorInfo:
    (start,), (limit,), (step,) = ctx.dims(0), ctx.dims(1), ctx.ints(2)
    span = ctx.symbols.maximum(limit - start if step > 0 else start - limit, 0)
    return _like_input(ctx, [_steps_in(ctx.symbols, span, abs(step))])


def _steps_in(symbols: Symbols, span: Dim, step: int) -> Dim:
    """Return `ceil(span / step)`."""
    exact = divide_exactly(span, step)
    return symbols.divide(span + step - 1, step) if exact is None else exact


def _concat(ctx: NodeContext) -> TensorInfo:
    shapes = [ctx.shape(position) for position in range(len(ctx.inputs))]
    axis = normal_axis(ctx.node.attribute("axis", 1), len(shapes[0]))
    # ONNX Runtime lets an empty input have any other sizes.
    shapes = [shape for shape in shapes if shape[axis] != 0] or shapes
    sizes = [next((s for s in column if isinstance(s, int)), column[0]) for column in zip(*shapes, strict=True)]
    sizes[axis] = sum(shape[axis] for shape in shapes)
    return _like_input(ctx, sizes)


def _gather(ctx: NodeContext) -> TensorInfo:
    shape = ctx.shape(0)
    axis = normal_axis(ctx.node.attribute("axis", 0), len(shape))
    return _like_input(ctx, shape[:axis] + ctx.shape(1) + shape[axis + 1 :])


def _unsqueeze(ctx: NodeContext) -> TensorInfo:
    sizes, axes = list(ctx.shape(0)), ctx.ints(1, "axes")
    for axis in sorted(normal_axis(axis, len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return _like_input(ctx, sizes)


def _squeeze(ctx: NodeContext) -> TensorInfo:
    shape = ctx.shape(0)
    if axes := {normal_axis(axis, len(shape)) for axis in ctx.ints(1, "axes")}:
        return _like_input(ctx, [size for axis, size in enumerate(shape) if axis not in axes])
    if ctx.has(1) or ctx.inputs[0].static_shape is None:
        return TensorInfo(ctx.inputs[0].dtype)  # any dynamic size may turn out to be 1
    return _like_input(ctx, [size for size in shape if size != 1])


def _transpose(ctx: NodeContext) -> TensorInfo:
    shape = ctx.shape(0)
    order = ctx.node.attribute("perm") or range(len(shape))[::-1]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{order} is not a permutation of {len(shape)} axes")
    return _like_input(ctx, [shape[axis] for axis in order])


def _flatten(ctx: NodeContext) -> TensorInfo:
    shape, axis = ctx.shape(0), ctx.node.attribute("axis", 1)
    return _like_input(ctx, [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _matmul(ctx: NodeContext) -> TensorInfo:
    a, b = ctx.shape(0), ctx.shape(1)
    batch = broadcast(ctx.symbols, [a[:-2], b[:-2]])
    return _like_input(ctx, batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ()))


def _einsum(ctx: NodeContext) -> TensorInfo:
    """Infer an Einsum. Backends broadcast a size of 1 along any label, whereas ONNX takes the first size it sees."""
    terms, arrow, result = ctx.node.attribute("equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, list[Shape]] = {".": [()]}
    for position, term in enumerate(terms.split(",")):
        rest = ctx.shape(position)
        for place, letter in enumerate(term):
            count = len(rest) - (len(term) - place - 1) if letter == "." else 1
            sizes.setdefault(letter, []).append(rest[:count])
            rest = rest[count:]
    letters = result if arrow else [".", *sorted(c for c in sizes if c != "." and len(sizes[c]) == 1)]
    return _like_input(ctx, [size for letter in letters for size in broadcast(ctx.symbols, sizes.get(letter, []))])


def _tile(ctx: NodeContext) -> TensorInfo:
    if ctx.opset < 6:
        raise NotKnownError
    return _like_input(ctx, [size * count for size, count in zip(ctx.shape(0), _input_sizes(ctx, 1), strict=True)])


def _pad(ctx: NodeContext) -> TensorInfo:
    sizes, pads = list(ctx.shape(0)), _input_elements(ctx, 1) if ctx.has(1) else ctx.dims(1, "pads")
    axes = ctx.ints(3) or range(len(sizes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        sizes[axis] = sizes[axis] + before + after
    return _like_input(ctx, sizes)


def _slice(ctx: NodeContext) -> TensorInfo:
    sizes = list(ctx.shape(0))
    ctx.note_sizes(sizes)
    starts = _input_elements(ctx, 1) if ctx.has(1) else ctx.dims(1, "starts")
    ends = _input_elements(ctx, 2) if ctx.has(2) else ctx.dims(2, "ends")
    axes, steps = ctx.ints(3, "axes") or range(len(starts)), ctx.ints(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        sizes[axis] = _slice_length(ctx.symbols, sizes[axis], start, end, step)
    return _like_input(ctx, sizes)


def _slice_length(symbols: Symbols, size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    def position(index: Dim) -> Dim | None:
        if isinstance(index, int) and abs(index) >= OPEN_END:
            return size if index > 0 else 0
        if isinstance(index, int) and index < 0:
            return symbols.maximum(size + index, 0)
        return symbols.minimum(index, size) if symbols.is_size(index) else None

    if step < 0 and isinstance(end, int):
        if start == -1 and end <= -OPEN_END:
            return _steps_in(symbols, size, -step)
        if isinstance(size, int) and isinstance(start, int) and start >= -size and end < OPEN_END:
            return len(range(size)[start:end:step])
    first, last = position(start), position(end)
    if step <= 0 or first is None or last is None:
        return symbols.derived(("slice", size, start, end, step))
    return _steps_in(symbols, symbols.maximum(last - first, 0), step)


RULES: dict[str, Rule] = {
    **dict.fromkeys(op_traits.UNARY, _same_as_input),
    **dict.fromkeys(["BatchNormalization", "CumSum", "InstanceNormalization", "LayerNormalization"], _same_as_input),
    **dict.fromkeys(["LogSoftmax", "ScatterND", "Softmax", "Trilu"], _same_as_input),
    **dict.fromkeys(op_traits.ARITHMETIC, _broadcasting()),
    **dict.fromkeys(op_traits.COMPARISONS | op_traits.LOGICAL, _broadcasting(dtype=TensorProto.BOOL)),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Einsum": _einsum,
    "Expand": lambda ctx: _like_input(ctx, broadcast(ctx.symbols, [ctx.shape(0), _input_sizes(ctx, 1)])),
    "Flatten": _flatten,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": _broadcasting(typed_like=1),
}
"""The shape rule of each op. A rule applies only to a node with one output."""


def _multi_head_attention(ctx: NodeContext) -> TensorInfo:
    (batch, length, _), value = ctx.shape(0), ctx.shape(2)
    return _like_input(ctx, [batch, length, value[2] if len(value) == 3 else value[1] * value[3]])


def _group_query_attention(ctx: NodeContext) -> TensorInfo:
    (batch, length, width), heads = ctx.shape(0), ctx.node.attribute("num_heads")
    if not isinstance(width, int):
        raise NotKnownError
    packed = 0 if ctx.has(1) else 2 * ctx.node.attribute("kv_num_heads")
    return _like_input(ctx, [batch, length, width // (heads + packed) * heads])


def _cache_with_any_length(ctx: NodeContext, position: int) -> TensorInfo:
    """The cache grows, or keeps its length if it is written in place."""
    batch, heads, _, width = ctx.shape(position)
    return TensorInfo(ctx.inputs[position].dtype, (batch, heads, ctx.symbols.fresh(), width))


def _statistic(ctx: NodeContext) -> TensorInfo:
    return TensorInfo(TensorProto.FLOAT)


_SKIP_NORM = _same_as_input, _statistic, _statistic, _same_as_input
RUNTIME_RULES: dict[str, Sequence[Rule]] = {
    "onnxchain::Link": [lambda ctx: TensorInfo.from_type(ctx.node.attribute("type"), ctx.symbols.fresh)],
    **{f"com.microsoft::{op}": [_same_as_input] for op in ("FastGelu", "Gelu", "RotaryEmbedding")},
    "SimplifiedLayerNormalization": [_same_as_input],
    "com.microsoft::SkipLayerNormalization": _SKIP_NORM,
    "com.microsoft::SkipSimplifiedLayerNormalization": _SKIP_NORM,
    "com.microsoft::MultiHeadAttention": [_multi_head_attention],
    "com.microsoft::GroupQueryAttention": [
        _group_query_attention,
        *(functools.partial(_cache_with_any_length, position=position) for position in (3, 4)),
    ],
}
"""A rule for each output of the ops of ONNX Runtime that steps add. Asking the runtime is slower, and loses sizes."""
