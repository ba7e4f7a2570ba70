"""For each op, where its result has the batch, and what has to change for it to work at any batch size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import Dim, NotKnownError, Shape, divide_exactly, normal_axis
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits
from onnxchain.loaders.graph.passes.batching.batch_axes import Batch, BatchAxis, MixesSamplesError

Rule = Callable[[Batch, Node], BatchAxis | list[BatchAxis] | None]
"""Returns the batch axis of all of a node's outputs or of each, or None if they no longer depend on the batch."""
RULES: dict[str, Rule] = {}


def _for(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(" ".join(ops).split(), rule))
        return rule

    return register


def _data(batch: Batch, node: Node, across: Iterable[int] = ()) -> BatchAxis:
    """Return the batch axis of a node's first input, which must be its only one with a batch and not among `across`."""
    if any(tensor in batch.axes for tensor in node.inputs[1:]):
        raise MixesSamplesError("takes its weights, sizes or indices from the samples")
    place, rank = batch.axes[node.inputs[0]], len(batch.shape(node.inputs[0]))
    if place.axis in [normal_axis(axis, rank) for axis in across]:
        raise MixesSamplesError(f"works across axis {place.axis}, which holds the batch")
    return place


@_for(*op_traits.POINTWISE, "Dropout FastGelu QuickGelu")
def _pointwise(batch: Batch, node: Node) -> BatchAxis:
    return _data(batch, node)


@_for("CastLike")
def _cast_like(batch: Batch, node: Node) -> BatchAxis | None:
    return batch.axes.get(node.inputs[0])


@_for(*op_traits.BROADCASTING, "PRelu")
def _broadcasting(batch: Batch, node: Node) -> BatchAxis:
    return batch.common(node, range(len(node.inputs)), len(batch.shape(node.outputs[0])), broadcasts=True)


@_for("AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool LRN")
@_for("GlobalMaxPool GroupNormalization InstanceNormalization LpPool MaxPool QLinearConv SpaceToDepth")
def _batch_first(batch: Batch, node: Node) -> BatchAxis:
    if any(node.outputs[1:]):
        raise MixesSamplesError("has an output that counts across the batch")
    return _data(batch, node, range(1, len(batch.shape(node.inputs[0]))))


@_for("Attention GridSample MultiHeadAttention RotaryEmbedding")
def _all_batch_first(batch: Batch, node: Node) -> BatchAxis:
    rank = len(batch.shape(node.inputs[0]))
    own = [(i, t) for i, t in enumerate(node.inputs) if t]
    if any(batch.axes[t] != BatchAxis(0) for _, t in own if t in batch.axes) or node.inputs[0] not in batch.axes:
        raise MixesSamplesError("does not get the batch on its first axis")
    for i, tensor in own:
        if (node.op, i) == ("Attention", 3) and (missing := 4 - len(batch.shape(tensor))):
            # This mask is broadcast from the right, so its first axis would stand for the heads or the queries.
            if tensor in batch.axes and (batch.size > 1 or batch.shape(tensor)[0] != 1):
                raise MixesSamplesError("has the batch of its mask on another axis")
            if tensor in batch.axes:
                edits.set_input(node, i, batch.new.op("Unsqueeze", tensor, axes=list(range(1, 1 + missing))))
            continue
        is_by_sample = len(batch.shape(tensor)) >= min(rank, 3) or batch.analysis[tensor].dtype == TensorProto.INT64
        if tensor not in batch.axes and is_by_sample:
            edits.set_input(node, i, batch.for_each_sample(tensor, BatchAxis(0), False))
    return BatchAxis(0)


@_for("DequantizeLinear QuantizeLinear")
def _quantizing(batch: Batch, node: Node) -> BatchAxis:
    return _data(batch, node, [node.attribute("axis", 1)] if math.prod(batch.shape(node.inputs[1])) != 1 else [])


@_for("DynamicQuantizeLinear")
def _dynamic_quantizing(batch: Batch, node: Node) -> list[BatchAxis]:
    """The samples share a scale, which changes only their rounding."""
    return [_data(batch, node)]


@_for("CumSum Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization SimplifiedLayerNormalization")
@_for("Softmax Split TopK Trilu")
def _along_an_axis(batch: Batch, node: Node) -> BatchAxis:
    ctx = batch.analysis.node_context(node)
    is_old_softmax = node.op.endswith("max") and ctx.opset < 13
    default = 1 if is_old_softmax else {"Split": 0, "Trilu": -2}.get(node.op, -1)
    axis = node.attribute("axis", default)
    axis = normal_axis(ctx.ints(1)[0] if node.op == "CumSum" else axis, len(ctx.shape(0)))
    goes_on = is_old_softmax or node.op == "Trilu" or node.op.endswith(("LayerNormalization", "RMSNormalization"))
    return _data(batch, node, range(axis, len(ctx.shape(0))) if goes_on else [axis])


