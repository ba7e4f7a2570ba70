"""From configs to a report: which work is asked for, and in what order."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from onnxchain.errors import OnnxchainError
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.execution.checks import hinted_names, input_names, without_hints
from onnxchain.pipeline.execution.workspace import BuildResult, CheckOutcome, LoadedModel, Workspace, failed
from onnxchain.pipeline.reports.report import ModelResult, PipelineCheck, Report, combine, labelled

_log = logging.getLogger(__name__)
MakeTask = Callable[[], Mapping[str, BuildResult[Any]]]
CheckTask = Callable[[], CheckOutcome]


class Executor:
    """Hands out work, and gives a function that waits for its result. This one does it then, in this process."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def waves(self, configs: Sequence[Config]) -> Iterator[Sequence[Config]]:
        """The configs, in batches whose work may be done at the same time."""
        return ([config] for config in configs)

    def make(self, config: Config, sources: Mapping[OnnxFromPath, LoadedModel]) -> MakeTask:
        return lambda: self.workspace.make(config.models, sources, checked_models(config))

    def judge(self, check: Check, models: Sequence[Any], chain: object) -> CheckTask:
        return lambda: self.workspace.judge(check, models, chain)


def checked_models(config: Config) -> frozenset[str]:
    return frozenset(target.model for check in config.checks for target in check.targets)


class KnownNames:
    """The inputs and dimensions of a config file's models, in all entries of its matrix. They are read on demand."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._unread: dict[str | None, dict[OnnxFromPath, None]] = {}
        self._names: dict[str | None, set[str]] = {}
        for config in configs:
            self._unread.setdefault(config.path, {}).update({s: None for _, s in config.sources})
            self._names[config.path] = set()

    def add(self, config: Config, names: Set[str]) -> None:
        self._names[config.path] |= names

    def fit(self, config: Config, check: Check, own: Set[str]) -> Check:
        """The check without the hints that are meant for other models. `own` are the names of its first model."""
        foreign, known, unread = hinted_names(check) - own, self._names[config.path], self._unread[config.path]
        while unread and not foreign <= known:
            loader, _ = unread.popitem()
            with suppress(OnnxchainError):  # its own entry reports that
                known |= input_names(Evaluation([loader]).graph(loader))
        return without_hints(check, foreign & known) if foreign else check


@dataclass
class Execution:
    executor: Executor
    known: KnownNames
    update_goldens: bool = False
    locate: bool = True
    command: Callable[[Config, Check], str | None] = field(default=lambda config, check: None)
    """What repeats a check."""

    def report(self, configs: Sequence[Config]) -> Report:
        reports = []
        for wave in self.executor.waves(configs):
            making = [(config, self._start(config, len(configs) == 1)) for config in wave]
            made = [(config, task()) for config, task in making]
            judging = [(config, models, self._judge(config, models)) for config, models in made]
            reports += [self._collect(*work) for work in judging]
        return combine(reports)

    def one_by_one(self, config: Config) -> dict[str, Callable[[], Report]]:
        """Make a config's models, and give for each of its checks a function that carries it out."""
        models = self._start(config, is_alone=True)()

        def carry_out(check: Check) -> Report:
            own = {target.model: config.models[target.model] for target in check.targets}
            task = self._judge_one(config, check, models)
            return self._collect(replace(config, models=own, checks=[check]), models, [task])

        self._note_names(config, models)
        return {check.name: functools.partial(carry_out, check) for check in config.checks}

    def _start(self, config: Config, is_alone: bool) -> MakeTask:
        """A source that is no usable model raises, unless there is other work to go on with."""
        if config.matrix:
            _log.info("%s", labelled("Entry", config.matrix))
        try:
            sources = {loader: self.executor.workspace.open(entry, loader) for entry, loader in config.sources}
        except OnnxchainError as error:
            if is_alone and not config.matrix:
                raise
            lost = dict.fromkeys(config.models, BuildResult[Any](error=str(error), exit_code=error.exit_code))
            return lambda: lost
        for source in sources.values():
            self.known.add(config, self.executor.workspace.input_names(source))
        return self.executor.make(config, sources)

    def _judge(self, config: Config, models: Mapping[str, BuildResult[Any]]) -> list[CheckTask]:
        self._note_names(config, models)
        return [self._judge_one(config, check, models) for check in config.checks]

    def _note_names(self, config: Config, models: Mapping[str, BuildResult[Any]]) -> None:
        for model in models.values():
            self.known.add(config, model.input_names)

    def _judge_one(self, config: Config, check: Check, models: Mapping[str, BuildResult[Any]]) -> CheckTask:
        needed = [models[target.model] for target in check.targets]
        for target, model in zip(check.targets, needed, strict=True):
            if model.error is not None:
                lost = failed(check, f"model {target.model!r} could not be made.", model.exit_code)
                return lambda: lost
        check = replace(check, records=check.records and self.update_goldens, locate=check.locate and self.locate)
        check = self.known.fit(config, check, needed[0].input_names)
        return self.executor.judge(check, [made.model for made in needed], config.models[check.candidate.model].chain)

    def _collect(self, config: Config, models: Mapping[str, BuildResult[Any]], tasks: list[CheckTask]) -> Report:
        where: dict[str, Any] = {"config": config.path, "matrix": config.matrix}
        judged = [task() for task in tasks]
        checks = (
            PipelineCheck(
                **vars(one.result),
                **where,
                name=check.name or check.title,
                cached=one.cached,
                command=None if one.result else self.command(config, check),
                _seconds=one.seconds,
                _models=tuple(target.model for target in check.targets),
            )
            for check, one in zip(config.checks, judged, strict=True)
        )
        codes = [models[name].exit_code for name in config.models] + [one.exit_code for one in judged]
        return Report(
            models=tuple(
                ModelResult(name=n, steps=models[n].steps, error=models[n].error, **where) for n in config.models
            ),
            checks=tuple(checks),
            _error_codes=tuple(filter(None, codes)),
        )
