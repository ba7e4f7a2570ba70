"""Choosing checks by their names, as `-k` does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from onnxchain.loaders.graph.errors import InputError, listed
from onnxchain.pipeline.config import Config
from onnxchain.pipeline.report import labelled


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
    checks = [check for check in config.checks if admits(check.name)]
    wanted = {target.model for check in checks for target in check.targets}
    if not config.checks:
        wanted = {name for name in config.models if admits(labelled(name, config.matrix))}
    needed = {id(step) for step in steps_behind(config.models[name].chain for name in wanted)}
    return replace(
        config,
        checks=checks,
        models={name: model for name, model in config.models.items() if id(model.chain) in needed},
        sources=[(entry, loader) for entry, loader in config.sources if id(loader) in needed],
    )


def steps_behind(chains: Iterable[Any]) -> list[Any]:
    """Every step that the chains need, each once and after its sources."""
    done: dict[int, Any] = {}
    pending = list(chains)[::-1]
    while pending:
        if waiting := [source for source in pending[-1].sources() if id(source) not in done]:
            pending += waiting
        else:
            step = pending.pop()
            done[id(step)] = step
    return list(done.values())


def _names(config: Config) -> list[str]:
    return [check.name for check in config.checks] or [labelled(name, config.matrix) for name in config.models]


def _predicate(expression: str) -> Callable[[str], bool]:
    """Parts of a name, joined by `and`, `or` and `not`. Case does not matter."""
    choices = [re.split(r"\s+and\s+", choice) for choice in re.split(r"\s+or\s+", expression.strip().lower())]

    def holds(term: str, name: str) -> bool:
        return (term.removeprefix("not ").strip() in name) != term.startswith("not ")

    return lambda name: any(all(holds(term, name.lower()) for term in terms) for terms in choices)
