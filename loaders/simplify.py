"""`Simplify`: constant folding and graph rewrites that make a model simpler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, StepError, did_you_mean
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import PASSES, RULES, is_foldable, simplify_model
from onnxchain.loaders.surgery.rewrite import Rule, apply_rule, as_rules, require_expected, require_same_types

_MAX_TURNS = 16


@dataclass(frozen=True)
class Simplify(CheckedTransform):
    """Fold constants and apply rewrite rules until nothing changes, in subgraphs and local functions too.

    The result keeps the same opset, inputs, outputs and dynamic dimensions, gains no non-standard ops, and is at most
    1% larger. Its output values can differ from the original's by rounding, and in the sign of a zero.
    """

    skip: Sequence[str] | None = None
    """The names of rewrite rules to skip."""
    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""
    rules: Sequence[Rule | Mapping[str, Any]] | None = None
    """Your own rules, as `Rewrite` takes them. They take turns with the built-in ones until nothing changes."""

    def __post_init__(self) -> None:
        as_rules(self.rules)

    def transform(self, graph: Graph) -> None:
        skip, rules = as_list(self.skip), as_rules(self.rules)
        for name in skip:
            if name not in RULES and name not in PASSES:
                raise InputError(f"unknown rule {name!r}.{did_you_mean(name, [*RULES, *PASSES])}")
        if not is_foldable(graph):
            return
        original = graph.copy() if rules else graph
        applied, own = Counter[str](), Counter[int]()
        for turn in range(_MAX_TURNS):
            replaced = Counter({n: apply_rule(graph, rule, n)[0] for n, rule in enumerate(rules, 1)})
            if turn and not replaced.total():
                break
            own += replaced
            applied += simplify_model(graph, skip)
            if not rules:
                break
        else:
            name = rules[(number := replaced.most_common(1)[0][0]) - 1].name or number
            raise StepError(f"rule {name!r} still applies after {_MAX_TURNS} turns. Another rule or itself undoes it.")
        for number, rule in enumerate(rules, 1):
            require_expected(rule, number, own[number], f"replaced {own[number]}")
            applied[rule.name or f"rule {number}"] += own[number]
        if rules:
            require_same_types(original, graph)
        if fired := [f"{name} {count}" for name, count in applied.most_common() if count]:
            graph.notes.insert(0, f"applied {', '.join(fired)}")
        graph.notes[:] = dict.fromkeys(graph.notes)


simplify = immediate(Simplify)
