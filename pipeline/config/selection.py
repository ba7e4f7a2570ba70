"""Choosing checks by their names, as `-k` does."""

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
    """The checks that the expression names, with the models that they need. A config without checks goes by models."""
    if not expression:
        return list(configs)
    names = [name for config in configs for name in _names(config)]
    admits = expression.__eq__ if expression in names else _predicate(expression)
    chosen = [narrowed for config in configs if (narrowed := narrow(config, admits)).models]
    if not chosen:
        raise InputError(f"-k {expression!r} selects nothing. The names are {listed(names, 4)}.")
    return chosen


def narrow(config: Config, admits: Callable[[str], bool]) -> Config:
    if not config.checks:
        return _only(config, [], (name for name in config.models if admits(with_matrix_label(name, config.matrix))))
    checks = [check for check in config.checks if admits(check.name)]
    return _only(config, checks, (target.model for check in checks for target in check.targets))


def unchecked(config: Config) -> Config:
    """The config for just those of its models that no check needs."""
    needed = narrow(config, lambda _: True).models if config.checks else {}
    return _only(
        config, [], (n for n, model in config.models.items() if n not in needed and (model.steps or not needed))
    )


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
    """Parts of a name, joined by `and`, `or`, `not` and parentheses. Case does not matter."""
    words = [word.strip() for word in _OPERATOR.split(expression.lower()) if word.strip()]

    def holds(name: str) -> bool:
        left = ["(", *words, ")"][::-1]

        def either() -> bool:
            choices = [[term()]]
            while (word := left.pop()) != ")":
                if word not in ("and", "or"):
                    raise IndexError
                choices += [[]] * (word == "or")
                choices[-1].append(term())
            return any(map(all, choices))

        def term() -> bool:
            if (word := left.pop()) in ("and", "or", ")"):
                raise IndexError
            return not term() if word == "not" else either() if word == "(" else word in name.lower()

        with suppress(IndexError):
            result = term()
            if not left:
                return result
        raise InputError(f"cannot read -k {expression!r}. Join parts of names with and, or, not and parentheses.")

    return holds
