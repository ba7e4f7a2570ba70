"""Nodes that need no arithmetic on integers: their result is the integers of their input, read in another way.

A product with a number has another scale, and a sum another zero point. A HardSigmoid is both, after a Clip of the
integers. A Resize to the nearest value picks some of them. The float node stays for readers that are not quantized.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder

Range: TypeAlias = tuple[float, float]
_STEPS = 255
_LEAST_RAMP_STEPS = 4
"""With fewer steps on each half of a HardSigmoid's ramp, making their number whole would waste much of the range."""
_WHOLE = 1e-3
"""A number of steps that is this near to an integer is one, but for the rounding of a float32 scale."""


@dataclass(frozen=True)
class Encoding:
    """Integers stand for `(integer - zero) * scale + offset`. A DequantizeLinear leaves the offset out."""

    scale: np.float32
    zero: Array
    offset: float = 0.0


@dataclass(frozen=True)
class View:
    op: str
    source: str
    """The name of the tensor whose integers are read."""
    number: float = 1.0
    """The factor of a Mul, the term of an Add, or half the width of a HardSigmoid's ramp."""

    def encoding(self, source: Encoding) -> Encoding | None:
        """Return how the integers are to be read, or None if no zero point fits."""
        if source.offset:
            return None
        if self.op in ("Mul", "Resize"):
            return replace(source, scale=np.float32(source.scale * self.number))
        codes, steps = np.iinfo(source.zero.dtype), self.number / float(source.scale)
        if not codes.min <= (zero := int(source.zero) - round(steps)) <= codes.max:
            return None
        point, rest = np.array(zero, codes.dtype), steps - round(steps)
        if self.op == "Add":
            return Encoding(source.scale, point, rest * float(source.scale))
        return Encoding(np.float32(0.5 / steps), point) if abs(rest) < _WHOLE < steps else None

    def integers(self, new: NodeBuilder, node: Node, source: Tensor, own: Encoding) -> Tensor:
        """Return the integers of a node's result, from those of its input."""
        if self.op == "HardSigmoid":
            top = min(int(own.zero) + round(1 / float(own.scale)), np.iinfo(own.zero.dtype).max)
            return new.op("Clip", source, *(new.constant(limit, own.zero.dtype) for limit in (own.zero, top)))
        return _resized(new, node, source) if self.op == "Resize" else source


def find_views(analysis: Analysis) -> dict[str, View]:
    """Return the views of a graph by the name of their result, in running order."""
    nodes = (node for node in analysis.index.main.running_order() if node.op in ("Add", "HardSigmoid", "Mul", "Resize"))
    floats = (node for node in nodes if analysis[node.outputs[0]].dtype == TensorProto.FLOAT)
    return {node.outputs[0].name: view for node in floats if (view := _as_view(analysis, node))}


def _as_view(analysis: Analysis, node: Node) -> View | None:
    source, result = node.inputs[0], node.outputs[0]
    if node.op == "HardSigmoid":
        alpha = node.attribute("alpha", 0.2)
        return View(node.op, source.name, 0.5 / alpha) if alpha > 0 and node.attribute("beta", 0.5) == 0.5 else None
    if node.op == "Resize":
        before, after = analysis[source].shape or (), analysis[result].shape or ()
        is_plain = (
            node.attribute("mode", "nearest") == "nearest"
            and node.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
            and node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
            and node.attribute("axes") is None
        )
        return View(node.op, source.name) if is_plain and len(before) == 4 and before[:2] == after[:2] else None
    source, other = node.inputs[::-1] if stored_value(source) is not None else node.inputs
    if (stored := stored_value(other)) is None or list(stored.dims) not in ([], [1]):
        return None
    number = float(analysis.value(other).item())
    # A zero point is whole, and the rest of a term has to go into a bias.
    fits = number > 0 if node.op == "Mul" else all(has_stored_bias(reader) for reader in result.readers)
    return View(node.op, source.name, number) if fits and math.isfinite(number) else None


def has_stored_bias(node: Node) -> bool:
    """Return whether a node is a Conv whose bias, if it has one, can be changed."""
    return node.op == "Conv" and all(stored_value(tensor) is not None for tensor in node.inputs[2:] if tensor)


def fit_ranges(ranges: dict[str, Range], views: dict[str, View]) -> None:
    """Widen the ranges of the tensors that have views, so that each view gets a zero point."""
    zeros: dict[str, float] = {}
    for name, view in reversed(views.items()):
        if view.op != "Resize":
            zero = zeros.get(name, 0.0) / view.number if view.op == "Mul" else -view.number
            zeros[view.source] = zero
            if view.source in ranges:
                low, high = ranges[view.source]
                if low - (high - low) <= zero <= high + (high - low):  # otherwise floats lose less
                    ranges[view.source] = min(low, zero), max(high, zero)
    for view in (view for view in views.values() if view.op == "HardSigmoid" and view.source in ranges):
        low, high = ranges[view.source]
        if (steps := int(view.number * _STEPS / max(high - low, view.number))) >= _LEAST_RAMP_STEPS:
            scale = view.number / steps
            low = round(low / scale) * scale
            ranges[view.source] = low, low + _STEPS * scale


def _resized(new: NodeBuilder, node: Node, codes: Tensor) -> Tensor:
    """Gather rows and columns with the channels last, as the integers are between convolutions.

    ONNX Runtime's Resize takes over ten times as long there. Resizing the numbers of the rows says which to take.
    """
    codes = new.op("Transpose", codes, perm=[0, 2, 3, 1])
    has_sizes = len(node.inputs) > 3 and bool(node.inputs[3])
    for axis in 2, 1:
        places = new.op("Cast", new.count_up(new.size(codes, axis)), to=TensorProto.FLOAT)
        wanted = new.op("Gather", node.inputs[3 if has_sizes else 2], new.constant([axis + 1]))
        places = new.op("Resize", places, None, *((None, wanted) if has_sizes else (wanted,)), **node.attrs)
        codes = new.op("Gather", codes, new.op("Cast", places, to=TensorProto.INT64), axis=axis)
    return new.op("Transpose", codes, perm=[0, 3, 1, 2])
