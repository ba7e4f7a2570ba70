"""Symbolic dimensions: arithmetic on sizes that are not known until the model runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
_MAX_TERMS = 32


class TooComplexError(ArithmeticError):
    """An expression has too many terms, or too high a degree, to be useful."""


class Expression:
    """A polynomial in symbols with integer coefficients. Two compare equal only if they are equal for every input."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        def term(symbols: Monomial, factor: int) -> str:
            return "*".join(symbols if factor == 1 and symbols else (str(factor), *symbols))

        return " + ".join(itertools.starmap(term, sorted(self.terms.items(), reverse=True))).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms.items(), terms_of(other).items())
        return _collect((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Dim, ...]


def terms_of(dim: Dim) -> dict[Monomial, int]:
    """Return a dimension's polynomial terms: each tuple of multiplied symbol names, with its coefficient."""
    return dim.terms if isinstance(dim, Expression) else {(): dim}


def symbol_named(name: str) -> Expression:
    return Expression({(name,): 1})


def symbols_in(dim: Dim) -> set[Dim]:
    return {symbol_named(name) for names in terms_of(dim) for name in names}


def contradicts(declared: int | str | None, inferred: Dim, free: set[Dim]) -> bool:
    """Whether a declared number differs from the inferred one, or fixes a size that depends on a `free` symbol."""
    if not isinstance(declared, int):
        return False
    return declared != inferred if isinstance(inferred, int) else not free.isdisjoint(symbols_in(inferred))


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the quotient if the division leaves no remainder for any values of the symbols, and otherwise None."""
    if divisor == 0:
        return None
    # Long division, by the term of the highest degree.
    lead, lead_factor = max(terms_of(divisor).items(), key=_degree)
    quotient: Dim = 0
    while dividend != 0:
        symbols, factor = max(terms_of(dividend).items(), key=_degree)
        if factor % lead_factor or any(symbols.count(symbol) < lead.count(symbol) for symbol in lead):
            return None
        rest = list(symbols)
        for symbol in lead:
            rest.remove(symbol)
        step = _collect([(tuple(rest), factor // lead_factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """Sum like terms. The result is a plain int if no symbol remains."""
    total: dict[Monomial, int] = {}
    for symbols, factor in terms:
        total[symbols] = total.get(symbols, 0) + factor
    total = {symbols: factor for symbols, factor in total.items() if factor}
    if len(total) > _MAX_TERMS or any(len(symbols) > _MAX_TERMS for symbols in total):
        raise TooComplexError
    return Expression(total) if any(total) else total.get((), 0)


class Symbols:
    """The symbol table of one analysis, with the operations that may need a new symbol, such as `min` and division."""

    def __init__(self, reserved: Collection[str] = ()) -> None:
        """Generated names avoid the `reserved` names. A symbol gets one only if it is requested as its `stem`."""
        self._reserved = reserved
        self.revision = 0
        """Grows whenever the table learns something. While it stands, equal questions get equal answers."""
        self._serial = itertools.count()
        self._caps: dict[Dim, Dim] = {}
        self._names: set[str] = set()
        self._anonymous: set[str] = set()
        self._signed: set[str] = set()
        self._inputs: set[Dim] = set()
        self._sizes: set[Dim] = set()
        self._derived: dict[Hashable, Expression] = {}
        self._definitions: dict[Dim, Hashable] = {}

    def fresh(self, stem: str = "", signed: bool = False) -> Expression:
        """Return a new symbol, distinct from all others. It is assumed not to be negative unless `signed`."""
        name = stem
        while not name or name in self._names or (name != stem and name in self._reserved):
            name = f"{stem or 'unk'}__{next(self._serial)}"
        self._names.add(name)
        self.revision += 1
        if not stem:
            self._anonymous.add(name)
        if signed:
            self._signed.add(name)
        return symbol_named(name)

    def derived(self, key: Hashable, stem: str = "", signed: bool = False) -> Expression:
        """Return the symbol for a key, creating it on first use."""
        if key not in self._derived:
            self._derived[key] = self.fresh(stem, signed)
            self._definitions[self._derived[key]] = key
        return self._derived[key]

    def element(self, tensor: object, position: int) -> Expression:
        """Return the symbol for an unknown element of one particular tensor, which its info stands for."""
        self.revision += 1  # another tensor of the same type and shape would get another answer
        return self.derived((tensor, position), signed=True)

    def definition(self, symbol: Dim) -> Hashable:
        """Return the key that a symbol was derived from, such as `("/", a, b)`, or None."""
        return self._definitions.get(symbol)

    def declarable(self, dim: Dim) -> int | str | None:
        """Return a dimension as a number or an expression such as `2*batch`, or None if it has an unnamed symbol."""
        if isinstance(dim, int):
            return dim
        return str(dim) if all(map(self._anonymous.isdisjoint, dim.terms)) else None

    def note_sizes(self, dims: Iterable[Dim]) -> None:
        """Record that these expressions are sizes of actual axes, and therefore not negative."""
        known = len(self._sizes)
        self._sizes.update(dims)
        self.revision += len(self._sizes) - known

    def is_size(self, dim: Dim) -> bool:
        """Whether a dimension is certain not to be negative."""
        if isinstance(dim, int):
            return dim >= 0
        return dim in self._sizes or all(n > 0 and self._signed.isdisjoint(names) for names, n in dim.terms.items())

    def note_input(self, size: Dim) -> Dim:
        """Record that a symbol is a dimension of a graph input, and return it."""
        self._inputs.add(size)
        return size

    def is_positive(self, dim: Dim, shape: Iterable[Dim]) -> bool:
        """Whether a dimension is certain to be positive, assuming that no graph input or tensor of `shape` is empty."""
        given = list(shape)

        def is_given(name: str) -> bool:
            symbol = symbol_named(name)
            return symbol in given or self._inputs.issuperset(self.broadcast_parts(symbol))

        terms = terms_of(dim)
        has_positive_term = min(terms.values()) > 0 and any(all(map(is_given, names)) for names in terms)
        return has_positive_term or divide_exactly(math.prod(given), dim) is not None

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """Return the size that two sizes broadcast to, assuming that they are compatible."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) and isinstance(b, int):
            raise ValueError(f"sizes {a} and {b} do not broadcast")
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        # `n` and `min(n, cap)`, as in a slice of a position table, broadcast only if `n <= cap`, so the result is `n`.
        if self._caps.get(a) == b or self._caps.get(b) == a:
            return b if self._caps.get(a) == b else a
        return self.derived(self.broadcast_parts(a) | self.broadcast_parts(b))

    def broadcast_parts(self, dim: Dim) -> frozenset[Dim]:
        """Return the sizes that were broadcast together to give `dim`."""
        key = self._definitions.get(dim)
        return key if isinstance(key, frozenset) else frozenset([dim])

    def divide(self, a: Dim, b: Dim) -> Dim:
        """Divide, rounding toward zero as ONNX's integer Div does."""
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        exact = divide_exactly(a, b)
        signed = not (self.is_size(a) and self.is_size(b))
        return self.derived(("/", a, b), signed=signed) if exact is None else exact

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.is_size(b - a):
            return a
        if self.is_size(a - b):
            return b
        result = self.derived(("min", frozenset([a, b])), signed=not (self.is_size(a) and self.is_size(b)))
        for size, cap in ((a, b), (b, a)):
            if isinstance(cap, int) and cap > 1:
                self._caps[result] = size
        return result

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.is_size(a - b):
            return a
        if self.is_size(b - a):
            return b
        return self.derived(("max", frozenset([a, b])), signed=not (self.is_size(a) or self.is_size(b)))
