"""The parts of a norm or a division that need the range of float32, whatever the data is."""

from __future__ import annotations

from collections.abc import Callable

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.loaders.graph.passes.fp16.weight_conversion import FP16_MIN_ACCURATE

_ARITHMETIC = op_traits.SELECTIONS | op_traits.REDUCTIONS | {"Abs", "Add", "Cast", "Clip", "Div", "Max", "Mul", "Neg"}
_ON_THE_WAY = _ARITHMETIC | {"Concat", "CumSum", "Min", "Pow", "Sqrt", "Sum", "Where"}
_SUMS = op_traits.REDUCTIONS | {"AveragePool", "GlobalAveragePool"}
_GUARDS = ("Add", "Clip", "Max", "Sum")
_MAX_EPSILON = 1e-2
_MAX_PATH = 64
"""A longer search has left the formula, and follows the data through the model."""


def sums_of_squares(analysis: Analysis, order: list[Node]) -> set[Node]:
    """Return the nodes from each square, through its sum, up to the root or the division that it ends in."""

    def is_end(node: Node, tensor: Tensor) -> bool:
        is_root = node.op == "Sqrt" or (node.op == "Pow" and _number(analysis, node.inputs[1]) < 1)
        return is_root or _is_singular(analysis, node, tensor)

    found: set[Node] = set()
    for node in order:
        is_square = (node.op == "Mul" and node.inputs[0] is node.inputs[1]) or (
            node.op == "Pow" and _number(analysis, node.inputs[1]) == 2
        )
        if is_square or node.op == "ReduceSumSquare":
            path = _path(node, is_end)
            found.update(path if any(each.op in _SUMS for each in path) else ())
    return found


def guarded_divisions(analysis: Analysis, order: list[Node]) -> set[Node]:
    """Return the nodes from each epsilon to the division that it guards, if it gets too small for float16 there."""
    found: set[Node] = set()
    for node in (node for node in order if node.op in _GUARDS):
        numbers = (abs(_number(analysis, tensor)) for tensor in node.inputs if tensor)
        if least := min((number for number in numbers if 0 < number < _MAX_EPSILON), default=0):
            path = _path(node, lambda reader, tensor: _is_singular(analysis, reader, tensor))
            sizes = {node.outputs[0]: least}
            for later in path[1:-1]:
                sizes[later.outputs[0]] = _least_size(analysis, later, sizes)
            found.update(path if min(sizes.values()) < FP16_MIN_ACCURATE else ())
    return found


def _least_size(analysis: Analysis, node: Node, sizes: dict[Tensor, float]) -> float:
    """Return how small a node's result gets where only the epsilon is left."""
    own = [sizes[tensor] for tensor in node.inputs if tensor in sizes] or [1.0]
    number = abs(max((_number(analysis, t) for t in node.inputs if t and t not in sizes), key=abs, default=0))
    if node.op == "Mul":
        return own[0] * (own[1] if own[1:] else number or _MAX_EPSILON)
    if node.op == "Pow":
        return float(min(own[0], 1) ** (number or 1))
    return own[0] / (number or 1) if node.op == "Div" else min(own)


def _path(start: Node, is_end: Callable[[Node, Tensor], bool]) -> list[Node]:
    """Return the nodes on the ways from `start` through plain arithmetic to an end, nearest first. It may be none."""
    before: dict[Node, list[Node]] = {start: []}
    pending, ends = [start], list[Node]()
    for node in pending:
        for reader in node.outputs[0].readers if len(before) < _MAX_PATH else ():
            if is_end(reader, node.outputs[0]):
                ends.append(reader)
            elif reader.op not in _ON_THE_WAY:
                continue
            elif reader not in before:
                pending.append(reader)
            before.setdefault(reader, []).append(node)
    used = set(ends)
    for node in ends:
        ends += (earlier for earlier in before[node] if earlier not in used)
        used.update(before[node])
    return [node for node in before if node in used]


def _is_singular(analysis: Analysis, node: Node, tensor: Tensor) -> bool:
    """Return whether a node's result is not finite where one of its inputs is zero."""
    if node.op in ("Div", "Pow"):
        return node.inputs[1] is tensor if node.op == "Div" else _number(analysis, node.inputs[1]) < 0
    return node.op in ("Log", "Reciprocal")


def _number(analysis: Analysis, tensor: Tensor) -> float:
    """Return the value of a constant with one element, or 0 for any other tensor."""
    value = analysis[tensor].scalar
    return 0.0 if value is None else float(value)