@_for(*op_traits.REDUCTIONS, "ArgMax ArgMin")
def _reduction(batch: Batch, node: Node) -> BatchAxis:
    ctx = batch.analysis.node_context(node)
    rank = len(ctx.shape(0))
    axes = [node.attribute("axis", 0)] if node.op.startswith("Arg") else ctx.ints(1, "axes")
    axes = axes or ([] if node.attribute("noop_with_empty_axes") else list(range(rank)))
    place = _data(batch, node, axes)
    dropped = 0 if node.attribute("keepdims", 1) else len({axis % rank for axis in axes if axis % rank < place.axis})
    return BatchAxis(place.axis - dropped, place.outer)


@_for("Slice")
def _slice(batch: Batch, node: Node) -> BatchAxis:
    ctx = batch.analysis.node_context(node)
    axes = [normal_axis(axis, len(ctx.shape(0))) for axis in ctx.ints(3, "axes") or range(len(ctx.dims(1, "starts")))]
    place = _data(batch, node)
    if place.axis in axes:
        position = axes.index(place.axis)
        is_forward = not ctx.has(4) or ctx.ints(4)[position] == 1
        if is_forward and batch.shape(node.outputs[0])[place.axis] == ctx.shape(0)[place.axis]:
            new, dtype = batch.new, dtypes.to_numpy(ctx.inputs[1].dtype)
            others = new.constant([i != position for i in range(len(axes))], bool)
            for i, value in (1, 0), (2, np.iinfo(dtype).max):
                edits.set_input(node, i, new.op("Where", others, node.inputs[i], new.constant(value, dtype)))
            return place
    return _data(batch, node, axes)


@_for("Pad")
def _pad(batch: Batch, node: Node) -> BatchAxis:
    ctx = batch.analysis.node_context(node)
    pads, axes = ctx.dims(1, "pads"), ctx.ints(3) or range(len(ctx.shape(0)))
    return _data(batch, node, [axis for i, axis in enumerate(axes) if (pads[i], pads[i + len(axes)]) != (0, 0)])


@_for("Tile")
def _tile(batch: Batch, node: Node) -> BatchAxis:
    return _data(batch, node, [axis for axis, n in enumerate(batch.analysis.node_context(node).dims(1)) if n != 1])


@_for("Resize")
def _resize(batch: Batch, node: Node) -> BatchAxis:
    before, after = batch.shape(node.inputs[0]), batch.shape(node.outputs[0])
    place = _data(batch, node, [axis for axis in range(len(before)) if before[axis] != after[axis]])
    axes = [normal_axis(axis, len(before)) for axis in node.attribute("axes", range(len(before)))]
    if len(node.inputs) > 3 and node.inputs[3] and batch.shape(node.inputs[3]) != (0,) and place.axis in axes:
        edits.set_input(node, 3, batch.rescaled(node.inputs[3], len(axes), axes.index(place.axis)))
    return place


@_for("Transpose")
def _transpose(batch: Batch, node: Node) -> BatchAxis:
    place = _data(batch, node)
    order = node.attribute("perm") or range(len(batch.shape(node.inputs[0])))[::-1]
    return BatchAxis(order.index(place.axis), place.outer)


@_for("Concat")
def _concat(batch: Batch, node: Node) -> BatchAxis:
    rank = len(batch.shape(node.outputs[0]))
    if any(t in batch.axes and batch.axes[t].axis == node.attribute("axis") % rank for t in node.inputs):
        raise MixesSamplesError("joins tensors along the axis that holds the batch")
    return batch.common(node, range(len(node.inputs)), rank, broadcasts=False)


@_for("GatherElements ScatterElements")
def _by_element(batch: Batch, node: Node) -> BatchAxis:
    rank = len(batch.shape(node.outputs[0]))
    place = batch.common(node, range(len(node.inputs)), rank, broadcasts=False)
    if place.axis == node.attribute("axis", 0) % rank:
        raise MixesSamplesError("indexes the axis that holds the batch")
    return place


