"""Nodes that need no arithmetic on integers: their result is the integers of their input, read in another way.

A product with a number has another scale, and a sum another zero point. A HardSigmoid is both, after a Clip of the
integers. A Resize to the nearest value repeats them. The float node stays for readers that are not quantized.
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
_FROM_THE_CORNER = "asymmetric", "floor"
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
    repeats: tuple[int, int] = (1, 1)
    """How often a Resize repeats each row and each column."""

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

    def integers(self, new: NodeBuilder, source: Tensor, own: Encoding) -> Tensor:
        """Return the integers of the result, from those of the source."""
        if self.op == "HardSigmoid":
            top = min(int(own.zero) + round(1 / float(own.scale)), np.iinfo(own.zero.dtype).max)
            return new.op("Clip", source, *(new.constant(limit, own.zero.dtype) for limit in (own.zero, top)))
        return _repeated(new, source, *self.repeats) if self.op == "Resize" else source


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
        repeats = _repeats(analysis, node)
        return repeats and View(node.op, source.name, repeats=repeats)
    source, other = node.inputs[::-1] if stored_value(source) is not None else node.inputs
    if (stored := stored_value(other)) is None or list(stored.dims) not in ([], [1]):
        return None
    number = float(analysis.value(other).item())
    # A zero point is whole, and the rest of a term has to go into a bias.
    fits = number > 0 if node.op == "Mul" else all(has_stored_bias(reader) for reader in result.readers)
    return View(node.op, source.name, number) if fits and math.isfinite(number) else None


def _repeats(analysis: Analysis, node: Node) -> tuple[int, int] | None:
    """Return how often a Resize repeats each row and column, if that is all it does."""
    transform = node.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = node.attribute("nearest_mode", "round_prefer_floor")
    is_centred = transform in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    if node.attribute("mode", "nearest") != "nearest" or not (is_centred or (transform, rounding) == _FROM_THE_CORNER):
        return None
    before, after = analysis[node.inputs[0]].shape or (), analysis[node.outputs[0]].shape or ()
    if len(node.inputs) == 3 and (given := analysis[node.inputs[2]].value) is not None and not node.attribute("axes"):
        scales = given.tolist()
    else:
        sizes = zip(before, after, strict=False)
        scales = [1 if a == b else b / a if isinstance(a, int) and isinstance(b, int) and a else 0 for a, b in sizes]
    is_whole = len(scales) == 4 and scales[:2] == [1, 1] and all(scale >= 1 and scale % 1 == 0 for scale in scales)
    is_stretched = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    return (int(scales[2]), int(scales[3])) if is_whole and is_stretched else None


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


def _repeated(new: NodeBuilder, codes: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat each pixel with the channels last, as the integers are between convolutions.

    ONNX Runtime's Resize takes ten times as long there.
    """
    codes = new.op("Transpose", codes, perm=[0, 2, 3, 1])
    shape = new.op("Mul", new.op("Shape", codes), new.constant([1, rows, columns, 1]))
    codes = new.op("Reshape", new.op("Tile", codes, new.constant([1, 1, rows, columns])), shape)
    return new.op("Transpose", codes, perm=[0, 3, 1, 2])
