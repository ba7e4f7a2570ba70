"""What a rule is: a name, a pattern and a function that may decline."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.rewriter import MatchResult, OpTypePattern

Apply = Callable[[RuleContext, MatchResult], object]
"""Changes the graph and returns something true, or changes nothing. It may also decline by `NotKnownError`."""


@dataclass(frozen=True)
class SimplifyRule:
    name: str
    summary: str
    patterns: tuple[OpTypePattern, ...]
    apply: Apply


def rule(*patterns: OpTypePattern | Iterable[OpTypePattern]) -> Callable[[Apply], SimplifyRule]:
    """Make a function a rule, named as the function is."""
    flat = tuple(one for given in patterns for one in ([given] if isinstance(given, OpTypePattern) else given))
    return lambda apply: SimplifyRule(apply.__name__, " ".join((apply.__doc__ or "").split()), flat, apply)


def op(ops: str, *inputs: OpTypePattern | str, name: str | None = None) -> OpTypePattern:
    """A node of one of the ops. A string among the inputs names any tensor, or with `=` in front a constant."""
    return OpTypePattern(ops, name, [_leaf(item) if isinstance(item, str) else item for item in inputs])


def chain(first: str, second: str, most_inputs: int = 2) -> list[OpTypePattern]:
    """A node whose first input is made by the node `first`, whatever its other inputs are."""
    others = [OpTypePattern("*") for _ in range(most_inputs)]
    return [op(second, op(first, name="first"), *others[:count]) for count in range(most_inputs)]


def _leaf(text: str) -> OpTypePattern:
    return OpTypePattern("Const" if text.startswith("=") else "*", text.removeprefix("="))