@_for("Gather")
def _gather(batch: Batch, node: Node) -> BatchAxis:
    data, indices = node.inputs
    shape, picked = batch.shape(data), batch.shape(indices)
    axis = normal_axis(node.attribute("axis", 0), len(shape))
    if data not in batch.axes:
        return BatchAxis(batch.axes[indices].axis + axis, batch.axes[indices].outer)
    place = _data(batch, node)
    if place.axis != axis:
        return BatchAxis(place.axis + len(picked) - 1 if axis < place.axis else place.axis, place.outer)
    # At a batch of 1, an index into a flattened tensor stays within its sample. PyTorch's masks are built that way.
    if batch.size > 1 or (axis, place.outer) != (0, 1) or shape[0] == 1 or not picked:
        raise MixesSamplesError("picks from the axis that holds the batch")
    new, result = batch.new, node.outputs[0]
    rest = new.op("Slice", new.op("Shape", data), starts=[1], ends=[len(shape)])
    rows = new.op("Gather", new.op("Reshape", data, new.joined(batch.count, -1, rest)), indices, axis=1)
    sizes = new.op("Slice", new.op("Shape", rows), starts=[2], ends=[len(batch.shape(result)) + 1])
    new.replace(node, new.op("Reshape", rows, new.joined(-1, sizes)))
    return BatchAxis(0)


@_for("GatherND")
def _gather_nd(batch: Batch, node: Node) -> BatchAxis:
    """At a batch of 1, constant indices that start with the sample pick the same places from each."""
    data, indices = node.inputs
    place, shape = _data(batch, node), batch.shape(node.outputs[0])
    is_by_sample = batch.shape(data)[0] == 1 and shape[:1] == (1,) and len(batch.shape(indices)) > 1
    if place != BatchAxis(0) or not is_by_sample or batch.shape(indices)[-1] == 1 or node.attribute("batch_dims"):
        raise MixesSamplesError("picks from the axis that holds the batch")
    new, rank = batch.new, len(batch.shape(indices))
    within = new.op("Slice", indices, starts=[1], ends=[len(batch.shape(data))], axes=[rank - 1])
    edits.set_input(node, 1, new.op("Expand", within, batch.factors(rank, 0)))
    node.attrs["batch_dims"] = 1
    return place


@_for("Gemm")
def _gemm(batch: Batch, node: Node) -> BatchAxis:
    flipped = node.attribute("transA", 0)
    if node.inputs[1] in batch.axes or node.inputs[0] not in batch.axes or batch.axes[node.inputs[0]].axis != flipped:
        raise MixesSamplesError("multiplies across the batch")
    if len(node.inputs) > 2 and not flipped and (node.inputs[2] in batch.axes or len(batch.shape(node.inputs[2])) == 2):
        batch.common(node, range(0, 3, 2), 2, broadcasts=True)
    return BatchAxis(0, batch.axes[node.inputs[0]].outer)


@_for("MatMul MatMulInteger MatMulNBits")
def _matmul(batch: Batch, node: Node) -> BatchAxis:
    a, b = node.inputs[:2]
    ranks = len(batch.shape(a)), 2 if node.op_type == "MatMulNBits" else len(batch.shape(b))
    ends = [batch.axes[t].axis - rank if t in batch.axes else None for t, rank in zip((a, b), ranks, strict=True)]
    rank = len(batch.shape(node.outputs[0]))
    if ends[0] == -1 or ends[1] == -min(ranks[1], 2) or (None not in ends and max(ends) > -3):  # type: ignore[type-var, operator]
        raise MixesSamplesError("multiplies across the batch")
    if ends[0] == -2 or ends[1] == -1 or min(ranks) == 1 or node.op_type == "MatMulNBits":
        own, other = (0, 1) if ends[0] else (1, 0)
        end = ends[own] or 0
        return BatchAxis(rank + end + (ranks[other] == 1 and end < -1), batch.axes[node.inputs[own]].outer)
    return batch.common(node, range(2), rank, broadcasts=True)


@_for("GRU LSTM RNN")
def _recurrent(batch: Batch, node: Node) -> list[BatchAxis]:
    place = batch.axes.get(node.inputs[0])
    if place is None or place.axis != 1 or node.attribute("layout") or any(t in batch.axes for t in node.inputs[1:4]):
        raise MixesSamplesError("does not get the batch on its second axis")
    for i, tensor in list(enumerate(node.inputs))[4:7]:
        wanted = BatchAxis(int(i > 4), place.outer)
        if tensor and tensor not in batch.axes:
            edits.set_input(node, i, batch.for_each_sample(tensor, wanted, False))
        elif tensor and batch.axes[tensor] != wanted:
            raise MixesSamplesError(f"has the batch on another axis of {tensor.name!r}")
    return [BatchAxis(2, place.outer), place, place]


