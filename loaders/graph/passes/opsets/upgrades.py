"""Adapters from an op's older version to its next one. An op without an adapter means the same in both."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes.opsets.adapter import (
    BINARY_OPS,
    HAMMING_ALPHA,
    REDUCTIONS,
    Adapters,
    Conversion,
    refuse_if,
)

UPGRADES = Adapters()
upgrade = UPGRADES.adapts


@upgrade("Pad Split", 2)
@upgrade("Concat", 4)
@upgrade("Cast", 6)
def _first_spelling(c: Conversion) -> None:
    if c.old.op == "Pad":
        c.set(pads=c.take("paddings"))
    elif c.old.op == "Concat":
        c.set(axis=c.old.attribute("axis", 1))
    elif c.old.op == "Cast":
        c.set(to=TensorProto.DataType.Value(c.take("to").upper()))
    elif c.input(1):
        c.set(split=[int(size) for size in c.value(1)])
        c.set_inputs(c.x)


@upgrade(BINARY_OPS, 7)
def _broadcast_from_axis(c: Conversion) -> None:
    axis = c.take("axis")
    if c.take("broadcast") and axis is not None:
        _align_second_input(c, c.axis(axis))


@upgrade("PRelu", 7)
def _slope_by_channel(c: Conversion) -> None:
    if len(c.shape(1)) == 1 and c.shape(1) != (1,) and len(c.shape()) > 2:
        _align_second_input(c, 1)


def _align_second_input(c: Conversion, axis: int) -> None:
    rank = len(c.shape(1))
    if rank and (trailing := list(range(rank, len(c.shape()) - axis))):
        c.set_inputs(c.x, c.op("Unsqueeze", c.inputs[1], axes=trailing))


@upgrade("BatchNormalization Dropout GRU Gemm LSTM RNN", 7)
def _drop_old_switches(c: Conversion) -> None:
    c.set(is_test=None, broadcast=None, output_sequence=None)


@upgrade("BatchNormalization", 9, 14)
def _inference_only(c: Conversion) -> None:
    refuse_if(not c.take("spatial", 1), "has statistics for each position, which later opsets lack")
    refuse_if(any(tensor.is_used for tensor in c.old.outputs[1:]), "returns the statistics of training")
    if len(c.old.outputs) > 1:
        c.become(c.op(c.old.op, *c.inputs, **c.old.attrs))


@upgrade("Reshape", 5)
@upgrade("Slice TopK", 10)
@upgrade("ReduceSum Split Squeeze Unsqueeze", 13)
@upgrade(REDUCTIONS, 18)
def _attributes_to_inputs(c: Conversion) -> None:
    names = {"Reshape": ["shape"], "Slice": ["starts", "ends", "axes"], "TopK": ["k"], "Split": ["split"]}
    values = [np.ravel(c.take(name, [])) for name in names.get(c.old.op, ["axes"])]
    c.set_inputs(c.x, *(c.constant(value) if value.size or c.old.op == "Reshape" else None for value in values))


@upgrade("Split", 18)
def _count_parts(c: Conversion) -> None:
    c.set(num_outputs=None if c.input(1) else len(c.old.outputs))


@upgrade("Clip", 11)
def _clip_limits(c: Conversion) -> None:
    largest = float(np.finfo(np.float32).max)
    limits = [c.take("min", -largest), c.take("max", largest)]
    with np.errstate(over="ignore"):
        c.set_inputs(c.x, *(None if abs(n) == largest and c.dtype().itemsize < 8 else c.like(n) for n in limits))


@upgrade("Pad", 11)
def _pad_inputs(c: Conversion) -> None:
    fill = c.take("value")
    c.set_inputs(c.x, c.constant(c.take("pads")), c.like(fill) if fill else None)


@upgrade("Dropout", 10)
def _mask_type(c: Conversion) -> None:
    if len(c.old.outputs) > 1 and c.old.outputs[1]:
        c.then(lambda mask: c.cast(mask, c.dtype()), 1)


@upgrade("Dropout", 12)
def _ratio_input(c: Conversion) -> None:
    c.set_inputs(c.x, c.constant(c.take("ratio", 0.5), np.float32))


@upgrade("Scatter", 11)
def _scatter_elements(c: Conversion) -> None:
    c.old.op_type = "ScatterElements"


@upgrade("Upsample", 9)
def _scales_input(c: Conversion) -> None:
    c.set_inputs(c.x, c.constant(c.take("scales"), np.float32))


@upgrade("Upsample", 10)
def _resize(c: Conversion) -> None:
    c.old.op_type = "Resize"
    c.set(mode=c.old.attribute("mode", "nearest").replace("bilinear", "linear"))


@upgrade("Resize", 11)
def _resize_coordinates(c: Conversion) -> None:
    """Spell out the old defaults. In opset 10, backends round up to shrink an axis and down to enlarge it."""
    empty = c.constant([], np.float32)
    c.set(coordinate_transformation_mode="asymmetric")
    c.set_inputs(c.x, empty, c.inputs[1])
    if c.old.attribute("mode", "nearest") != "nearest":
        return
    if not c.is_constant(1):
        c.notes.append(f"assumed that {c.old} enlarges its input. If it shrinks it, it now picks different pixels")
    scales = c.value(1) if c.is_constant(1) else np.ones(1)
    c.set(nearest_mode="ceil" if scales.min() < 1 else "floor")
    if scales.min() < 1 < scales.max():
        c.set_inputs(c.x, empty, c.constant(np.minimum(scales, 1), np.float32))
        larger = c.constant(np.maximum(scales, 1), np.float32)
        options = {**c.old.attrs, "nearest_mode": "floor"}
        c.then(lambda shrunk: c.op("Resize", shrunk, empty, larger, **options))


@upgrade("Resize", 13)
def _tensorflow_coordinates(c: Conversion) -> None:
    if c.old.attribute("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        is_usual = (c.old.attribute("mode", "nearest"), c.old.attribute("nearest_mode")) == ("nearest", "floor")
        refuse_if(not is_usual, "uses tf_half_pixel_for_nn in a way that later opsets lack")
        c.set(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")
    c.set_inputs(*(None if i and c.analysis[tensor].shape == (0,) else tensor for i, tensor in enumerate(c.inputs)))


@upgrade("Hardmax LogSoftmax Softmax", 13)
def _over_all_later_axes(c: Conversion) -> None:
    axis, shape = c.old.attribute("axis", 1), c.analysis[c.x].shape
    c.set(axis=axis)
    if axis != -1 and (shape is None or any(size != 1 for size in shape[axis:][1:])):
        c.set(axis=-1)
        c.set_inputs(c.op("Flatten", c.x, axis=axis))
        if shape is not None and all(isinstance(size, int) and size for size in shape[1:]):
            c.then(lambda rows: c.op("Reshape", rows, c.constant([-1, *shape[1:]])))
        else:
            c.then(lambda rows: c.reshape_exactly(rows, c.op("Shape", c.x), None if shape is None else len(shape)))


@upgrade("RoiAlign", 16)
def _unshifted_regions(c: Conversion) -> None:
    c.set(coordinate_transformation_mode="output_half_pixel")


@upgrade("DFT", 20)
def _axis_input(c: Conversion) -> None:
    c.set_inputs(c.x, c.input(1), c.constant(c.take("axis", 1)))


@upgrade("GridSample", 20)
def _mode_names(c: Conversion) -> None:
    c.set(mode=c.old.attribute("mode", "bilinear").removeprefix("bi"))


@upgrade("HammingWindow", 29)
def _old_coefficients(c: Conversion) -> None:
    c.set(alpha=HAMMING_ALPHA, beta=1 - HAMMING_ALPHA)


@upgrade("GroupNormalization", 21)
def _scale_by_channel(c: Conversion) -> None:
    repeats = c.op("Div", c.size(c.x, 1), c.constant([c.old.attribute("num_groups")]))
    for position in 1, 2:
        column = c.op("Unsqueeze", c.inputs[position], axes=[1])
        repeated = c.op("Reshape", c.op("Expand", column, c.joined(1, repeats)), c.constant([-1]))
        edits.set_input(c.old, position, repeated)
