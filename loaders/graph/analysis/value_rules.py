"""Symbolic values of small integer tensors: the outputs of `Shape`, and arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis.numpy_kernels import DATA_MOVEMENT_KERNELS
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols, divide_exactly
from onnxchain.loaders.graph.analysis.tensor_info import NodeContext, NotKnownError, TensorInfo
from onnxchain.loaders.graph.dtypes import Array

MAX_ELEMENTS = 64
# Sizes are assumed to fit in 32 bits. Every exporter that casts a size to int32 assumes so too.
_SIZE_TYPES = (TensorProto.INT64, TensorProto.INT32)


def with_value(ctx: NodeContext, output: TensorInfo) -> TensorInfo:
    """Return the info of a node's only output, with its elements added if they can be derived from shapes."""
    rule = _RULES.get(ctx.node.op)
    if rule is None or (shape := output.static_shape) is None or math.prod(shape) > MAX_ELEMENTS or not output.dtype:
        return output
    try:
        value = np.asarray(rule(ctx), object)
        if value.shape != shape:
            return output
        if all(isinstance(element, int) for element in value.flat):
            return TensorInfo.of(value.astype(dtypes.to_numpy(output.dtype)))
    except (NotKnownError, ArithmeticError, IndexError, TypeError, ValueError):
        return output
    return replace(output, value=value) if output.dtype in _SIZE_TYPES else output


def _operand(ctx: NodeContext, position: int) -> Array:
    info = ctx.inputs[position]
    if info.value is None or info.dtype not in _SIZE_TYPES:
        raise NotKnownError
    return info.value.astype(object)


def _shape(ctx: NodeContext) -> Any:
    sizes = ctx.shape(0)[ctx.node.attribute("start", 0) : ctx.node.attribute("end")]
    ctx.note_sizes(sizes)
    return sizes


def _concat(ctx: NodeContext) -> Any:
    """Concatenate partly known inputs, with a new symbol for each unknown element."""
    if all(info.value is None for info in ctx.inputs) or ctx.inputs[0].dtype not in _SIZE_TYPES:
        raise NotKnownError
    parts = []
    for info in ctx.inputs:
        if info.value is not None:
            parts.append(info.value.astype(object))
        elif (shape := info.static_shape) is not None:
            unknowns = [ctx.symbols.element(info, i) for i in range(math.prod(shape))]
            parts.append(np.array(unknowns, object).reshape(shape))
        else:
            raise NotKnownError
    return np.concatenate(parts, ctx.node.attribute("axis", 1))


def _cast(ctx: NodeContext) -> Any:
    to = ctx.node.attribute("to") if ctx.node.op_type == "Cast" else ctx.inputs[1].dtype
    if to not in _SIZE_TYPES:
        raise NotKnownError
    # Only a size is certain to fit in int32. A value that comes from the input data may wrap around.
    value = _operand(ctx, 0)
    fits = (-(2**31) <= dim < 2**31 if isinstance(dim, int) else ctx.symbols.is_size(dim) for dim in value.flat)
    if to != ctx.inputs[0].dtype == TensorProto.INT64 and not all(fits):
        raise NotKnownError
    return value


def _reduce_prod(ctx: NodeContext) -> Any:
    value = _operand(ctx, 0)
    if value.ndim != 1 or ctx.node.attribute("noop_with_empty_axes") or ctx.ints(1, "axes") not in ([], [0], [-1]):
        raise NotKnownError
    return [math.prod(value)] if ctx.node.attribute("keepdims", 1) else math.prod(value)


def _binary(function: Callable[[Symbols, Dim, Dim], Dim]) -> Callable[[NodeContext], Any]:
    def rule(ctx: NodeContext) -> Any:
        if len(ctx.inputs) != 2 or ctx.node.attribute("broadcast"):
            raise NotKnownError
        return np.frompyfunc(lambda a, b: function(ctx.symbols, a, b), 2, 1)(_operand(ctx, 0), _operand(ctx, 1))

    return rule


def _less(symbols: Symbols, a: Dim, b: Dim) -> bool:
    if symbols.is_size(a - b) or (isinstance(b, int) and b <= 0 and symbols.is_size(a)):
        return False
    if symbols.is_size(b - a - 1) or (isinstance(a, int) and a < 0 and symbols.is_size(b)):
        return True
    raise NotKnownError


def _equal(symbols: Symbols, a: Dim, b: Dim) -> bool:
    if a == b:
        return True
    for low, high in ((a, b), (b, a)):
        if symbols.is_size(high - low - 1) or (isinstance(low, int) and low < 0 and symbols.is_size(high)):
            return False
    raise NotKnownError


def _remainder(symbols: Symbols, a: Dim, b: Dim) -> Dim:
    if divide_exactly(a, b) is not None:
        return 0
    if not (symbols.is_size(a) and symbols.is_size(b)):
        raise NotKnownError
    return a % b if isinstance(a, int) and isinstance(b, int) else symbols.derived(("%", a, b))


_RULES: dict[str, Callable[[NodeContext], Any]] = DATA_MOVEMENT_KERNELS | {
    "Add": _binary(lambda _, a, b: a + b),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "Div": _binary(Symbols.divide),
    "Equal": _binary(_equal),
    "Greater": _binary(lambda symbols, a, b: _less(symbols, b, a)),
    "GreaterOrEqual": _binary(lambda symbols, a, b: not _less(symbols, a, b)),
    "Less": _binary(_less),
    "LessOrEqual": _binary(lambda symbols, a, b: not _less(symbols, b, a)),
    "Max": _binary(Symbols.maximum),
    "Min": _binary(Symbols.minimum),
    "Mod": _binary(_remainder),
    "Mul": _binary(lambda _, a, b: a * b),
    "Neg": lambda ctx: -_operand(ctx, 0),
    "ReduceProd": _reduce_prod,
    "Shape": _shape,
    "Size": lambda ctx: math.prod(ctx.shape(0)),
    "Sub": _binary(lambda _, a, b: a - b),
}
