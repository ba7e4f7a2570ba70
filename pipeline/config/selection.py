"""Selecting checks by name, for the `-k` option."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from onnxchain.errors import InputError, listed
from onnxchain.pipeline.config.chains import Config, steps_behind
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.reports.results import with_matrix_label

_OPERATOR = re.compile(r"([()]|(?<![^\s()])(?:and|or|not)(?![^\s()]))")


def select(configs: Sequence[Config], expression: str | None) -> list[Config]:
    """Keep only the checks that match a `-k` expression, and the models that they need.

    In a config without checks, the expression is matched against the names of the models.
    """
    if not expression:
        return list(configs)
    names = [name for config in configs for name in _names(config)]
    matches = expression.__eq__ if expression in names else _predicate(expression)
    chosen = [narrowed for config in configs if (narrowed := narrow(config, matches)).models]
    if not chosen:
        raise InputError(f"-k {expression!r} selects nothing. The names are {listed(names, 4)}.")
    return chosen


def narrow(config: Config, matches: Callable[[str], bool]) -> Config:
    """Keep only the checks whose names match, and their models. Without checks, match the models' names instead."""
    if not config.checks:
        return _only(config, [], (name for name in config.models if matches(with_matrix_label(name, config.matrix))))
    checks = [check for check in config.checks if matches(check.name)]
    return _only(config, checks, (side.model for check in checks for side in check.sides))


def unchecked(config: Config) -> Config:
    """Return a config without checks that builds only the models that no check needs."""
    needed = narrow(config, lambda _: True).models if config.checks else {}
    rest = (name for name, model in config.models.items() if name not in needed and (model.steps or not needed))
    return _only(config, [], rest)


def _only(config: Config, checks: list[Check], wanted: Iterable[str]) -> Config:
    needed = {id(step) for step in steps_behind(config.models[name].chain for name in wanted)}
    return replace(
        config,
        checks=checks,
        models={name: model for name, model in config.models.items() if id(model.chain) in needed},
        sources=[(entry, loader) for entry, loader in config.sources if id(loader) in needed],
    )


def _names(config: Config) -> list[str]:
    return [check.name for check in config.checks] or [with_matrix_label(name, config.matrix) for name in config.models]


def _predicate(expression: str) -> Callable[[str], bool]:
    """Compile a `-k` expression: case-insensitive substrings, combined with `and`, `or`, `not` and parentheses."""
    words = [word.strip() for word in _OPERATOR.split(expression.lower()) if word.strip()]

    def evaluate(name: str) -> bool:
        remaining = ["(", *words, ")"][::-1]

        def group() -> bool:
            choices = [[term()]]
            while (word := remaining.pop()) != ")":
                if word not in ("and", "or"):
                    raise IndexError
                if word == "or":
                    choices.append([])
                choices[-1].append(term())
            return any(map(all, choices))

        def term() -> bool:
            if (word := remaining.pop()) in ("and", "or", ")"):
                raise IndexError
            return not term() if word == "not" else group() if word == "(" else word in name.lower()

        with suppress(IndexError):
            result = term()
            if not remaining:
                return result
        raise InputError(f"cannot read -k {expression!r}. Join parts of names with and, or, not and parentheses.")

    return evaluate
