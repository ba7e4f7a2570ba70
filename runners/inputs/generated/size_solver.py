"""Adjust input sizes until they satisfy a model's constraints, and estimate what a run at those sizes costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import (
    Analysis,
    Dim,
    DimEvaluator,
    NotKnownError,
    multiply_adds,
    underlying_symbols,
)
from onnxchain.loaders.graph.ir import Tensor, op_traits
from onnxchain.runners.inputs.size_constraints import Constraint

Shapes = dict[str, tuple[int, ...]]
Axis = tuple[str, int]
"""An input's name and one of its axes."""

MAX_SIZE = 1 << 16
_MAX_MULTIPLY_ADDS = 1.2e11
"""The budget for one feed, which is a few seconds on a CPU. A measured time would give each run other feeds."""
_MAX_TENSOR_BYTES = 256 << 20
_MAX_OPAQUE_SIZE = 2048
"""The limit for a model whose cost is not known, since attention grows with the square of the length."""
_MAX_SECONDS = 4.0
_HIDDEN_SIZE = 5
"""The first value for a symbol that occurs only inside names, such as the `n` of `2*n`."""


class SizeSolver:
    """Finds input shapes, near some proposed ones, for which a model's constraints hold."""

    def __init__(self, analysis: Analysis, constraints: Sequence[Constraint], named: Sequence[Constraint]) -> None:
        """`named` are the constraints from dimension names, which may introduce symbols that are no input's size."""
        self._analysis, self._symbols = analysis, analysis.symbols
        self._axes: dict[Axis, Dim] = {
            (tensor.name, axis): dim
            for tensor in analysis.index.main.inputs
            for axis, dim in enumerate(analysis[tensor].shape or ())
            if not isinstance(dim, int) and not tensor.is_stored
        }
        in_names = underlying_symbols(self._symbols, *(constraint.right for constraint in named))
        self._hidden = sorted(in_names.difference(self._axes.values()), key=str)
        known = {*self._axes.values(), *self._hidden}
        involved = ((c, underlying_symbols(self._symbols, c.left, c.right)) for c in (*named, *constraints))
        large = DimEvaluator(self._symbols, dict.fromkeys(known, 1024))
        self._constraints = {
            constraint: symbols
            for constraint, symbols in involved
            if symbols <= known and not _broadcasts(constraint, large)
        }

    def solve(
        self,
        shapes: Shapes,
        fixed: Collection[Axis],
        *,
        built_in: bool = False,
        prefer: Axis | None = None,
        also: Constraint | None = None,
    ) -> Shapes:
        """Return shapes that satisfy as many constraints as possible, without changing the `fixed` axes.

        The axis `prefer` is changed only if no other will do. `also` is a further constraint, which comes first.
        """
        sizes = dict.fromkeys(self._hidden, _HIDDEN_SIZE) | self._sizes(shapes)
        constraints = {c: symbols for c, symbols in self._constraints.items() if built_in or c.kind != "built_in"}
        if also is not None and (involved := underlying_symbols(self._symbols, also.left, also.right)) <= sizes.keys():
            constraints = {also: involved} | constraints
        frozen = {self._axes[axis] for axis in fixed if axis in self._axes}
        # The inputs that come last, such as masks, usually follow the others.
        movable = sorted((s for s in reversed(sizes) if s not in frozen), key=lambda s: s == self._axes.get(prefer))  # type: ignore[arg-type]
        while (pinned := self._sweep(constraints, sizes, movable)) is not None:
            movable.remove(pinned)
        return {
            name: tuple(sizes[self._axes[name, i]] if (name, i) in self._axes else n for i, n in enumerate(shape))
            for name, shape in shapes.items()
        }

    def is_affordable(self, shapes: Shapes, seconds: float = 0.0) -> bool:
        """Return whether a run on these shapes is estimated to fit the budgets for time and memory.

        `seconds` is an estimate from measured runs. It counts only if the graph does not tell the cost, as in a speech
        model, where the sizes of most tensors depend on values.
        """
        sizes = self._sizes(shapes)
        evaluate, longest = DimEvaluator(self._symbols, sizes), max(sizes.values(), default=1)
        total, is_opaque = 0, False

        def shape(tensor: Tensor) -> tuple[int, ...]:
            if (dims := self._analysis[tensor].shape) is None:
                raise NotKnownError
            return tuple(int(evaluate(dim)) for dim in dims)

        for node in self._analysis.index.nodes():
            kind = op_traits.layer_kind(node.op_type)
            is_opaque |= kind == "attention"
            try:
                result = self._analysis[node.outputs[0]]
                size = dtypes.byte_size(result.dtype or TensorProto.FLOAT, shape(node.outputs[0]))
                if size > _MAX_TENSOR_BYTES and result.static_shape is None:
                    return False
                total += multiply_adds(node, shape)
            except (NotKnownError, IndexError, RecursionError):
                if kind in ("matrix", "conv") and len(node.inputs) > 1:
                    is_opaque = True
                    total += longest * math.prod(self._analysis[node.inputs[1]].static_shape or [0])
        return total <= _MAX_MULTIPLY_ADDS and not (
            is_opaque and (longest > _MAX_OPAQUE_SIZE or seconds > _MAX_SECONDS)
        )

    def _sizes(self, shapes: Shapes) -> dict[Dim, int]:
        return {dim: shapes[name][axis] for (name, axis), dim in self._axes.items()}

    def _sweep(
        self, constraints: Mapping[Constraint, set[Dim]], sizes: dict[Dim, int], movable: list[Dim]
    ) -> Dim | None:
        """Satisfy each constraint in turn, by changing `sizes`.

        If that was possible only by breaking an earlier constraint, stop and return the symbol that was changed. The
        next sweep has to leave it alone, and to satisfy the earlier constraint in another way.
        """
        held: list[Constraint] = []
        for constraint, involved in constraints.items():
            if not self._hold([constraint], sizes):
                groups = list(self._groups(constraint, [symbol for symbol in movable if symbol in involved]))
                for group in groups:
                    affected = [earlier for earlier in held if not constraints[earlier].isdisjoint(group)]
                    if self._move(group, [constraint, *affected], sizes):
                        break
                else:
                    if moved := next((g for g in groups if len(g) == 1 and self._move(g, [constraint], sizes)), None):
                        return moved[0]
                    continue
            held.append(constraint)
        return None

    def _groups(self, constraint: Constraint, symbols: list[Dim]) -> Iterator[list[Dim]]:
        """Yield the sets of symbols to try changing, the most natural first."""
        sides = constraint.left, constraint.right
        spatial = {dim for (name, axis), dim in self._axes.items() if axis >= 2}
        if not set(sides) & set(symbols) and len(together := [s for s in symbols if s in spatial]) > 1:
            yield together  # a number of patches is reached with a square image
        batch = {dim for (name, axis), dim in self._axes.items() if axis == 0}
        yield from ([symbol] for symbol in sorted(symbols, key=lambda s: (s in batch, s not in sides)))

    def _move(self, group: list[Dim], constraints: list[Constraint], sizes: dict[Dim, int]) -> bool:
        """Give some symbols one value for which the constraints hold. Return False if there is none."""
        values = np.arange(1, MAX_SIZE + 1)
        solutions = values[np.broadcast_to(self._hold(constraints, sizes | dict.fromkeys(group, values)), values.shape)]
        if not solutions.size:
            return False
        if solutions[0] > solutions[-1] / 2:  # a few sizes that a stride maps to one: 3000 and not 2999
            best = solutions[np.argmax(solutions & -solutions)]
        else:
            best = solutions[min(np.searchsorted(solutions, sizes[group[0]]), solutions.size - 1)]
        sizes.update(dict.fromkeys(group, int(best)))
        return True

    def _hold(self, constraints: list[Constraint], sizes: Mapping[Dim, Any]) -> Any:
        evaluate, holds = DimEvaluator(self._symbols, sizes), np.True_
        for constraint in constraints:
            with suppress(RecursionError, OverflowError), np.errstate(over="ignore"):
                left, right = evaluate(constraint.left), evaluate(constraint.right)
                holds = holds & (left <= right if constraint.kind in ("at_most", "positions") else left == right)
        return holds


def _broadcasts(constraint: Constraint, large: DimEvaluator) -> bool:
    """Return whether a side is 1 even for large inputs, as `min(n, 1)` is. It then fits any size of the other side."""
    with suppress(RecursionError, OverflowError):
        sides = (side for side in (constraint.left, constraint.right) if not isinstance(side, int))
        return constraint.kind == "equal" and any(large(side) == 1 for side in sides)
    return False
