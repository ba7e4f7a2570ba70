"""A config once it is read: its chains and its checks."""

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
    """A named chain."""

    chain: Any
    origin: str | None
    """The model or file that it starts from, as the config says it."""
    steps: tuple[Any, ...] = ()
    """The loaders that are its own."""

    def records(self, log: StepLog) -> tuple[StepRecord, ...]:
        """Those of its own steps that have run."""
        return tuple(log[id(step)] for step in self.steps if id(step) in log)


@dataclass
class Config:
    models: dict[str, Model] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    sources: list[tuple[Entry, OnnxFromPath]] = field(default_factory=list)
    """The model files that it reads, with where it names them."""
    path: str | None = None
    """Its file, as the user named it."""
    matrix: Mapping[str, str] = field(default_factory=dict)
    """Which entry of that file's matrix it is."""
    variables: Collection[str] = ()
    """The names that an override can set in that file."""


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
