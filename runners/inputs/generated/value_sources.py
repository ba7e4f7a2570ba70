"""Trace a tensor back to the input whose values it holds, so that a feed can put a chosen value there."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxchain.loaders.graph.analysis import Analysis, NodeContext, NotKnownError
from onnxchain.loaders.graph.ir import Tensor, op_traits
from onnxchain.runners.inputs.input_uses import FORWARDS_FIRST_INPUT

_KEEPS_COLUMNS = {"Abs", "Cast", "CastLike", "Identity", "Relu", "StringNormalizer", "ai.onnx.ml::Imputer"}
_REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin"}


@dataclass(frozen=True)
class ValueSource:
    """Where a tensor's values come from: they are `scale * x + offset`, for the values `x` of an input."""

    input: str = ""
    column: int | None = None
    """The index on the input's last axis. None stands for the whole input."""
    scale: float = 1.0
    offset: float = 0.0
    is_reduced: bool = False
    """Whether a maximum, minimum or mean lies on the way, so that all values of the input matter together."""

    def input_value(self, value: float) -> float:
        """Return what the input must hold for the traced tensor to hold `value`."""
        return (value - self.offset) / self.scale


def find_source(analysis: Analysis, tensor: Tensor, column: int | None = None) -> ValueSource | None:
    """Trace one column of a tensor, or all of it. Return None if it is computed in a way that cannot be inverted."""
    source = ValueSource(column=column)
    while tensor.producer is not None:
        try:
            position, source = _step_back(analysis.node_context(tensor.producer), analysis, source)
        except (NotKnownError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return None
        tensor = tensor.producer.inputs[position]
    is_fed = tensor.is_fed and not tensor.is_stored and tensor.scope.owner is None
    if not (is_fed and source.scale and np.isfinite([source.scale, source.offset]).all()):
        return None
    return replace(source, input=tensor.name, column=source.column if len(analysis[tensor].shape or ()) > 1 else None)


def _step_back(ctx: NodeContext, analysis: Analysis, source: ValueSource) -> tuple[int, ValueSource]:
    """Return the position of the node's input that the values come from, and how they relate to that input."""
    node, column = ctx.node, source.column

    def pick(values: object) -> float:
        flat = np.ravel(values)  # type: ignore[call-overload]
        return float(flat[0] if (flat == flat[0]).all() else flat[column])

    def affine(scale: float, offset: float) -> ValueSource:
        return replace(source, scale=source.scale * scale, offset=source.offset + source.scale * offset)

    if node.op in _KEEPS_COLUMNS:
        return 0, source
    if node.op in _REDUCTIONS:
        return 0, replace(source, column=None, is_reduced=True)
    if node.op == "Neg":
        return 0, affine(-1, 0)
    if node.op == "ai.onnx.ml::Scaler":
        scale = pick(node.attribute("scale"))
        return 0, affine(scale, -pick(node.attribute("offset")) * scale)
    if node.op in ("Add", "Sub", "Mul", "Div"):
        position = int(ctx.inputs[0].constant)
        if not ctx.inputs[1 - position].constant or (node.op, position) == ("Div", 1):
            raise NotKnownError
        number, sign = pick(analysis.value(node.inputs[1 - position])), 1 - 2 * position
        if node.op in ("Mul", "Div"):
            return position, affine(number if node.op == "Mul" else 1 / number, 0)
        return position, affine(1, number) if node.op == "Add" else affine(sign, -sign * number)
    if node.op == "Concat" and column is not None and _is_last_axis(ctx, node.attribute("axis", 1)):
        for position in range(len(node.inputs)):
            if column < (width := int(ctx.shape(position)[-1])):  # type: ignore[arg-type]
                return position, replace(source, column=column)
            column -= width
    is_gather = node.op == "Gather" and ctx.inputs[1].constant and _is_last_axis(ctx, node.attribute("axis", 0))
    if is_gather or node.op == "ai.onnx.ml::ArrayFeatureExtractor":
        indices = analysis.value(node.inputs[1]).ravel()
        return 0, replace(source, column=int(indices[column or 0]) if column is not None or indices.size == 1 else None)
    if node.op == "Slice" and column is not None:
        starts = ctx.ints(1, "starts")
        axes = ctx.ints(3, "axes") or range(len(starts))
        start = sum(first for first, axis in zip(starts, axes, strict=True) if _is_last_axis(ctx, axis))
        return 0, replace(source, column=column + start)
    if node.op in FORWARDS_FIRST_INPUT:
        before, after = ((info.shape or (None,))[-1] for info in (ctx.inputs[0], analysis[node.outputs[0]]))
        keeps_column = before == after and node.op in op_traits.RESHAPES
        return 0, replace(source, column=column if keeps_column else None)
    raise NotKnownError


def _is_last_axis(ctx: NodeContext, axis: int) -> bool:
    return axis == -1 or axis == len(ctx.shape(0)) - 1