@_for("Shape Size")
def _measure(batch: Batch, node: Node) -> None:
    """Give the sizes for the original batch, so that all that is computed from them stays the same."""
    place, result = batch.axes[node.inputs[0]], node.outputs[0]
    axes = range(len(batch.shape(node.inputs[0])))[node.attribute("start", 0) : node.attribute("end")]
    if place.axis in axes:
        edits.set_output(node, 0, edits.new_tensor(node.scope, result.name))
        rank, axis = (len(axes), axes.index(place.axis)) if node.op == "Shape" else (1, 0)
        sizes = batch.rescaled(node.outputs[0], rank, axis, undo=True)
        edits.alias(result, sizes if node.op == "Shape" else batch.new.op("Squeeze", sizes, axes=[0]), keep_name=True)


@_for("Expand")
def _expand(batch: Batch, node: Node) -> BatchAxis:
    before, after, place = batch.shape(node.inputs[0]), batch.shape(node.outputs[0]), _data(batch, node)
    end, count = place.axis - len(before), batch.shape(node.inputs[1])[0]
    if before[end] == 1 != after[end] or not isinstance(count, int):
        raise MixesSamplesError("repeats each sample along the axis that holds the batch")
    if count >= -end:
        limits = batch.new.constant([i != count + end for i in range(count)], bool)
        edits.set_input(node, 1, batch.new.op("Where", limits, node.inputs[1], batch.new.constant(1)))
    return BatchAxis(len(after) + end, place.outer)


@_for(*op_traits.RESHAPES)
def _reshape(batch: Batch, node: Node) -> BatchAxis:
    x, place, new = node.inputs[0], _data(batch, node), batch.new
    before, after = batch.shape(x), batch.shape(node.outputs[0])
    if 0 in after:
        raise MixesSamplesError("makes an empty tensor")
    moved = _place_in(after, math.prod(before[: place.axis]) * place.outer, batch.size)
    is_same = (after[moved.axis], moved.outer) == (before[place.axis], place.outer)
    if node.op == "Flatten" and moved.axis == (place.axis >= len(before[: node.attribute("axis", 1)])):
        return moved
    if node.op in ("Squeeze", "Unsqueeze") and (axes := batch.analysis.node_context(node).ints(1, "axes")):
        longer = max(len(before), len(after))
        kept = [axis for axis in range(longer) if axis not in [normal_axis(each, longer) for each in axes]]
        pair = (moved.axis, place.axis) if node.op == "Squeeze" else (place.axis, moved.axis)
        if is_same and kept[pair[0]] == pair[1]:
            return moved
    target: list[Tensor | int] = []
    for axis, size in enumerate(after):
        if axis == moved.axis or isinstance(size, int):
            target.append(-1 if axis == moved.axis else size)  # type: ignore[arg-type]
        elif size in before and before.index(size) != place.axis:
            is_copied = before.index(size) == axis and size in batch.analysis.free_sizes
            target.append(0 if is_copied else new.size(x, before.index(size)))
        elif node.op == "Reshape" and batch.analysis.node_context(node).dims(1)[axis] not in (0, -1):
            target.append(new.op("Gather", node.inputs[1], new.constant([axis])))
        elif isinstance(own := after[moved.axis], int) and target.count(-1) == (axis > moved.axis):
            target.append(-1)
            per_batch = new.op("Mul", batch.count, new.constant([own // batch.size]))
        else:
            raise NotKnownError
    if target.count(-1) > 1:
        target[moved.axis] = per_batch
    new.replace(node, new.op("Reshape", x, new.joined(*target)))
    return moved


def _place_in(shape: Shape, outer: Dim, size: int) -> BatchAxis:
    """Return the axis of a shape in which the batch lies, if `outer` elements come before it in row-major order."""
    for axis, length in enumerate(shape):
        within = divide_exactly(outer, math.prod(shape[:axis]))
        rest = None if within is None else divide_exactly(length, within * size)
        # At a batch of 1, the place between two axes counts as the start of the second.
        is_at_end = size == 1 and rest == 1 and within != 1 and axis + 1 < len(shape)
        if within is not None and rest is not None and not is_at_end:
            return BatchAxis(axis, within)
    raise MixesSamplesError(f"reshapes to {list(shape)}, where no axis holds the whole batch")
