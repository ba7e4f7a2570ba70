"""Evaluate symbolic dimensions for concrete input sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols, symbol_named, symbols_in
from onnxchain.loaders.graph.analysis.tensor_info import NotKnownError

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "/": lambda a, b: np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1)),
    "%": lambda a, b: a % np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
    "size": lambda size: size,
    "broadcast": lambda *sizes: functools.reduce(np.maximum, sizes),
}


class DimEvaluator:
    """Computes dimensions from the values of the input symbols.

    A value may be an array, which evaluates many choices for that symbol at once.
    """

    def __init__(self, symbols: Symbols, values: Mapping[Dim, Any]) -> None:
        self._symbols = symbols
        self._values = dict(values)

    def __call__(self, dim: Dim) -> Any:
        """Return the value of a dimension. Raise `NotKnownError` if it does not follow from the input sizes."""
        if isinstance(dim, int):
            return dim
        terms = dim.terms.items()
        return sum(factor * math.prod(self._value(symbol_named(name)) for name in names) for names, factor in terms)

    def _value(self, symbol: Dim) -> Any:
        if symbol not in self._values:
            if (definition := _definition(self._symbols, symbol)) is None:
                raise NotKnownError
            operation, operands = definition
            self._values[symbol] = _OPERATIONS[operation](*map(self, operands))
        return self._values[symbol]


def underlying_symbols(symbols: Symbols, *dims: Dim) -> set[Dim]:
    """Return the symbols that some dimensions are computed from and that have no definition themselves."""
    pending = list({symbol for dim in dims for symbol in symbols_in(dim)})
    seen, found = set(pending), set()
    for symbol in pending:
        if (definition := _definition(symbols, symbol)) is None:
            found.add(symbol)
            continue
        new = {inner for operand in definition[1] for inner in symbols_in(operand)} - seen
        seen |= new
        pending += new
    return found


def _definition(symbols: Symbols, symbol: Dim) -> tuple[str, list[Dim]] | None:
    key = symbols.definition(symbol)
    if isinstance(key, frozenset):
        return "broadcast", list(key)
    if not isinstance(key, tuple) or not isinstance(key[0], str) or key[0] not in _OPERATIONS:
        return None
    return key[0], list(key[1] if isinstance(key[1], frozenset) else key[1:])
