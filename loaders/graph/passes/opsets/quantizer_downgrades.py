"""Adapters to the older versions of QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes.opsets.adapter import Adapters, Conversion, refuse_if

QUANTIZER_DOWNGRADES = Adapters()


@QUANTIZER_DOWNGRADES.adapts("DequantizeLinear QuantizeLinear", 23)
def _type_of_the_scale(c: Conversion) -> None:
    name = "precision" if c.old.op == "QuantizeLinear" else "output_dtype"
    if c.old.attribute(name) == dtypes.from_numpy(c.dtype(1)):
        c.take(name)


@QUANTIZER_DOWNGRADES.adapts("QuantizeLinear", 21)
def _type_of_the_zero_point(c: Conversion) -> None:
    if (dtype := c.take("output_dtype")) and not c.input(2):
        zero = c.constant(0, dtypes.to_numpy(dtype))
        c.set_inputs(*c.inputs[:2], c.op("Expand", zero, c.op("Shape", c.inputs[1])))


@QUANTIZER_DOWNGRADES.adapts("Cast CastLike QuantizeLinear", 19)
def _float8_options(c: Conversion) -> None:
    """This option matters only for types that the older opset lacks anyway."""
    c.take("saturate")


@QUANTIZER_DOWNGRADES.adapts("DequantizeLinear QuantizeLinear", 13)
def _one_scale(c: Conversion) -> None:
    """Compute in floats where there is a scale for each channel."""
    axis = c.take("axis", 1)
    if c.shape(1) in ((), (1,)):
        return
    trailing = list(range(1, len(c.shape()) - c.axis(axis)))

    def along_axis(tensor: Tensor) -> Tensor:
        return c.op("Unsqueeze", tensor, axes=trailing) if trailing else tensor

    scale = along_axis(c.inputs[1])
    zero = along_axis(c.cast(c.inputs[2], np.float32)) if c.input(2) else c.constant(0, np.float32)
    if c.old.op == "DequantizeLinear":
        c.become(c.op("Mul", c.op("Sub", c.cast(c.x, np.float32), zero), scale))
        return
    refuse_if(c.dtype() != np.float32, "quantizes integers by channel")
    limits = np.iinfo(c.dtype(2) if c.input(2) else np.uint8)
    shifted = c.op("Add", c.op("Round", c.op("Div", c.x, scale)), zero)
    c.become(c.cast(c.op("Clip", shifted, c.like(limits.min), c.like(limits.max)), limits.dtype))
