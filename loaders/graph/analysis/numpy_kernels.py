"""Numpy kernels for constant folding. They match the backends bit for bit, and avoid the cost of starting one.

A kernel raises `NotKnownError` to leave a case to the backend, and any other error if the node is invalid.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis.tensor_info import NodeContext, NotKnownError, normal_axis
from onnxchain.loaders.graph.dtypes import Array

Kernel = Callable[[NodeContext], Any]


def _data(ctx: NodeContext, position: int = 0) -> Array:
    """Return the value of an input whose elements are only rearranged, and so may be symbolic."""
    value = ctx.inputs[position].value
    if value is None:
        raise NotKnownError
    return value


def _reshape(ctx: NodeContext) -> Array:
    data, sizes = _data(ctx), ctx.ints(1, "shape")
    if min(sizes, default=0) < -1:
        raise ValueError(f"{sizes} is not a shape")
    if not ctx.node.attribute("allowzero"):
        sizes = [size or data.shape[axis] for axis, size in enumerate(sizes)]
    return data.reshape(sizes)


def _squeeze(ctx: NodeContext) -> Array:
    axes = ctx.ints(1, "axes")
    if ctx.has(1) and not axes:
        raise NotKnownError  # backends disagree on what an empty list of axes means
    return np.squeeze(_data(ctx), tuple(axes) or None)


def _flatten(ctx: NodeContext) -> Array:
    data, axis = _data(ctx), ctx.node.attribute("axis", 1)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


def _concat(ctx: NodeContext) -> Array:
    _require_one_type(ctx, 0)
    return np.concatenate([_data(ctx, i) for i in range(len(ctx.inputs))], ctx.node.attribute("axis", 1))


def _slice(ctx: NodeContext) -> Array:
    data, starts, ends = _data(ctx), ctx.ints(1, "starts"), ctx.ints(2, "ends")
    axes = ctx.ints(3, "axes") or range(len(starts))
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, ctx.ints(4) or [1] * len(starts), strict=True):
        if step < 0 and (start < -data.shape[axis] or end >= 2**31 - 1):
            raise NotKnownError  # ONNX clamps these differently from Python
        index[normal_axis(axis, data.ndim)] = slice(start, end, step)
    return data[tuple(index)]


def _expand(ctx: NodeContext) -> Array:
    data = _data(ctx)
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(ctx.ints(1))))


def _tile(ctx: NodeContext) -> Array:
    if ctx.opset < 6 or len(ctx.ints(1)) != _data(ctx).ndim:
        raise NotKnownError
    return np.tile(_data(ctx), ctx.ints(1))


def _constant_of_shape(ctx: NodeContext) -> Array:
    fill = ctx.node.attribute("value")
    value = np.zeros((), np.float32) if fill is None else numpy_helper.to_array(fill).reshape(())
    return np.broadcast_to(value, ctx.ints(0))


def _range(ctx: NodeContext) -> Array:
    (start,), (limit,), (delta,) = (ctx.ints(position) for position in range(3))
    return np.arange(start, limit, delta, dtype=ctx.value(0).dtype)


def _cast(ctx: NodeContext) -> Array:
    value = ctx.value(0)
    to = ctx.node.attribute("to") if ctx.node.op_type == "Cast" else ctx.inputs[1].dtype
    if not isinstance(to, int) or not dtypes.is_known(to):
        raise NotKnownError
    source, target = value.dtype, dtypes.to_numpy(to)
    if source == target:
        return value
    if not (dtypes.is_native(source) and dtypes.is_native(target)) or (target == np.float16 and source != np.float32):
        raise NotKnownError
    if source.kind == "f" and target.kind in "iu":
        truncated, limits = np.trunc(value.astype(np.float64)), np.iinfo(target)
        if not np.all((truncated >= limits.min) & (truncated < float(limits.max + 1))):
            raise ValueError(f"a value does not fit {target}, so the result depends on the backend")
    return value.astype(target)


def _where(ctx: NodeContext) -> Array:
    _require_one_type(ctx, 1)
    return np.where(ctx.value(0), _data(ctx, 1), _data(ctx, 2))


def _elementwise(function: Callable[..., Any], kinds: str) -> Kernel:
    def kernel(ctx: NodeContext) -> Any:
        values = [ctx.value(position) for position in range(len(ctx.inputs))]
        dtype = values[0].dtype
        # Before opset 7, broadcasting followed an `axis` attribute.
        if ctx.node.attribute("broadcast") or not dtypes.is_native(dtype) or dtype.kind not in kinds:
            raise NotKnownError
        _require_one_type(ctx, 0)
        return function(*values)

    return kernel


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    _require_divisible(a, b)
    return (a - np.fmod(a, b)) // b


def _mod(ctx: NodeContext) -> Any:
    a, b = ctx.value(0), ctx.value(1)
    if a.dtype.kind not in "iu":
        raise NotKnownError
    _require_one_type(ctx, 0)
    _require_divisible(a, b)
    return np.fmod(a, b) if ctx.node.attribute("fmod") else np.mod(a, b)


def _require_divisible(a: Array, b: Array) -> None:
    """Reject integer division by zero and `INT_MIN / -1`, both of which would crash a backend's process."""
    if not b.all() or (a.dtype.kind == "i" and np.any((a == np.iinfo(a.dtype).min) & (b == -1))):
        raise ZeroDivisionError("an integer division by zero, or one that overflows")


def _require_one_type(ctx: NodeContext, first: int) -> None:
    if len({info.dtype for info in ctx.inputs[first:]}) > 1:
        raise ValueError("its inputs differ in type")


DATA_MOVEMENT_KERNELS: dict[str, Kernel] = {
    "Concat": _concat,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda ctx: np.take(_data(ctx), ctx.value(1), ctx.node.attribute("axis", 0)),
    "Identity": _data,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda ctx: np.transpose(_data(ctx), ctx.node.attribute("perm")),
    "Unsqueeze": lambda ctx: np.expand_dims(_data(ctx), tuple(ctx.ints(1, "axes"))),
    "Where": _where,
}
"""Kernels that only select and rearrange elements, and so work on symbolic values too."""

KERNELS: dict[str, Kernel] = DATA_MOVEMENT_KERNELS | {
    "Abs": _elementwise(np.abs, "iuf"),
    "Add": _elementwise(np.add, "iuf"),
    "And": _elementwise(np.logical_and, "b"),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _elementwise(np.ceil, "f"),
    "ConstantOfShape": _constant_of_shape,
    "Div": _elementwise(_divide, "iuf"),
    "Equal": _elementwise(np.equal, "biuf"),
    "Floor": _elementwise(np.floor, "f"),
    "Greater": _elementwise(np.greater, "iuf"),
    "GreaterOrEqual": _elementwise(np.greater_equal, "iuf"),
    "Less": _elementwise(np.less, "iuf"),
    "LessOrEqual": _elementwise(np.less_equal, "iuf"),
    "Max": _elementwise(lambda *values: functools.reduce(np.maximum, values), "iu"),
    "Min": _elementwise(lambda *values: functools.reduce(np.minimum, values), "iu"),
    "Mod": _mod,
    "Mul": _elementwise(np.multiply, "iuf"),
    "Neg": _elementwise(np.negative, "if"),
    "Not": _elementwise(np.logical_not, "b"),
    "Or": _elementwise(np.logical_or, "b"),
    "Range": _range,
    "Sqrt": _elementwise(np.sqrt, "f"),
    "Sub": _elementwise(np.subtract, "iuf"),
}

EXPANDING_OPS = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
"""Ops whose result can be huge even though their inputs are tiny."""
