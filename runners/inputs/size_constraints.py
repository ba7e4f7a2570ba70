"""The relations between input sizes that a model needs in order to run, read from its graph and its dimension names."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis, Dim, NotKnownError, Symbols, terms_of
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.runners.inputs.input_uses import FORWARDS_FIRST_INPUT, table_rows

_MIN_SLICED_TABLE = 64
"""A shorter constant that is sliced to a dynamic length may rely on Slice to clamp that length."""
_INCOMPLETE = (NotKnownError, ArithmeticError, IndexError, TypeError, ValueError)


@dataclass(frozen=True)
class Constraint:
    """A relation between two dimensions."""

    left: Dim
    right: Dim
    kind: Literal["equal", "at_most", "positions", "built_in"] = "equal"
    """`positions` is the `at_most` that a table of positions sets.

    `built_in` is an equality that a Reshape to a constant shape forces. That is a fault of the export more often
    than a property of the network, so it is satisfied only after the usual sizes have failed."""


def graph_constraints(analysis: Analysis, position_inputs: Collection[str]) -> list[Constraint]:
    """Return the constraints that the nodes impose, in topological order."""
    found: list[Constraint] = []
    for scope in analysis.index.main.walk():
        for node in scope.sorted_nodes():
            with suppress(*_INCOMPLETE):
                found += _table_limits(analysis, node, position_inputs)
            with suppress(*_INCOMPLETE):
                found += _equalities(analysis, node) if scope.owner is None else ()  # a subgraph may never run
    is_open = (c for c in found if c.left != c.right and not (isinstance(c.left, int) and isinstance(c.right, int)))
    return list(dict.fromkeys(is_open))


def name_constraints(analysis: Analysis) -> list[Constraint]:
    """Return a constraint for each input dimension whose name is an expression, such as `past + 1` or `2*n`."""
    found = []
    for port in analysis.index.main.input_ports:
        for name, dim in zip(protos.declared_shape(port.info) or (), analysis[port.tensor].shape or (), strict=False):
            if isinstance(name, str) and not name.isidentifier():
                with suppress(SyntaxError, RecursionError, *_INCOMPLETE):
                    value = _parse_size(ast.parse(name.strip(), mode="eval").body, analysis.symbols)
                    found += [] if isinstance(value, int) else [Constraint(dim, value)]
    return list(dict.fromkeys(found))


def position_limit(analysis: Analysis, position_inputs: Collection[str]) -> int | None:
    """Return the number of tokens that the model's smallest position table allows, or None if it has no such table."""
    limits = (c.right - c.left for c in graph_constraints(analysis, position_inputs) if c.kind == "positions")
    return min((rows for slack in limits if (rows := terms_of(slack).get((), 0)) > 0), default=None)


def size_thresholds(analysis: Analysis) -> list[tuple[Dim, int]]:
    """Return each (size, number) pair that the model compares, as in `if length > 100`."""
    found = []
    for node in analysis.index.nodes():
        if node.op in op_traits.COMPARISONS and len(node.inputs) == 2:
            operands = [analysis[tensor].elements or [] for tensor in node.inputs]
            for a, b in itertools.chain(zip(*operands, strict=False), zip(*operands[::-1], strict=False)):
                found += [(a, b)] if isinstance(b, int) and b > 1 and not isinstance(a, int) else []
    return list(dict.fromkeys(found))


def _equalities(analysis: Analysis, node: Node) -> Iterator[Constraint]:
    shapes = [analysis[tensor].shape or () for tensor in node.inputs]
    if node.op in op_traits.BROADCASTING or node.op == "PRelu":
        for first, second in itertools.combinations(shapes, 2):
            yield from (Constraint(a, b) for a, b in zip(first[::-1], second[::-1], strict=False) if 1 not in (a, b))
    elif node.op in ("MatMul", "MatMulInteger"):
        yield Constraint(shapes[0][-1], shapes[1][-min(2, len(shapes[1]))])
    elif node.op == "Gemm":
        yield Constraint(shapes[0][0 if node.attribute("transA") else 1], shapes[1][bool(node.attribute("transB"))])
    elif node.op in ("Conv", "ConvInteger"):
        yield Constraint(shapes[0][1], shapes[1][1] * node.attribute("group", 1))
        yield from _window_fits(node, shapes[0], shapes[1][2:])
    elif node.op in ("BatchNormalization", "InstanceNormalization", "ConvTranspose"):
        yield Constraint(shapes[0][1], shapes[1][0])
    elif node.op == "LayerNormalization" or node.op in ("GRU", "LSTM", "RNN"):
        yield Constraint(shapes[0][-1], shapes[1][-1])
    elif node.op == "Concat":
        axis = node.attribute("axis", 1) % len(shapes[0])
        for other in shapes[1:]:
            yield from (Constraint(a, b) for i, (a, b) in enumerate(zip(shapes[0], other, strict=False)) if i != axis)
    elif node.op in ("AveragePool", "LpPool", "MaxPool"):  # only ONNX Runtime lets a window overhang
        yield from _window_fits(node, shapes[0], node.attribute("kernel_shape"))
    elif node.op == "SpaceToDepth":
        yield from (_multiple(analysis.symbols, size, node.attribute("blocksize")) for size in shapes[0][2:])
    elif node.op == "Reshape" and shapes[0] and (target := analysis[node.outputs[0]].shape):
        size = math.prod(target)
        yield Constraint(math.prod(shapes[0]), size, "built_in" if isinstance(size, int) else "equal")


