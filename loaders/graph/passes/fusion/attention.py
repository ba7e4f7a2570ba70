"""Replacing a recognized attention with the standard's Attention, or with ONNX Runtime's MultiHeadAttention."""

from __future__ import annotations

import itertools
import math

import numpy as np

from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis import terms_of
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes.fusion.attention_matching import Attention, Mask, ungrouped, unscaled, untransposed
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.noops import uniform_value

HEADS_SECOND = [0, 2, 1, 3]


def replace_attention(ctx: RuleContext, found: Attention, for_runtime: bool) -> bool:
    """Replace the root, the last MatMul of an attention, with one op and the changes of layout around it."""
    has_heads = len(ctx.shape(found.query)) == 4
    key, factor = unscaled(ctx, untransposed(ctx, found.transposed_key) or _swapped(ctx, found.transposed_key))
    q, k, v = (t if has_heads else ctx.emit("Unsqueeze", t, axes=[1]) for t in (found.query, key, found.value))
    heads, scale = ctx.shape(q)[1], found.scale * factor
    if for_runtime and ctx.shape(k)[1] != heads:
        k, v = (ctx.emit("Expand", tensor, ctx.constant([1, heads, 1, 1])) for tensor in (k, v))
    elif not for_runtime and ctx.shape(ungrouped(ctx.analysis, k))[1] == ctx.shape(ungrouped(ctx.analysis, v))[1]:
        k, v = ungrouped(ctx.analysis, k), ungrouped(ctx.analysis, v)
    mask = _mask(ctx, found, q, k, has_heads)
    q, k, v = _with_one_batch(ctx, [q, k, v], mask)
    visible = None
    may_give_nan = found.zeroes_nan and found.floor is None
    if mask is not None and may_give_nan and any(_may_be_infinite(ctx, m) for m in found.masks):
        mask, visible = _without_hidden_rows(ctx, mask)
    if mask is not None and not for_runtime:
        mask = _above_lowest(ctx, mask)
    # MultiHeadAttention takes values of another width only with their heads side by side.
    is_flat = all(_comes_from_rows(ctx, t) for t in (k, v)) or (for_runtime and ctx.shape(k)[3] != ctx.shape(v)[3])
    options = {"scale": scale} | ({} if for_runtime else {"q_num_heads": heads, "kv_num_heads": ctx.shape(k)[1]})
    width = ctx.shape(v)[3]
    if is_flat:
        k, v = _rows(ctx, k), _rows(ctx, v)
    if for_runtime:
        inputs = _rows(ctx, q), k, v, None, None, mask  # without a bias or a padding mask
        result = ctx.emit("MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=heads, **options)
    elif is_flat:
        result = ctx.emit("Attention", _rows(ctx, q), k, v, mask, **options)
    else:
        result = ctx.emit("Attention", q, k, v, mask, scale=scale)
    if for_runtime or is_flat:
        result = ctx.emit("Reshape", result, ctx.constant([0, 0, heads, width]))
        result = ctx.emit("Transpose", result, perm=HEADS_SECOND)
    result = result if visible is None else ctx.emit("Mul", result, visible)
    return ctx.replace_with("Identity", result) if has_heads else ctx.replace_with("Squeeze", result, axes=[1])


def _with_one_batch(ctx: RuleContext, operands: list[Tensor], mask: Tensor | None) -> list[Tensor]:
    """Broadcast the operands' batches, which the fused ops do not. A model with one name for all batches has one."""
    ports = (port for port in ctx.analysis.index.main.input_ports if not port.tensor.is_stored)
    declared = {size for port in ports for size in (protos.declared_shape(port.info) or ())[:1]} - {1}
    is_one_name = len(declared) == 1 and isinstance(declared.pop(), str)
    parts = [*operands, *([mask] if mask is not None and ctx.shape(mask)[0] != 1 else [])]
    by_batch = {ctx.shape(tensor)[0]: tensor for tensor in parts}
    if len(by_batch) == 1 or (is_one_name and 1 not in by_batch):
        return operands
    new = ctx.builder()
    first, *others = (new.size(tensor, 0) for tensor in by_batch.values())
    for other in others:
        first = new.op("Where", new.op("Equal", first, new.constant([1])), other, first)
    shape = new.joined(first, 1, 1, 1)
    results = [new.op("Expand", tensor, shape) for tensor in operands]
    ctx.adopt(new)
    return results


def _swapped(ctx: RuleContext, tensor: Tensor) -> Tensor:
    order = list(range(len(ctx.shape(tensor))))
    if (node := tensor.made_by("Transpose")) and node.attribute("perm"):
        order, tensor = node.attribute("perm"), node.inputs[0]
    return ctx.emit("Transpose", tensor, perm=[*order[:-2], order[-1], order[-2]])


def _comes_from_rows(ctx: RuleContext, tensor: Tensor) -> bool:
    """Whether a tensor had its heads side by side just before, so that the fused op can take it like that."""
    node = tensor.producer
    is_turned = node is not None and node.op == "Transpose" and node.attribute("perm") == HEADS_SECOND
    return is_turned or ctx.shape(tensor)[1] == 1


def _rows(ctx: RuleContext, tensor: Tensor) -> Tensor:
    """Return a tensor as [batch, length, heads * width]. Other rules cancel this against what came before."""
    _, heads, _, width = ctx.shape(tensor)
    return ctx.emit("Reshape", ctx.emit("Transpose", tensor, perm=HEADS_SECOND), ctx.constant([0, 0, heads * width]))


def _mask(ctx: RuleContext, found: Attention, q: Tensor, k: Tensor, has_heads: bool) -> Tensor | None:
    """Return the sum of all masks, with four axes of which the last two are not broadcast. Layers share it."""
    lengths = ctx.shape(q)[2], ctx.shape(k)[2]
    dtype = dtypes.to_numpy(ctx.info(q).dtype)
    if not found.masks:
        return None
    innermost, *others = reversed(found.masks)
    total = _masked(ctx, None, innermost, dtype)
    for mask in others:
        total = _masked(ctx, total, mask, dtype)
    if found.floor is not None:
        total = ctx.emit("Max", total, ctx.constant(max(found.floor, float(np.finfo(dtype).min)), dtype))
    rank = len(ctx.shape(total))
    if rank < 4:
        total = ctx.emit("Unsqueeze", total, axes=[1] if rank == 3 and not has_heads else list(range(4 - rank)))
    # A size that is not known may be 1. That is not so along a cache, whose length is a sum.
    pairs = zip(ctx.shape(total)[2:], lengths, strict=True)
    short = [own != length and (own == 1 or len(terms_of(length)) < 2) for own, length in pairs]
    if not any(short):
        return total
    if known := ctx.earlier(key := ("mask", *found.masks, found.floor, *itertools.compress(lengths, short), *short)):
        return known
    new = ctx.builder()
    sizes = (
        1 if not is_short else n if isinstance(n, int) else _length(ctx, new, t)
        for is_short, n, t in zip(short, lengths, (q, k), strict=True)
    )
    total = new.op("Expand", total, new.joined(*sizes))
    ctx.adopt(new)
    ctx.remember(key, total)
    return total


def _length(ctx: RuleContext, new: NodeBuilder, tensor: Tensor) -> Tensor:
    """Return the length of a query or a key, read from before its change of layout, which is about to go away."""
    axis, length = 2, ctx.shape(tensor)[2]
    while (node := tensor.made_by("Reshape", "Transpose")) and length in (ctx.info(node.inputs[0]).shape or ()):
        tensor, axis = node.inputs[0], ctx.shape(node.inputs[0]).index(length)
    return new.size(tensor, axis)


def _masked(ctx: RuleContext, earlier: Tensor | None, mask: Mask, dtype: np.dtype[np.floating]) -> Tensor:
    """Return what is added to the scores after one more mask. A fill replaces what is `earlier`."""
    lowest = float(np.finfo(dtype).min)
    if mask.fill is not None:
        fill = mask.fill * mask.factor
        values = [
            earlier or ctx.constant(0, dtype),
            ctx.constant(fill if math.isinf(mask.fill) else max(fill, lowest), dtype),
        ]
        return ctx.emit("Where", mask.tensor, *(values[::-1] if mask.hides else values))
    term = mask.tensor
    if dtypes.to_numpy(ctx.info(term).dtype) != dtype:
        term = ctx.emit("Cast", term, to=dtypes.from_numpy(dtype))
    term = term if mask.factor == 1 else ctx.emit("Mul", term, ctx.constant(mask.factor, dtype))
    return ctx.emit("Add", earlier, term) if earlier else term


def _may_be_infinite(ctx: RuleContext, mask: Mask) -> bool:
    if mask.fill is not None:
        return math.isinf(mask.fill)
    node = mask.tensor.producer
    values = [uniform_value(ctx.analysis, t) for t in node.inputs[1:]] if node and node.op == "Where" else [None]
    return any(value is None or np.isinf(value) for value in values)  # type: ignore[call-overload]


def _without_hidden_rows(ctx: RuleContext, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mask that hides no whole row, and a factor that is 0 for the rows that it did, and 1 for the others."""
    dtype = ctx.info(mask).dtype
    lowest = ctx.constant(np.finfo(dtypes.to_numpy(dtype)).min, dtypes.to_numpy(dtype))
    is_hidden = ctx.emit("Less", ctx.emit("ReduceMax", mask, axes=[3]), lowest)
    opened = ctx.emit("Where", is_hidden, ctx.constant(0, dtypes.to_numpy(dtype)), mask)
    return opened, ctx.emit("Cast", ctx.emit("Not", is_hidden), to=dtype)


def _above_lowest(ctx: RuleContext, mask: Tensor) -> Tensor:
    """Halve all very low values, which keeps their order.

    For a row of the lowest number, ONNX Runtime's Attention gives zeros, and a Softmax a mean.
    """
    dtype = dtypes.to_numpy(ctx.info(mask).dtype)
    is_lowest = ctx.emit("Less", mask, ctx.constant(np.finfo(dtype).min / 64, dtype))
    return ctx.emit("Where", is_lowest, ctx.emit("Mul", mask, ctx.constant(0.5, dtype)), mask)
