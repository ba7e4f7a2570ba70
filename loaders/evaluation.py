"""Running chains: each shared step once, and each result freed after its last use."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeGuard, TypeVar, cast

from onnx import ModelProto

from onnxchain.errors import OnnxchainError, StepError, one_line
from onnxchain.loaders.call_impl import running_call_impl, warn_if_called_directly
from onnxchain.loaders.graph import Graph, GraphSize, graph_size
from onnxchain.loaders.sources import to_graph

_log = logging.getLogger(__name__)
IMPORT_TIME = time.time()
"""Before any step was. Code on disk that is newer may not be the code that runs, which a cache has to know."""


@dataclass(frozen=True)
class StepRecord:
    """What one step did."""

    step: str
    seconds: float
    before: GraphSize | None
    after: GraphSize | None
    notes: tuple[str, ...]
    cached: bool = False
    """Whether its result came from the cache."""


StepLog = dict[int, StepRecord]
"""By the `id` of the step."""


T_co = TypeVar("T_co", covariant=True)


class Step(Generic[T_co]):
    """The methods through which an evaluation runs a `Loader`, and which a subclass of that implements."""

    def sources(self) -> tuple[Any, ...]:
        """The arguments to evaluate before this step. One that several steps share is evaluated once."""
        return ()

    def load(self, upstream: Upstream) -> T_co | Graph:
        """Do this step's own work. A model may be returned as a `Graph`."""
        raise NotImplementedError(f"{type(self).__name__} implements neither load nor call_impl")

    def call_impl(self) -> T_co:
        """Where a loader in Polygraphy's style does its work. Call the loader, not this method."""
        warn_if_called_directly(self)
        return cast("T_co", Evaluation([self], in_call_impl=self).plain(self))


def has_own_call_impl(step: Step[Any]) -> bool:
    """Whether a step is written in Polygraphy's style. It then calls its sources itself, unseen by the evaluation."""
    return type(step).call_impl is not Step.call_impl


@dataclass
class StepResult:
    """A step's value, and what is known of how it came about."""

    value: object
    before: GraphSize | None = None
    """The size of the model that the step was given, if steps are measured."""
    cached: bool = False
    callers_proto: ModelProto | None = None
    """The caller's own message, which `copy=False` has made equal to the value."""


StepHook: TypeAlias = Callable[[Any, Sequence[object], Callable[[], StepResult]], StepResult]
"""Gets a step, its sources and a function that runs it, and returns the step's result. A cache need not run it."""


