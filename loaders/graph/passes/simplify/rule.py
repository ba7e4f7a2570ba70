"""The definition of a Simplify rule, and helpers for writing its patterns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.rewriter import MatchResult, OpTypePattern

Apply = Callable[[RuleContext, MatchResult], object]
"""Rewrites a match and returns a true value, or declines: returns a false value or raises `NotKnownError`."""


@dataclass(frozen=True)
class SimplifyRule:
    """A named rewrite: the patterns to match, and the function to apply to a match."""

    name: str
    summary: str
    patterns: tuple[OpTypePattern, ...]
    apply: Apply


def rule(*patterns: OpTypePattern | Iterable[OpTypePattern]) -> Callable[[Apply], SimplifyRule]:
    """Turn a function into a rule of the same name. Its docstring becomes the summary that users see in the docs."""
    flat = tuple(pattern for given in patterns for pattern in ([given] if isinstance(given, OpTypePattern) else given))
    return lambda apply: SimplifyRule(apply.__name__, " ".join((apply.__doc__ or "").split()), flat, apply)


def op(ops: str, *inputs: OpTypePattern | str, name: str | None = None) -> OpTypePattern:
    """Return a pattern for a node of one of `ops`, such as "Add|Sub".

    A string among the inputs matches any tensor and binds it to that name. With a leading `=`, it matches only a
    constant.
    """
    return OpTypePattern(ops, name, [_leaf(item) if isinstance(item, str) else item for item in inputs])


def chain(first: str, second: str, max_inputs: int = 2) -> list[OpTypePattern]:
    """Return patterns for a `second` node whose first input comes from a `first` node, bound to the name "first".

    There is one pattern for each number of inputs up to `max_inputs`. The other inputs may be anything.
    """
    others = [OpTypePattern("*") for _ in range(max_inputs)]
    return [op(second, op(first, name="first"), *others[:count]) for count in range(max_inputs)]


def _leaf(text: str) -> OpTypePattern:
    return OpTypePattern("Const" if text.startswith("=") else "*", text.removeprefix("="))
