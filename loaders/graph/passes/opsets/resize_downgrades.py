"""Adapters to the older versions of Resize."""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes.opsets.adapter import Adapters, Conversion, refuse_if

RESIZE_DOWNGRADES = Adapters()


def _given(c: Conversion, position: int) -> Tensor | None:
    """Return an input, unless it is left out or empty."""
    return tensor if (tensor := c.input(position)) and c.analysis[tensor].shape != (0,) else None


@RESIZE_DOWNGRADES.adapts("Resize", 19)
def _no_symmetric_coordinates(c: Conversion) -> None:
    refuse_if(c.old.attribute("coordinate_transformation_mode") == "half_pixel_symmetric", "uses half_pixel_symmetric")


@RESIZE_DOWNGRADES.adapts("Resize", 18)
def _all_axes(c: Conversion) -> None:
    axes, policy = c.take("axes"), c.take("keep_aspect_ratio_policy", "stretch")
    scales, sizes = _given(c, 2), _given(c, 3)
    refuse_if(sizes and policy != "stretch", "keeps the aspect ratio")
    if not axes:
        return
    refuse_if(c.old.attribute("coordinate_transformation_mode") == "tf_crop_and_resize", "crops some of the axes")
    axes, rank = [c.axis(axis) for axis in axes], len(c.shape())
    places = c.constant([rank + axes.index(axis) if axis in axes else axis for axis in range(rank)])
    unchanged = c.op("Shape", c.x) if sizes else c.constant([1] * rank, np.float32)
    full = c.op("Gather", c.op("Concat", unchanged, sizes or scales, axis=0), places)
    c.set_inputs(c.x, None, *([None, full] if sizes else [full]))


@RESIZE_DOWNGRADES.adapts("Resize", 13)
def _empty_inputs(c: Conversion) -> None:
    c.set_inputs(c.x, *(c.input(i) or c.constant([], np.float32) for i in (1, 2)), c.input(3))


@RESIZE_DOWNGRADES.adapts("Resize", 11)
def _asymmetric_only(c: Conversion) -> None:
    mode, coordinates = c.old.attribute("mode", "nearest"), c.take("coordinate_transformation_mode", "half_pixel")
    refuse_if(coordinates != "asymmetric" or mode == "cubic", f"is {mode}, with {coordinates} coordinates")
    refuse_if(_given(c, 3), "is given sizes, and not scales")
    rounding = c.take("nearest_mode", "round_prefer_floor")
    refuse_if(mode == "nearest" and (rounding != "floor" or c.value(2).min() < 1), f"rounds by {rounding}")
    c.set(cubic_coeff_a=None, exclude_outside=None, extrapolation_value=None)
    c.set_inputs(c.x, c.inputs[2])


@RESIZE_DOWNGRADES.adapts("Resize", 10)
def _upsample(c: Conversion) -> None:
    refuse_if(c.value(1).min() < 1, "shrinks its input")
    c.old.op_type = "Upsample"


@RESIZE_DOWNGRADES.adapts("Upsample", 9)
def _scales_attribute(c: Conversion) -> None:
    c.set(scales=c.value(1).tolist())
    c.set_inputs(c.x)