class Evaluation:
    """One run of some chains. Ask for the result of each target once, in any order."""

    def __init__(
        self,
        targets: Iterable[object],
        log: StepLog | None = None,
        hook: StepHook | None = None,
        in_call_impl: object = None,
    ) -> None:
        """If there is a `log`, each step is measured and entered in it.

        `in_call_impl` is a step whose own `call_impl` has called the inherited one, and so wants its `load` run.
        """
        self._step_log = log
        self._hook = hook
        self._in_call_impl = in_call_impl
        self._results: dict[int, StepResult | OnnxchainError] = {}
        self._sources: dict[int, tuple[object, ...]] = {}
        self._targets = list(targets)  # keeps them, and so their ids, alive
        self._uses = Counter(map(id, self._targets))
        pending = list(self._targets)
        while pending:
            step = pending.pop()
            if id(step) not in self._sources:
                self._sources[id(step)] = sources = self._sources_of(step)
                self._uses.update(map(id, sources))
                pending += sources

    def result(self, target: object) -> object:
        """A target's result. A model that a step made comes as a `Graph`."""
        return self._take(target).value

    def graph(self, target: object) -> Graph:
        """A target's result as a graph that the caller may change."""
        return to_graph(self.result(target))

    def plain(self, target: object) -> object:
        """A target's result as users get it."""
        result = self._take(target)
        if result.callers_proto is not None:
            return result.callers_proto
        return result.value.to_onnx() if isinstance(result.value, Graph) else result.value

    def _uses_load(self, step: object) -> TypeGuard[Step[Any]]:
        return isinstance(step, Step) and (step is self._in_call_impl or not has_own_call_impl(step))

    def _sources_of(self, step: object) -> tuple[object, ...]:
        return tuple(step.sources()) if self._uses_load(step) else ()

    def _take(self, target: object) -> StepResult:
        pending = [target]
        while pending:
            step = pending[-1]
            if id(step) in self._results:
                pending.pop()
            elif waiting := [source for source in self._sources[id(step)] if id(source) not in self._results]:
                pending += reversed(waiting)
            else:
                try:
                    self._results[id(step)] = self._run(step)
                except OnnxchainError as error:
                    self._results[id(step)] = error
        result = self._release(target)
        if isinstance(result, OnnxchainError):
            raise result
        return result

    def _release(self, step: object) -> StepResult | OnnxchainError:
        self._uses[id(step)] -= 1
        if not self._uses[id(step)]:
            return self._results.pop(id(step))
        result = self._results[id(step)]
        if isinstance(result, StepResult) and isinstance(result.value, Graph):
            return replace(result, value=result.value.copy())
        return result

    def _run(self, step: Any) -> StepResult:
        if not callable(step):
            return StepResult(step.copy() if isinstance(step, Graph) else step)
        sources = self._sources[id(step)]
        given = [(source, self._release(source)) for source in sources]
        for _, earlier in given:
            if isinstance(earlier, OnnxchainError):
                raise earlier
        upstream = Upstream([(s, r) for s, r in given if isinstance(r, StepResult)], self._step_log is not None)
        name = type(step).__name__ if isinstance(step, Step) else getattr(step, "__name__", type(step).__name__)
        # The chains that a runner or a check evaluates for itself are not the user's progress.
        _log.log(logging.DEBUG if self._step_log is None else logging.INFO, "%s", name)
        started, perform = time.perf_counter(), functools.partial(self._perform, step, upstream)
        try:
            result = self._hook(step, sources, perform) if self._hook else perform()
        except OnnxchainError as error:
            error.step = error.step or name
            raise
        except Exception as error:
            failure = StepError(f"{type(error).__name__}: {one_line(error)}")
            failure.step = name
            raise failure from error
        self._report(step, name, time.perf_counter() - started, result)
        return result

    def _perform(self, step: Any, upstream: Upstream) -> StepResult:
        if self._uses_load(step):
            if isinstance(value := step.load(upstream), Graph):
                value.finish_editing()
        elif isinstance(step, Step):
            with running_call_impl(step):
                value = step.call_impl()
        elif isinstance(value := step(), Graph):
            value = value.copy()  # it is the caller's, and the next step would change it
        return StepResult(value, upstream._first_size, callers_proto=upstream._written_back)

    def _report(self, step: object, name: str, seconds: float, result: StepResult) -> None:
        value, notes = result.value, list[str]()
        if isinstance(value, Graph):
            notes, value.notes = value.notes, []
        for note in notes:
            _log.info("%s: %s", name, note)
        if self._step_log is not None:
            after = graph_size(value) if isinstance(value, Graph) else None
            self._step_log[id(step)] = StepRecord(name, seconds, result.before, after, tuple(notes), result.cached)


class Upstream:
    """The results of a step's sources. Each is handed out once for each time that the step lists it."""

    def __init__(self, results: list[tuple[object, StepResult]], measured: bool) -> None:
        self._results = results
        self._measured = measured
        self._protos = {
            id(source): result.value if isinstance(result.value, ModelProto) else result.callers_proto
            for source, result in results
        }
        self._first_size: GraphSize | None = None
        self._written_back: ModelProto | None = None

    def peek(self, source: object) -> object:
        """The result, without taking it."""
        return next(result.value for listed, result in self._results if listed is source)

    def value(self, source: object) -> object:
        """The result as it is. A model that a step made comes as a `Graph`."""
        position = next(i for i, (listed, _) in enumerate(self._results) if listed is source)
        return self._results.pop(position)[1].value

    def graph(self, source: object) -> Graph:
        """The result as a graph that the step may change."""
        graph = to_graph(self.value(source))
        if self._measured and self._first_size is None:
            self._first_size = graph_size(graph)
        return graph


def write_back(upstream: Upstream, source: object, graph: Graph) -> None:
    """Implement `copy=False`: if the source is the caller's own `ModelProto`, make that equal to the graph."""
    upstream._written_back = proto = upstream._protos[id(source)]
    if proto is not None:
        proto.CopyFrom(graph.to_onnx())
