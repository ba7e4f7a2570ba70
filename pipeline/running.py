"""Running a config: its chains first, then its checks."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from onnxchain.comparators.results import CheckResult, Verdict
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.evaluation import Evaluation, StepRecord
from onnxchain.loaders.graph.errors import InputError, OnnxchainError
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.graph.validation import require_sound
from onnxchain.loaders.loading import OnnxFromPath
from onnxchain.loaders.sources import to_graph
from onnxchain.pipeline import document
from onnxchain.pipeline.checks import Check
from onnxchain.pipeline.config import Config, Model, read_configs
from onnxchain.pipeline.judging import input_names, recorders, run_check
from onnxchain.pipeline.report import ModelResult, Report

_log = logging.getLogger(__name__)


class Pipeline:
    """Models to make and checks to run on them."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @classmethod
    def from_yaml(cls, path: FilePath, /, **vars: Any) -> Self:
        """Read and check a config. Keyword arguments override its `vars`."""
        plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in vars.items()}
        overrides = {name: document.wrap(value, f"variable {name!r}") for name, value in plain.items()}
        return cls(read_configs([Path(path).expanduser()], overrides)[0])

    def run(self, *, update_goldens: bool = False) -> Report:
        """Do the work. A step or check that fails is in the report, and does not stop the others.

        A source that is no usable model raises `InputError` before anything is written. `update_goldens` records
        each golden anew, from the first candidate that the config gives it.
        """
        return _Run(self._config, update_goldens).report()


def run_chain(name: str, model: Model) -> Report:
    """Run one chain by itself, and raise if it fails."""
    records: dict[int, StepRecord] = {}
    Evaluation([model.chain], lambda step, record: records.update({id(step): record})).result(model.chain)
    return Report(models=(ModelResult(name=name, steps=tuple(records[id(step)] for step in model.steps)),))


class _Run:
    def __init__(self, config: Config, update_goldens: bool) -> None:
        self._recorders = recorders(config.checks) if update_goldens else []
        self._config = config
        self._records: dict[int, StepRecord] = {}
        self._graphs: dict[str, Graph] = {}
        self._failures: dict[str, OnnxchainError] = {}
        self._errors: list[OnnxchainError] = []
        self._input_names: set[str] = set()

    def report(self) -> Report:
        models = self._make_models()
        checks = tuple(map(self._check, self._config.checks))
        return Report(models=models, checks=checks, _error_codes=tuple(error.exit_code for error in self._errors))

    def _make_models(self) -> tuple[ModelResult, ...]:
        config = self._config
        targets = [loader for _, loader in config.sources] + [model.chain for model in config.models.values()]
        evaluation = Evaluation(targets, lambda step, record: self._records.update({id(step): record}))
        for entry, loader in config.sources:
            self._vet(entry, loader, evaluation)
        checked = {target.model for one in config.checks for target in one.targets}
        results = []
        for name, model in config.models.items():
            failure = None
            try:
                made = evaluation.result(model.chain)
                if name in checked:
                    self._graphs[name] = to_graph(made)
                    self._input_names |= input_names(self._graphs[name])
            except OnnxchainError as error:
                failure = self._failures[name] = error
                self._note(error)
            steps = tuple(self._records[id(step)] for step in model.steps if id(step) in self._records)
            results.append(ModelResult(name=name, steps=steps, error=str(failure) if failure else None))
        return tuple(results)

    def _vet(self, entry: document.Entry, loader: OnnxFromPath, evaluation: Evaluation) -> None:
        with entry.blamed():
            try:
                graph = evaluation.graph(loader)
            except OnnxchainError as error:
                error.step = None  # the place in the config says more
                raise
            try:
                require_sound(graph)
            except InputError as error:
                raise InputError(f"{loader.path}: {error}") from error
        self._input_names |= input_names(graph)

    def _check(self, one: Check) -> CheckResult:
        failed = CheckResult(reference=str(one.reference or ""), candidate=str(one.candidate), verdict=Verdict.ERROR)
        for target in one.targets:
            if target.model in self._failures:
                return replace(failed, reason=f"model {target.model!r} could not be made.")
        try:
            return run_check(one, self._graphs, self._input_names, any(one is other for other in self._recorders))
        except OnnxchainError as error:
            self._note(error)
            return replace(failed, reason=str(error))

    def _note(self, error: OnnxchainError) -> None:
        _log.debug("Going on after an error", exc_info=error)
        self._errors.append(error)
