"""Adapters from an op's newer version to the one before it.

An op without an adapter is kept as it is, if it uses nothing that the older version lacks.
"""

from __future__ import annotations

import numpy as np

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import are_shapes_compatible
from onnxchain.loaders.graph.ir import Tensor, constant_node_value, edits
from onnxchain.loaders.graph.passes.node_builder import OPEN
from onnxchain.loaders.graph.passes.opsets.adapter import (
    BINARY_OPS,
    HAMMING_ALPHA,
    REDUCTIONS,
    Adapters,
    Conversion,
    refuse_if,
)

DOWNGRADES = Adapters()
downgrade = DOWNGRADES.adapts
_UNCHANGED_BY_ONE = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}


@downgrade("If", 11)
def _branches_of_one_shape(c: Conversion) -> None:
    for ports in zip(*(scope.output_ports for scope in c.old.subgraphs), strict=True):
        shapes = (c.analysis[port.tensor].shape for port in ports)
        first, second = ([n if isinstance(n, int) else None for n in shape] if shape else None for shape in shapes)
        refuse_if(not are_shapes_compatible(first, second), "has branches of different shapes")


@downgrade("Constant", 9, 12)
def _initializer(c: Conversion) -> None:
    if (value := constant_node_value(c.old)) is not None:
        edits.remove_node(c.old)
        edits.set_initializer(c.old.outputs[0], value)


@downgrade("ReduceSum", 13)
@downgrade(REDUCTIONS, 18)
def _reduction_axes(c: Conversion) -> None:
    axes = c.ints(1)
    if c.take("noop_with_empty_axes") and not axes:
        if c.old.op in _UNCHANGED_BY_ONE:
            return c.become(c.op("Identity", c.x))
        c.set(axes=[0], keepdims=0)
        return c.set_inputs(c.op("Unsqueeze", c.x, axes=[0]))
    c.set(axes=axes or None)
    return c.set_inputs(c.x)


@downgrade("Squeeze Unsqueeze", 13)
def _axes_attribute(c: Conversion) -> None:
    if not (axes := c.ints(1)) and c.old.op == "Unsqueeze":
        return c.become(c.op("Identity", c.x))
    c.set(axes=axes or None)
    return c.set_inputs(c.x)


@downgrade("Split", 13)
def _split_attribute(c: Conversion) -> None:
    if c.is_constant(1):
        c.set(split=c.ints(1) or None)
        return c.set_inputs(c.x)
    axes = [c.old.attribute("axis", 0)]
    start = c.constant([0])
    parts = []
    for number in range(len(c.old.outputs)):
        end = c.op("Add", start, c.op("Gather", c.inputs[1], c.constant([number])))
        parts.append(c.op("Slice", c.x, start, end, axes=axes))
        start = end
    return c.become(*parts)