def _window_fits(node: Node, shape: Sequence[Dim], kernel: Sequence[Dim]) -> Iterator[Constraint]:
    pads, dilations = node.attribute("pads", [0] * 2 * len(kernel)), node.attribute("dilations", [1] * len(kernel))
    for axis, size in enumerate(kernel) if not node.attribute("auto_pad", "").startswith("SAME") else ():
        if (least := (size - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + len(kernel)]) != 1:
            yield Constraint(least, shape[2 + axis], "at_most")


def _multiple(symbols: Symbols, size: Dim, factor: int) -> Constraint:
    return Constraint(size, symbols.divide(size, factor) * factor)


def _table_limits(analysis: Analysis, node: Node, position_inputs: Collection[str]) -> Iterator[Constraint]:
    """Yield the limit that a table of positions puts on a length, if the node reads such a table."""
    if node.op == "Slice" and analysis[node.inputs[0]].constant:
        ctx = analysis.node_context(node)
        ends = ctx.dims(2, "ends")
        for axis, end in zip(ctx.ints(3, "axes") or range(len(ends)), ends, strict=True):
            if isinstance(rows := ctx.shape(0)[axis], int) and rows >= _MIN_SLICED_TABLE:
                yield Constraint(end, rows, "positions")
    elif node.op_type == "GroupQueryAttention" and node.attribute("do_rotary"):
        yield Constraint(analysis.node_context(node).shape(0)[1], analysis.node_context(node).shape(7)[0], "positions")
    elif node.op_type == "EmbedLayerNormalization":
        yield Constraint(analysis.node_context(node).shape(0)[1], analysis.node_context(node).shape(3)[0], "positions")
    elif len(node.inputs) > 1 and (count := table_rows(analysis, node, 1)):
        yield Constraint(_positions_end(analysis, node.inputs[1], position_inputs), count, "positions")


def _positions_end(analysis: Analysis, indices: Tensor, position_inputs: Collection[str]) -> Dim:
    """Return one more than the highest of some indices that count up. Raise `NotKnownError` for any other indices."""
    offset = 0
    while (node := indices.producer) is not None:
        ctx = analysis.node_context(node)
        if node.op == "Range" and ctx.ints(2) == [1]:
            return ctx.dims(1)[0] + offset
        if node.op == "CumSum":  # of a mask, as in RoBERTa
            return ctx.shape(0)[ctx.ints(1)[0]] + 1 + offset
        if node.op in ("Add", "Sub") and ctx.inputs[1].constant:
            offset += max(ctx.ints(1)) if node.op == "Add" else -min(ctx.ints(1))
        elif node.op not in FORWARDS_FIRST_INPUT and (node.op != "Mul" or ctx.inputs[1].constant):
            raise NotKnownError
        indices = node.inputs[0]
    if indices.name not in position_inputs:
        raise NotKnownError
    return (analysis[indices].shape or ())[-1] + offset


def _parse_size(tree: ast.expr, symbols: Symbols) -> Dim:
    match tree:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return symbols.derived(name, name)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv() as op):
            a, b = _parse_size(tree.left, symbols), _parse_size(tree.right, symbols)
            if isinstance(op, ast.Div | ast.FloorDiv):
                return symbols.divide(a, b)
            return a * b if isinstance(op, ast.Mult) else a + b if isinstance(op, ast.Add) else a - b
        case ast.Call(func=ast.Name(id="floor"), args=[argument]):
            return _parse_size(argument, symbols)
    raise NotKnownError
