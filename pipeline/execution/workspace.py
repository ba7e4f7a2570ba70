"""The work of a config within one process: opening its sources, building its models and running its checks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import verdict_of
from onnxchain.errors import InputError, OnnxchainError
from onnxchain.loaders.evaluation import Evaluation, StepHook, StepLog, StepRecord, StepResult
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.sources import to_graph
from onnxchain.pipeline import crashes
from onnxchain.pipeline.config.chains import Model
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.config.document import Entry
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.runners.inputs.feeds import input_names

if TYPE_CHECKING:
    from onnxchain.pipeline.cache.cache import Cache

_log = logging.getLogger(__name__)
ModelT = TypeVar("ModelT")
"""A model as it is passed between tasks: a `LoadedModel` within a process, a `ModelHandle` between processes."""


@dataclass(frozen=True)
class BuildResult(Generic[ModelT]):
    """The result of building one model, or the error that stopped the build."""

    steps: tuple[StepRecord, ...] = ()
    model: ModelT | None = None
    """The model, which is kept only if a check needs it."""
    input_names: frozenset[str] = field(default_factory=frozenset)
    error: str | None = None
    exit_code: int = 0


@dataclass(frozen=True)
class CheckOutcome:
    """The result of one check, with how long it took and whether it was a cache hit."""

    result: CheckResult
    cached: bool = False
    seconds: float = 0.0
    exit_code: int = 0
    """The exit code of the error that ended the check, or 0 if there was none."""


def failed(check: Check, reason: str, exit_code: int) -> CheckOutcome:
    """Return the outcome of a check that an error kept from finishing."""
    names = {"reference": str(check.reference or ""), "candidate": str(check.candidate)}
    return CheckOutcome(CheckResult(verdict=verdict_of(exit_code), reason=reason, **names), exit_code=exit_code)  # type: ignore[arg-type]


class Workspace:
    """Opens, builds and checks models in this process. If it has a cache, it skips the work that is found there."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache

    def open(self, entry: Entry, loader: OnnxFromPath) -> LoadedModel:
        """Open a source file. If it is not a usable model, the error names the file and its place in the config."""

        def read() -> LoadedModel:
            with entry.blamed():
                graph = _read_source(loader)
                return LoadedModel(graph, self._identify(graph))

        return self._cache.open(loader, read) if self._cache else read()

    def build(
        self, models: Mapping[str, Model], sources: Mapping[OnnxFromPath, LoadedModel], checked: frozenset[str]
    ) -> dict[str, BuildResult[LoadedModel]]:
        """Run the chains of some models, starting from the open `sources`. Only the `checked` models are kept."""
        log: StepLog = {}
        digests: dict[int, str | None] = {}
        evaluation = Evaluation([model.chain for model in models.values()], log, self._step_hook(sources, digests))
        results = {}
        for name, model in models.items():
            outcome: dict[str, Any] = {}
            try:
                with crashes.unit(name):
                    value = evaluation.result(model.chain)
                if name in checked:
                    graph = to_graph(value)
                    loaded = LoadedModel(graph, digests.get(id(model.chain)) or self._identify(graph))
                    outcome = {"model": loaded, "input_names": self.input_names(loaded)}
            except OnnxchainError as error:
                _log.debug("Continuing after an error", exc_info=error)
                outcome = {"error": str(error), "exit_code": error.exit_code}
            results[name] = BuildResult[LoadedModel](model.records(log), **outcome)
        return results

    def check(self, check: Check, models: Sequence[LoadedModel], chain: object) -> CheckOutcome:
        """Run a check. `models` are the models of its sides, and `chain` is the candidate's chain."""
        # These are a third of all code, and a command without a check starts sooner without them.
        from onnxchain.comparators.reference.recording import Recorder, record
        from onnxchain.pipeline.execution.checks import run_check, sides_of

        started, sides = time.perf_counter(), sides_of(check, models)

        def work(recorder: Recorder) -> CheckResult:
            return run_check(check, sides, chain, recorder)

        try:
            if self._cache and not check.records:
                result, cached = self._cache.verdict(check, models, work)
            else:
                result, cached = work(record), False
        except OnnxchainError as error:
            _log.debug("Continuing after an error", exc_info=error)
            return failed(check, str(error), error.exit_code)
        return CheckOutcome(result, cached, time.perf_counter() - started)

    def input_names(self, model: LoadedModel) -> frozenset[str]:
        """Return the names of a model's inputs and of their dynamic dimensions."""
        if self._cache is None or model.digest is None:
            return input_names(model.graph)
        if model.digest not in self._cache.input_names:
            self._cache.input_names[model.digest] = input_names(model.graph)
        return self._cache.input_names[model.digest]

    def _identify(self, graph: Graph) -> str | None:
        return self._cache.identify(graph) if self._cache else None

    def _step_hook(self, opened: Mapping[OnnxFromPath, LoadedModel], digests: dict[int, str | None]) -> StepHook:
        """Return a hook that reuses the opened sources instead of reading them again, and caches every step."""
        cached = None
        if self._cache:
            from onnxchain.pipeline.cache.steps import StepCache  # a command without the cache does not import it

            cached = StepCache(self._cache, digests)

        def hook(step: Any, sources: Sequence[object], run: Callable[[], StepResult]) -> StepResult:
            def perform() -> StepResult:
                if step.__class__ is not OnnxFromPath or step not in opened:
                    return run()
                digests[id(step)] = opened[step].digest
                return StepResult(opened[step].graph.copy())

            return cached.perform(step, sources, perform) if cached else perform()

        return hook


def _read_source(loader: OnnxFromPath) -> Graph:
    try:
        graph = Evaluation([loader]).graph(loader)
    except OnnxchainError as error:
        error.step = None  # the user named a file, not a step
        raise
    try:
        graph.validate()
    except InputError as error:
        raise InputError(f"{loader.path}: {error}") from error
    return graph