@downgrade("Split", 18)
def _split_sizes(c: Conversion) -> None:
    """Give the sizes of the parts, since the last may be smaller."""
    count, axis, shape = c.take("num_outputs"), c.old.attribute("axis", 0), c.analysis[c.x].shape
    if not count or count == 1:
        return
    if shape and isinstance(size := shape[axis], int):
        chunk = -(-size // count)
        c.set_inputs(c.x, c.constant([chunk] * (count - 1) + [size - chunk * (count - 1)]) if size % count else None)
        return
    total = c.size(c.x, axis)
    each = c.op("Div", c.op("Add", total, c.constant([count - 1])), c.constant([count]))
    last = c.op("Sub", total, c.op("Mul", each, c.constant([count - 1])))
    c.set_inputs(c.x, c.joined(*[each] * (count - 1), last))


@downgrade("Shape", 15)
def _slice_of_shape(c: Conversion) -> None:
    start, end = c.take("start", 0), c.take("end", OPEN)
    if (start, end) != (0, OPEN):
        c.then(lambda shape: c.op("Slice", shape, starts=[start], ends=[end]))


@downgrade("Reshape", 14)
def _literal_zeros(c: Conversion) -> None:
    if not c.take("allowzero"):
        return
    sizes, before = c.analysis[c.inputs[1]].elements, c.analysis[c.x].shape or ()
    may_be_zero = ((axis, size) for axis, size in enumerate(sizes or ()) if not (isinstance(size, int) and size))
    unsure = [axis for axis, size in may_be_zero if before[axis : axis + 1] != (size,)]
    if sizes is not None and not unsure:
        return
    others = [size for axis, size in enumerate(sizes or ()) if axis not in unsure]
    if len(unsure) == 1 and all(isinstance(size, int) and size > 0 for size in others):
        c.set_inputs(c.x, c.constant([*others[: unsure[0]], -1, *others[unsure[0] :]]))
    else:
        rank = (c.analysis[c.inputs[1]].shape or [None])[0]
        c.become(c.reshape_exactly(c.x, c.inputs[1], rank if isinstance(rank, int) else None))


@downgrade("Hardmax LogSoftmax Softmax", 13)
def _over_one_axis(c: Conversion) -> None:
    axis = c.old.attribute("axis", -1)
    c.set(axis=axis)
    if axis != -1 and any(size != 1 for size in c.shape()[axis:][1:]):
        order = list(range(len(c.shape())))
        order[axis], order[-1] = order[-1], order[axis]
        c.set(axis=len(order) - 1)
        c.set_inputs(c.op("Transpose", c.x, perm=order))
        c.then(lambda result: c.op("Transpose", result, perm=order))


@downgrade("ArgMax ArgMin", 12)
def _last_index(c: Conversion) -> None:
    if c.take("select_last_index"):
        axis = c.old.attribute("axis", 0)
        c.set_inputs(c.op("Slice", c.x, starts=[-1], ends=[-OPEN], axes=[axis], steps=[-1]))
        last = c.op("Sub", c.op("Squeeze", c.size(c.x, axis), axes=[0]), c.constant(1))
        c.then(lambda index: c.op("Sub", last, index))


@downgrade("Pad", 18)
def _pads_for_all_axes(c: Conversion) -> None:
    if c.input(3):
        axes, rank = [c.axis(axis) for axis in c.ints(3)], len(c.shape())
        places = [axes.index(i) + half * len(axes) if i in axes else -1 for half in (0, 1) for i in range(rank)]
        c.set_inputs(c.x, c.op("Gather", c.joined(c.inputs[1], 0), c.constant(places)), c.input(2))


@downgrade("Pad", 19)
def _wrap(c: Conversion) -> None:
    if c.old.attribute("mode") != "wrap":
        return
    result, pads = c.x, np.reshape(c.ints(1), (2, -1))
    for axis, (before, after) in zip(c.ints(3) or range(pads.shape[1]), pads.T.tolist(), strict=True):
        if min(before, after) < 0:
            result = c.op("Slice", result, starts=[max(-before, 0)], ends=[min(after, 0) or OPEN], axes=[axis])
        if max(before, after) > 0:
            size = c.size(result, axis)
            places = c.count_up(c.op("Add", size, c.constant([max(after, 0)])), c.constant([-max(before, 0)]))
            result = c.op("Gather", result, c.op("Mod", places, size), axis=axis)
    c.become(c.op("Identity", result) if result is c.x else result)


@downgrade("Pad", 11)
def _pad_attributes(c: Conversion) -> None:
    c.set(pads=c.ints(1), value=float(c.value(2).item()) if c.input(2) else None)
    c.set_inputs(c.x)


@downgrade("Clip", 11)
def _clip_attributes(c: Conversion) -> None:
    is_constant = c.is_constant(1) and c.is_constant(2) and dtypes.is_float(c.dtype())
    if not is_constant or (c.input(1) and c.input(2) and c.value(1) > c.value(2)):
        return _clamp_by_comparing(c)
    c.set(**{name: float(c.value(i).item()) for i, name in enumerate(["min", "max"], 1) if c.input(i)})
    return c.set_inputs(c.x)


@downgrade("Clip Max Min", 12)
@downgrade("Relu", 14)
def _on_integers(c: Conversion) -> None:
    if c.analysis[c.x].dtype and dtypes.is_integer(c.dtype()):
        _clamp_by_comparing(c)


def _clamp_by_comparing(c: Conversion) -> None:
    limits: list[tuple[str, Tensor | None]] = [("Less", other) for other in c.inputs[1:]]
    if c.old.op == "Relu":
        limits = [("Less", c.like(0))]
    elif c.old.op == "Min":
        limits = [("Greater", other) for other in c.inputs[1:]]
    elif c.old.op == "Clip":
        limits = [("Less", c.input(1)), ("Greater", c.input(2))]
    # Backends have these ops only for the common types.
    wide = c.dtype() if dtypes.is_float(c.dtype()) else np.dtype(np.int64)
    refuse_if(c.dtype() == np.uint64, "works on uint64")

    def widened(tensor: Tensor) -> Tensor:
        return tensor if wide == c.dtype() else c.cast(tensor, wide)

    result = widened(c.x)
    for comparison, limit in ((comparison, widened(limit)) for comparison, limit in limits if limit):
        result = c.op("Where", c.op(comparison, result, limit), limit, result)
    c.become(c.cast(result, c.dtype()) if wide != c.dtype() or result is c.x else result)


@downgrade("Pow", 12)
def _one_type(c: Conversion) -> None:
    wide = c.dtype() if dtypes.is_float(c.dtype()) else np.dtype(np.float64)
    c.set_inputs(*(tensor if c.dtype(i) == wide else c.cast(tensor, wide) for i, tensor in enumerate(c.inputs)))
    if wide != c.dtype():
        c.then(lambda power: c.cast(power, c.dtype()))


@downgrade("Dropout", 12)
def _no_training(c: Conversion) -> None:
    refuse_if(c.input(2) and c.value(2).any(), "is in training mode")
    c.set(seed=None, ratio=float(c.value(1)) if c.input(1) and c.is_constant(1) else None)
    c.set_inputs(c.x)


@downgrade("Gemm", 11)
def _bias(c: Conversion) -> None:
    c.set_inputs(*c.inputs[:2], c.input(2) or c.like([0]))


@downgrade("Gemm", 29)
def _matrices_only(c: Conversion) -> None:
    refuse_if(len(c.shape()) != 2, "multiplies more than a matrix")


@downgrade("Mod", 28)
def _old_operands(c: Conversion) -> None:
    refuse_if(dtypes.is_float(c.dtype()) and not c.old.attribute("fmod"), "floors floats")


@downgrade("ScatterElements ScatterND", 18, 29)
def _known_reductions(c: Conversion) -> None:
    reduction = c.old.attribute("reduction", "none")
    refuse_if(reduction in ("max", "min") and c.opset < 18, f"reduces by {reduction}")


@downgrade("TopK", 11)
def _largest_only(c: Conversion) -> None:
    c.set(sorted=None, axis=c.axis(c.old.attribute("axis")) if c.old.attribute("axis", -1) != -1 else None)
    if not c.take("largest", 1):
        c.set_inputs(c.op("Neg", c.x), c.inputs[1])
        c.then(lambda values: c.op("Neg", values))


@downgrade("TopK", 10)
def _k_attribute(c: Conversion) -> None:
    c.set(k=c.ints(1)[0])
    c.set_inputs(c.x)


@downgrade("Slice", 11)
def _slice_axes(c: Conversion) -> None:
    if c.input(3) and min(c.ints(3), default=0) < 0:
        edits.set_input(c.old, 3, c.like([c.axis(axis) for axis in c.ints(3)], 3))


@downgrade("Slice", 10)
def _slice_attributes(c: Conversion) -> None:
    refuse_if(set(c.ints(4)) - {1}, "has steps")
    c.set(starts=c.ints(1), ends=c.ints(2), axes=c.ints(3) or None)
    c.set_inputs(c.x)


@downgrade("ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax Softmax Split", 11)
@downgrade(f"{REDUCTIONS} ReduceSum Squeeze Unsqueeze", 11)
def _axes_from_the_front(c: Conversion) -> None:
    if (axis := c.old.attribute("axis", 0)) < 0:
        c.set(axis=c.axis(axis))
    if axes := c.old.attribute("axes"):
        added = len(axes) if c.old.op == "Unsqueeze" else 0
        c.set(axes=sorted(axis if axis >= 0 else axis + len(c.shape()) + added for axis in axes))


@downgrade("OneHot Scan", 11)
def _no_negative_axes(c: Conversion) -> None:
    axes = [*c.old.attribute("scan_input_axes", []), *c.old.attribute("scan_output_axes", [])]
    refuse_if(min(axes, default=0) < 0 or c.old.attribute("axis", -1) < -1, "has negative axes")


@downgrade("RoiAlign", 16)
def _unshifted_regions(c: Conversion) -> None:
    refuse_if(c.take("coordinate_transformation_mode", "half_pixel") == "half_pixel", "shifts by half a pixel")


@downgrade("DFT", 20)
def _dft_axis(c: Conversion) -> None:
    c.set(axis=c.axis(c.ints(2)[0] if c.input(2) else -2))
    c.set_inputs(c.x, c.input(1))


@downgrade("GridSample", 20)
def _mode_names(c: Conversion) -> None:
    refuse_if(len(c.shape()) != 4, "samples more or fewer than two axes")
    mode = c.old.attribute("mode", "linear")
    c.set(mode=mode if mode == "nearest" else f"bi{mode}")


@downgrade("HammingWindow", 29)
def _coefficients(c: Conversion) -> None:
    alpha, beta = c.take("alpha", 0.54), c.take("beta", 0.46)
    if not np.allclose([alpha, 1 - beta], HAMMING_ALPHA, rtol=1e-6):
        dtype = dtypes.to_numpy(c.old.attribute("output_datatype", 1))
        wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        options = {"periodic": c.old.attribute("periodic", 1), "output_datatype": dtypes.from_numpy(wide)}
        scaled = c.op("Mul", c.op("HannWindow", c.x, **options), c.constant(2 * beta, wide))
        c.become(c.cast(c.op("Add", scaled, c.constant(alpha - beta, wide)), dtype))


@downgrade("AveragePool LpPool MaxPool", 22)
def _no_window_in_the_padding(c: Conversion) -> None:
    """From opset 22, a last window that would start in the padding is left out. Before, less padding has to do that."""
    if not c.old.attribute("ceil_mode") or c.old.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return
    kernel = np.array(c.old.attribute("kernel_shape"))
    spans = (kernel - 1) * c.old.attribute("dilations", 1) + 1
    strides = np.broadcast_to(c.old.attribute("strides", 1), kernel.shape)
    before, after = np.reshape(c.old.attribute("pads", [0] * 2 * len(kernel)), (2, -1))
    if (after + strides <= spans).all():
        return
    sizes = c.shape()[2:]
    refuse_if(not all(isinstance(size, int) for size in sizes), "may have a last window that starts in the padding")
    ends = np.array(sizes) + before
    last_starts = -((spans - ends - after) // strides) * strides
    if (last_starts >= ends).any():
        needed = last_starts - strides * (last_starts >= ends) + spans - ends
        is_cut = (needed > after) & (c.old.attribute("count_include_pad", 0) == 1)
        refuse_if(is_cut.any() or (needed >= kernel).any(), "has a last window that starts in the padding")
        c.set(ceil_mode=0, auto_pad=None, pads=[*before.tolist(), *np.maximum(needed, 0).tolist()])


@downgrade("BatchNormalization", 15)
def _one_precision(c: Conversion) -> None:
    c.set_inputs(*(t if c.dtype(i) == c.dtype() else c.cast(t, c.dtype()) for i, t in enumerate(c.inputs)))


@downgrade("Max Mean Min Sum", 8)
@downgrade(f"{BINARY_OPS} PRelu", 7)
def _old_broadcasting(c: Conversion) -> None:
    if len({c.shape(position) for position in range(len(c.inputs))}) > 1:
        is_suffix = c.old.op in BINARY_OPS.split() and c.shape()[len(c.shape()) - len(c.shape(1)) :] == c.shape(1)
        refuse_if(not is_suffix, "broadcasts its inputs")
        c.set(broadcast=1)


@downgrade("BatchNormalization Dropout Gemm", 7)
def _old_switches(c: Conversion) -> None:
    c.set(**{"broadcast" if c.old.op == "Gemm" else "is_test": 1})
