"""Scheduling the builds and checks of configs, and collecting their results into a report."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from onnxchain.comparators.results import CheckResult
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.name_patterns import matching
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import Check, hinted_names
from onnxchain.pipeline.execution.recovery import guarded_build, guarded_check, require_unchanged
from onnxchain.pipeline.execution.workspace import BuildResult, CheckOutcome, Workspace, failed
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.pipeline.reports.report import Report
from onnxchain.pipeline.reports.results import ModelResult, PipelineCheck, with_matrix_label
from onnxchain.runners.inputs.feeds import input_names
from onnxchain.runners.inputs.spec import without_hints

if TYPE_CHECKING:
    from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
BuildTask = Callable[[], Mapping[str, BuildResult[Any]]]
CheckTask = Callable[[], CheckOutcome]


class Executor:
    """Accepts work, and returns a function that waits for its result.

    This base class does the work in the current process, when that function is called.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def waves(self, configs: Sequence[Config]) -> Iterator[Sequence[Config]]:
        """Split the configs into batches whose work may run concurrently."""
        return ([config] for config in configs)

    def build(self, config: Config, sources: Mapping[OnnxFromPath, LoadedModel]) -> BuildTask:
        return lambda: self.workspace.build(config.models, sources, checked_models(config))

    def check(self, check: Check, models: Sequence[Any], chain: object) -> CheckTask:
        return lambda: self.workspace.check(check, models, chain)


def checked_models(config: Config) -> frozenset[str]:
    """Return the names of the models that a config's checks use."""
    return frozenset(side.model for check in config.checks for side in check.sides)


class KnownNames:
    """The input and dimension names of each config file's models, across its whole matrix.

    They tell a name in `inputs` that belongs to another model from one that no model has. Models are read on demand.
    """

    def __init__(self, configs: Iterable[Config]) -> None:
        self._unread: dict[str | None, dict[OnnxFromPath, None]] = {}
        self._names: dict[str | None, set[str]] = {}
        for config in configs:
            self._unread.setdefault(config.path, {}).update({s: None for _, s in config.sources})
            self._names[config.path] = set()

    def add(self, config: Config, names_of_models: Iterable[Set[str]]) -> None:
        self._names[config.path].update(*names_of_models)

    def fit(self, config: Config, check: Check, own: Set[str]) -> Check:
        """Drop from a check the `inputs` settings meant for other models. `own` has the names of its first model."""
        known, unread = self._names[config.path], self._unread[config.path]
        foreign = {name for name in hinted_names(check) if not matching(name, own)}
        while unread and not all(matching(name, known) for name in foreign):
            loader, _ = unread.popitem()
            with suppress(OnnxchainError):  # the matrix entry that uses this model reports the error
                known |= input_names(Evaluation([loader]).graph(loader))
        inputs = without_hints(check.criteria.inputs, {name for name in foreign if matching(name, known)})
        return replace(check, criteria=replace(check.criteria, inputs=inputs))


@dataclass
class Run:
    """Builds the models of configs and runs their checks on an executor."""

    executor: Executor
    known: KnownNames
    update_goldens: bool = False
    locate: bool = True
    command: Callable[[Config, Check], str] | None = None
    """Returns the shell command that repeats a check."""

    def report(self, configs: Sequence[Config]) -> Report:
        """Build the models, run the checks and return all results."""
        models: list[ModelResult] = []
        checks: list[CheckResult] = []
        for wave in self.executor.waves(configs):
            building = [(config, self._submit_build(config, len(configs) == 1)) for config in wave]
            built = [(config, task()) for config, task in building]
            checking = [(config, results, self._submit_checks(config, results)) for config, results in built]
            for report in itertools.starmap(self._collect, checking):
                models += report.models
                checks += report.checks
        return Report(models=tuple(models), checks=tuple(checks))

    def sides(self, config: Config) -> list[ModelSide]:
        """Build the models of a config with one check, and return that check's sides without running it."""
        from onnxchain.pipeline.execution.checks import sides_of

        (check,), results = config.checks, self._submit_build(config, is_alone=True)()
        return sides_of(check, [cast("LoadedModel", results[side.model].model) for side in check.sides])

    def one_by_one(self, config: Config) -> dict[str, Callable[[], Report]]:
        """Build a config's models, and return a function that runs each check, by the check's name."""
        models = self._submit_build(config, is_alone=True)()

        def run_one(check: Check) -> Report:
            own = {side.model: config.models[side.model] for side in check.sides}
            task = self._submit_check(config, check, models)
            return self._collect(replace(config, models=own, checks=[check]), models, [task])

        self.known.add(config, (model.input_names for model in models.values()))
        return {check.name: functools.partial(run_one, check) for check in config.checks}

    def _submit_build(self, config: Config, is_alone: bool) -> BuildTask:
        """Open a config's sources and submit its build. An unusable source raises only if there is no other work."""
        if config.matrix:
            _log.info("%s", with_matrix_label("Entry", config.matrix))
        try:
            require_unchanged(config)
            sources = {loader: self.executor.workspace.open(entry, loader) for entry, loader in config.sources}
        except OnnxchainError as error:
            if is_alone and not config.matrix:
                raise
            failures = dict.fromkeys(config.models, BuildResult[Any](error=str(error), exit_code=error.exit_code))
            return lambda: failures
        self.known.add(config, map(self.executor.workspace.input_names, sources.values()))
        return functools.partial(guarded_build, config, self.executor.build(config, sources))

    def _submit_checks(self, config: Config, models: Mapping[str, BuildResult[Any]]) -> list[CheckTask]:
        self.known.add(config, (model.input_names for model in models.values()))
        tasks = [(check, self._submit_check(config, check, models)) for check in config.checks]
        return [functools.partial(guarded_check, config, check, task) for check, task in tasks]

    def _submit_check(self, config: Config, check: Check, models: Mapping[str, BuildResult[Any]]) -> CheckTask:
        needed = [models[side.model] for side in check.sides]
        for side, model in zip(check.sides, needed, strict=True):
            if model.error is not None:
                failure = failed(check, f"model {side.model!r} could not be made.", model.exit_code)
                return lambda: failure
        check = replace(check, records=check.records and self.update_goldens, locate=check.locate and self.locate)
        check = self.known.fit(config, check, needed[0].input_names)
        return self.executor.check(check, [built.model for built in needed], config.models[check.candidate.model].chain)

    def _collect(self, config: Config, models: Mapping[str, BuildResult[Any]], tasks: list[CheckTask]) -> Report:
        where: dict[str, Any] = {"config": config.path, "matrix": config.matrix}
        outcomes = [task() for task in tasks]
        checks = (
            PipelineCheck(
                **vars(outcome.result),
                **where,
                name=check.name or check.title,
                cached=outcome.cached,
                command=self.command(config, check) if self.command and not outcome.result else None,
                error_code=outcome.exit_code,
                seconds=outcome.seconds,
                models=tuple(side.model for side in check.sides),
            )
            for check, outcome in zip(config.checks, outcomes, strict=True)
        )
        built = (
            ModelResult(name=name, steps=model.steps, error=model.error, exit_code=model.exit_code, **where)
            for name, model in ((name, models[name]) for name in config.models)
        )
        return Report(models=tuple(built), checks=tuple(checks))


def local_run(config: Config, locate: bool = False) -> Run:
    """Return a run of one config in this process, without the cache. The commands other than `run` use this."""
    return Run(Executor(Workspace()), KnownNames([config]), locate=locate)
