"""A parsed config: its chains of steps and its checks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxchain.loaders.evaluation import StepLog, StepRecord
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.config.document import Entry


@dataclass(frozen=True)
class Model:
    """A model of a config, as the chain of steps that builds it."""

    chain: Any
    origin: str | None
    """The model or file that the chain starts from, as written in the config."""
    steps: tuple[Any, ...] = ()
    """The steps listed under this model, without those of the model that it starts from."""

    def records(self, log: StepLog) -> tuple[StepRecord, ...]:
        """Return the log records of this model's own steps, for those that have run."""
        return tuple(log[id(step)] for step in self.steps if id(step) in log)


@dataclass
class Config:
    """The models and checks of one config file, or of one entry of its matrix."""

    models: dict[str, Model] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    sources: list[tuple[Entry, OnnxFromPath]] = field(default_factory=list)
    """The model files that the config reads, each with the entry that names it."""
    path: str | None = None
    """The path of the config file, as the user gave it."""
    matrix: Mapping[str, str] = field(default_factory=dict)
    """The label of each matrix variable's value in this entry. Empty without a matrix."""
    variables: Collection[str] = ()
    """The names of the file's variables, which `--set` can override."""


def steps_behind(chains: Iterable[Any]) -> list[Any]:
    """Return every step that the chains depend on, once each, in topological order."""
    done: dict[int, Any] = {}
    pending = list(chains)[::-1]
    while pending:
        if waiting := [source for source in pending[-1].sources() if id(source) not in done]:
            pending += waiting
        else:
            step = pending.pop()
            done[id(step)] = step
    return list(done.values())
