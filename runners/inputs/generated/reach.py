"""What generated feeds have to reach, and what they may assume, going by the graphs of both sides."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

from onnx import TensorProto

from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import Tensor, op_traits, stored_value
from onnxchain.loaders.graph.protos import stated_length
from onnxchain.runners.inputs.input_uses import POSITION_NAME

_MIN_WINDOW, _MAX_WINDOW = 16, 1 << 20
"""The usual feeds are longer than a smaller window. A larger number is no position, but a guard against overflow."""
_WINDOW_ATTRIBUTES = ("local_window_size", "left_window_size", "right_window_size", "window", "sliding_window")
_NEED_TAIL_PADDING = ("GroupQueryAttention", "EmbedLayerNormalization", "SparseAttention", "PagedAttention")
_COMPARES = op_traits.ORDERINGS | {"Clip", "Max", "Min", "Mod"}
_COUNTS_ON = op_traits.SELECTIONS | {"Abs", "Add", "Cast", "Clip", "Max", "Min", "Neg", "ReduceMax", "Sub", "Where"}


@dataclass(frozen=True)
class Reach:
    """What one side, or several together, ask of generated feeds."""

    windows: tuple[int, ...] = ()
    """The positions or distances at which it starts to behave otherwise."""
    takes_any_padding: bool = True
    """False if an op reads the mask as a length, and so is not meant to take left padding or tokens in chunks."""
    longest: int = sys.maxsize
    """The most tokens that it says it takes."""

    def __or__(self, other: Reach) -> Reach:
        windows = tuple(sorted({*self.windows, *other.windows}))
        return Reach(windows, self.takes_any_padding and other.takes_any_padding, min(self.longest, other.longest))


def reach_of(graph: Graph) -> Reach:
    """Follow positions through a graph, and collect the numbers that they are compared with or shifted by."""
    positions = {tensor for tensor in graph.index.main.inputs if POSITION_NAME.search(tensor.name)}
    numbers, windows, takes_any_padding = list[int](), set[int](), True
    for node in graph.index.main.running_order():
        takes_any_padding &= node.op_type not in _NEED_TAIL_PADDING
        if op_traits.layer_kind(node.op_type) == "attention":
            windows |= {size for name in _WINDOW_ATTRIBUTES if 0 < (size := node.attribute(name, 0)) < _MAX_WINDOW}
        has_positions = not positions.isdisjoint(node.inputs)
        if node.op == "Trilu" or (has_positions and (node.op in _COMPARES or node.op in ("Add", "Sub"))):
            numbers += (number for tensor in node.inputs for number in _numbers(graph, tensor))
        if node.op in ("Range", "CumSum") or (has_positions and node.op in _COUNTS_ON):
            positions.update(filter(None, node.outputs))
    windows |= {abs(number) for number in numbers if _MIN_WINDOW <= abs(number) < _MAX_WINDOW}
    return Reach(tuple(sorted(windows)), takes_any_padding, stated_length(graph.header))


def _numbers(graph: Graph, tensor: Tensor) -> list[int]:
    """Return the value of a stored scalar, if the tensor is one."""
    while (node := tensor.producer) and node.op in (*op_traits.RESHAPES, "Cast", "Identity", "Neg"):
        tensor = node.inputs[0]
    stored = stored_value(tensor) if tensor else None
    if stored is None or math.prod(stored.dims) != 1 or stored.data_type == TensorProto.STRING:
        return []
    return [int(number)] if math.isfinite(number := float(graph.weights.read(stored).item())) else []
