"""Corrections to the shapes that ONNX infers for convolutions, pooling, Resize and a few other ops.

ONNX infers nothing from a dynamic size, and in some cases rounds a static size differently from the backends.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Shape
from onnxchain.loaders.graph.analysis.tensor_info import NodeContext, NotKnownError

Correction = Callable[[NodeContext, Shape], Shape]


def _conv_or_pool(ctx: NodeContext, inferred: Shape) -> Shape:
    """Compute the output shape of a convolution or a pooling op."""
    node, sizes = ctx.node, ctx.shape(0)[2:]
    rank = len(sizes)
    kernel = node.attribute("kernel_shape") or ctx.shape(3 if node.op_type == "QLinearConv" else 1)[2:]
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    padding, pads = node.attribute("auto_pad", "NOTSET"), node.attribute("pads", [0] * 2 * rank)
    result = list(inferred[:2])
    for axis, size in enumerate(sizes):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        slack = size + pads[axis] + pads[rank + axis] - span
        count: Dim | None
        if padding.startswith("SAME"):
            is_plain = "Conv" in node.op_type or (dilations[axis] == 1 and not node.attribute("ceil_mode"))
            count = ctx.symbols.divide(size + stride - 1, stride) if is_plain else None
        elif isinstance(slack, int) and slack < 0:
            count = None
        elif not node.attribute("ceil_mode") or stride == 1:
            count = ctx.symbols.divide(slack, stride) + 1
        elif isinstance(slack, int) and isinstance(size, int) and -(-slack // stride) * stride < size + pads[axis]:
            count = -(-slack // stride) + 1
        else:
            count = None  # opsets and backends differ on a last window that starts in the padding
        result.append(ctx.symbols.fresh() if count is None else count)
    return tuple(result)


def _conv_transpose(ctx: NodeContext, inferred: Shape) -> Shape:
    node, sizes = ctx.node, ctx.shape(0)[2:]
    if node.attribute("output_shape") or node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return inferred[:2] + tuple(ctx.symbols.fresh() for _ in sizes)
    rank, kernel = len(sizes), ctx.shape(1)[2:]
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    pads, extra = node.attribute("pads", [0] * 2 * rank), node.attribute("output_padding", [0] * rank)
    return inferred[:2] + tuple(
        strides[i] * (size - 1) + extra[i] + (kernel[i] - 1) * dilations[i] + 1 - pads[i] - pads[rank + i]
        for i, size in enumerate(sizes)
    )


def _resize(ctx: NodeContext, inferred: Shape) -> Shape:
    node, sizes = ctx.node, list(ctx.shape(0))
    axes = node.attribute("axes") or range(len(sizes))
    if ctx.has(3) and ctx.inputs[3].shape != (0,):
        keeps_ratio = node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
        for axis, size in zip(axes, ctx.dims(3), strict=True):
            sizes[axis] = ctx.symbols.fresh() if keeps_ratio else size
        return tuple(sizes)
    position = 1 if ctx.opset < 11 else 2
    scales = ctx.value(position).tolist() if ctx.has(position) else node.attribute("scales")
    if scales is None:
        raise NotKnownError
    crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(axes, scales, strict=True):
        size = sizes[axis]
        if not crops and scale.is_integer():
            sizes[axis] = size * int(scale)
        elif not crops and isinstance(size, int) and int(np.float32(size) * np.float32(scale)) == int(size * scale):
            sizes[axis] = int(size * scale)
        else:
            sizes[axis] = ctx.symbols.fresh()
    return tuple(sizes)


def _float_range(ctx: NodeContext, inferred: Shape) -> Shape:
    """Treat the length of a float Range as unknown, since it depends on how the backend rounds."""
    return (ctx.symbols.fresh(),)


def _non_zero(ctx: NodeContext, inferred: Shape) -> Shape:
    """Treat the number of rows of a scalar's NonZero as unknown, since backends disagree on it."""
    return inferred if inferred[0] != 0 else (ctx.symbols.fresh(), *inferred[1:])


CORRECTIONS: dict[str, Correction] = {
    **dict.fromkeys(["AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv"], _conv_or_pool),
    "ConvTranspose": _conv_transpose,
    "NonZero": _non_zero,
    "Range": _float_range,
    "Resize": _resize,
    "Upsample": _resize,
}
