"""The three kinds of work in a config: opening its sources, making its models, and judging them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from onnxchain.comparators.baseline import record
from onnxchain.comparators.compare import Recorder
from onnxchain.comparators.results import CheckResult, verdict_of
from onnxchain.errors import InputError, OnnxchainError
from onnxchain.loaders.evaluation import Evaluation, StepLog, StepRecord, Upstream
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.sources import to_graph
from onnxchain.pipeline.config.chains import Model
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.config.document import Entry
from onnxchain.pipeline.execution.checks import input_names, run_check

_log = logging.getLogger(__name__)
Held = TypeVar("Held")
"""A model as it is passed between tasks: `LoadedModel` within one process, a reference to the cache between two."""


@dataclass(frozen=True)
class LoadedModel:
    graph: Graph
    digest: str | None = None
    """What the cache knows its content by."""


@dataclass(frozen=True)
class BuildResult(Generic[Held]):
    """What became of one model."""

    steps: tuple[StepRecord, ...] = ()
    model: Held | None = None
    """It is kept only if a check needs it."""
    input_names: frozenset[str] = field(default_factory=frozenset)
    error: str | None = None
    exit_code: int = 0


@dataclass(frozen=True)
class CheckOutcome:
    """What became of one check."""

    result: CheckResult
    cached: bool = False
    seconds: float = 0.0
    exit_code: int = 0
    """That of the error which ended it, if one did."""


def failed(check: Check, reason: str, exit_code: int) -> CheckOutcome:
    names = {"reference": str(check.reference or ""), "candidate": str(check.candidate)}
    return CheckOutcome(CheckResult(verdict=verdict_of(exit_code), reason=reason, **names), exit_code=exit_code)  # type: ignore[arg-type]


class SourcedEvaluation(Evaluation):
    """Chains whose files are open already."""

    def __init__(
        self,
        targets: Iterable[object],
        log: StepLog,
        sources: Mapping[OnnxFromPath, LoadedModel],
    ) -> None:
        super().__init__(targets, log)
        self._opened = sources
        self.digests: dict[int, str | None] = {}
        """Of each step's result, by the step's id."""

    def _perform(self, step: Any, upstream: Upstream) -> object:
        if step.__class__ is not OnnxFromPath or step not in self._opened:
            return super()._perform(step, upstream)
        self.digests[id(step)] = self._opened[step].digest
        return self._opened[step].graph.copy()


class Workspace:
    """Does the work as it is asked for. The cache is a subclass."""

    def __init__(self) -> None:
        self.names: dict[str | None, frozenset[str]] = {}
        """The `input_names` of models by their digests, which spares indexing one that no check has to run."""

    def input_names(self, model: LoadedModel) -> frozenset[str]:
        if model.digest is None or model.digest not in self.names:
            self.names[model.digest] = input_names(model.graph)
        return self.names[model.digest]

    def open(self, entry: Entry, loader: OnnxFromPath) -> LoadedModel:
        """A source. One that is no usable model raises."""
        with entry.blamed():
            graph = open_source(Evaluation([loader]), loader, loader.path)
            return LoadedModel(graph, self.identify(graph))

    def make(
        self, models: Mapping[str, Model], sources: Mapping[OnnxFromPath, LoadedModel], checked: frozenset[str]
    ) -> dict[str, BuildResult[LoadedModel]]:
        log: StepLog = {}
        chains = [model.chain for model in models.values()]
        evaluation = self.evaluation(chains, log, sources)
        made = {}
        for name, model in models.items():
            outcome: dict[str, Any] = {}
            try:
                value = evaluation.result(model.chain)
                if name in checked:
                    graph = to_graph(value)
                    built = LoadedModel(graph, evaluation.digests.get(id(model.chain)) or self.identify(graph))
                    outcome = {"model": built, "input_names": self.input_names(built)}
            except OnnxchainError as error:
                _log.debug("Going on after an error", exc_info=error)
                outcome = {"error": str(error), "exit_code": error.exit_code}
            made[name] = BuildResult[LoadedModel](model.records(log), **outcome)
        return made

    def judge(self, check: Check, models: Sequence[LoadedModel], chain: object) -> CheckOutcome:
        """`models` are those of the check's targets, and `chain` is the candidate's."""
        started, graphs = time.perf_counter(), [model.graph for model in models]

        def work(recorder: Recorder) -> CheckResult:
            return run_check(check, graphs, chain, recorder)

        try:
            result, cached = (work(record), False) if check.records else self.verdict(check, models, work)
        except OnnxchainError as error:
            _log.debug("Going on after an error", exc_info=error)
            return failed(check, str(error), error.exit_code)
        return CheckOutcome(result, cached, time.perf_counter() - started)

    def identify(self, graph: Graph) -> str | None:
        return None

    def evaluation(
        self,
        targets: Iterable[object],
        log: StepLog,
        sources: Mapping[OnnxFromPath, LoadedModel],
    ) -> SourcedEvaluation:
        return SourcedEvaluation(targets, log, sources)

    def verdict(
        self, check: Check, models: Sequence[LoadedModel], work: Callable[[Recorder], CheckResult]
    ) -> tuple[CheckResult, bool]:
        """A check's result, and whether it comes from the cache."""
        return work(record), False


def open_source(evaluation: Evaluation, source: object, name: object) -> Graph:
    """One of an evaluation's targets. If it is no usable model, the error names the file and no step."""
    try:
        graph = evaluation.graph(source)
    except OnnxchainError as error:
        error.step = None
        raise
    try:
        graph.validate()
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return graph
