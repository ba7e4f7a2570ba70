"""Evaluation of step chains. A step that several chains share runs once, and a result is freed after its last use."""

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
from onnxchain.notes import StepCall, Tried, search_among, warnings_among

_log = logging.getLogger(__name__)
IMPORT_TIME = time.time()
"""When this module was imported, which is before any step was. The cache needs it, because a source file modified after
this time may differ from the code that is running."""


@dataclass(frozen=True)
class StepRecord:
    """The log entry for one step: its run time, the model's size before and after it, and its notes."""

    step: str
    seconds: float
    before: GraphSize | None
    after: GraphSize | None
    notes: tuple[str, ...]
    cached: bool = False
    """Whether its result came from the cache."""
    warnings: tuple[str, ...] = ()
    """Those of the notes that have the level of a warning."""
    tried: tuple[Tried, ...] = ()
    """For a search, the forms of the model that it tried."""
    recipe: tuple[StepCall, ...] = ()
    """For `Optimize`, the plain steps that make its result."""


StepLog = dict[int, StepRecord]
"""The record of each step that ran, keyed by `id(step)`."""


T_co = TypeVar("T_co", covariant=True)


class Step(Generic[T_co]):
    """The interface through which an `Evaluation` runs a `Loader`. Subclasses of `Loader` implement these methods."""

    def sources(self) -> tuple[Any, ...]:
        """Return the arguments to evaluate before this step. A source that several steps share is evaluated once."""
        return ()

    def load(self, upstream: Upstream) -> T_co | Graph:
        """Compute this step's result from the results of its sources. A model may be returned as a `Graph`."""
        raise NotImplementedError(f"{type(self).__name__} implements neither load nor call_impl")

    def call_impl(self) -> T_co:
        """Compute the result, in a Polygraphy-style loader that overrides this. Call the loader, not this method."""
        warn_if_called_directly(self)
        return cast("T_co", Evaluation([self], in_call_impl=self).plain(self))


def has_own_call_impl(step: Step[Any]) -> bool:
    """Return whether a step overrides `call_impl`. Such a step calls its sources itself, outside the evaluation."""
    return type(step).call_impl is not Step.call_impl


@dataclass
class StepResult:
    """A step's value, with details of how it was produced."""

    value: object
    before: GraphSize | None = None
    """The size of the step's input model. It is measured only if the evaluation has a log."""
    cached: bool = False
    callers_proto: ModelProto | None = None
    """With `copy=False`, the caller's own `ModelProto`, which has been updated in place to equal the value."""
    after: GraphSize | None = None
    """The size of the value, if it is a model and the evaluation has a log."""


StepHook: TypeAlias = Callable[[Any, Sequence[object], Callable[[], StepResult]], StepResult]
"""A wrapper around each step. It takes the step, its sources and a function that runs it, and returns the step's
result. On a cache hit it can skip calling the function."""


class Evaluation:
    """A single run of one or more chains. Request each target's result once, in any order."""

    def __init__(
        self,
        targets: Iterable[object],
        log: StepLog | None = None,
        hook: StepHook | None = None,
        in_call_impl: object = None,
    ) -> None:
        """Count the uses of each step, without running any. If `log` is given, each step is recorded in it.

        `in_call_impl` is a step whose `call_impl` override has called the inherited method. The evaluation runs that
        step's `load`, instead of calling the override again.
        """
        self._step_log = log
        self._hook = hook
        self._in_call_impl = in_call_impl
        self._results: dict[int, StepResult | OnnxchainError] = {}
        self._sources: dict[int, tuple[object, ...]] = {}
        self._targets = list(targets)  # holds references, so that their ids stay valid
        self._uses = Counter(map(id, self._targets))
        pending = list(self._targets)
        while pending:
            step = pending.pop()
            if id(step) not in self._sources:
                self._sources[id(step)] = sources = tuple(step.sources()) if self._uses_load(step) else ()
                self._uses.update(map(id, sources))
                pending += sources

    def result(self, target: object) -> object:
        """Evaluate a target and return its result. A model that a step produced is returned as a `Graph`."""
        return self._take(target).value

    def graph(self, target: object) -> Graph:
        """Evaluate a target and return its result as a `Graph` that the caller may modify."""
        return to_graph(self.result(target))

    def plain(self, target: object) -> object:
        """Evaluate a target and return its result in the form that users get: a `Graph` becomes a `ModelProto`."""
        result = self._take(target)
        if result.callers_proto is not None:
            return result.callers_proto
        return result.value.to_onnx() if isinstance(result.value, Graph) else result.value

    def _uses_load(self, step: object) -> TypeGuard[Step[Any]]:
        return isinstance(step, Step) and (step is self._in_call_impl or not has_own_call_impl(step))

    def _take(self, target: object) -> StepResult:
        """Run the target and any of its sources that have not run yet, and consume one use of its result."""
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
        """Consume one use of a step's result. The last use frees it, and earlier uses of a `Graph` get a copy."""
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
        # Without a log, this may be the internal chain of a runner or a check, which is not progress to show the user.
        _log.log(logging.DEBUG if self._step_log is None else logging.INFO, "%s", name)
        perform = functools.partial(self._perform, step, upstream)
        started = time.perf_counter()
        try:
            result = self._hook(step, sources, perform) if self._hook else perform()
        except OnnxchainError as error:
            error.step = error.step or name
            raise
        except Exception as error:
            failure = StepError(f"{type(error).__name__}: {one_line(error)}")
            failure.step = name
            raise failure from error
        return self._report(step, name, time.perf_counter() - started, result)

    def _perform(self, step: Any, upstream: Upstream) -> StepResult:
        if self._uses_load(step):
            if isinstance(value := step.load(upstream), Graph):
                value.finish_editing()
        elif isinstance(step, Step):
            with running_call_impl(step):
                value = step.call_impl()
        elif isinstance(value := step(), Graph):
            value = value.copy()  # the caller owns this graph, and the next step would modify it
        return StepResult(value, upstream._first_size, callers_proto=upstream._written_back)

    def _report(self, step: object, name: str, seconds: float, result: StepResult) -> StepResult:
        value = result.value
        notes: list[str] = []
        if isinstance(value, Graph):
            notes, value.notes = value.notes, []
        warnings = warnings_among(notes)
        for note in notes:  # with a log, the caller reports the warnings
            level = logging.WARNING if note in warnings and self._step_log is None else logging.INFO
            _log.log(level, "%s: %s", name, note)
        if self._step_log is not None:
            after = graph_size(value) if isinstance(value, Graph) else None
            texts, search = tuple(map(str, notes)), search_among(notes)
            self._step_log[id(step)] = StepRecord(
                name, seconds, result.before, after, texts, result.cached, warnings, search.tried, search.recipe
            )
            return replace(result, after=after)
        return result


class Upstream:
    """The results of a step's sources. A result can be taken once for each time that `sources` lists its source."""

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
        """Return a source's result without consuming it."""
        return next(result.value for listed, result in self._results if listed is source)

    def value(self, source: object) -> object:
        """Take a source's result without converting it. A model that a step produced is returned as a `Graph`."""
        position = next(i for i, (listed, _) in enumerate(self._results) if listed is source)
        return self._results.pop(position)[1].value

    def graph(self, source: object) -> Graph:
        """Take a source's result as a `Graph` that the step may modify."""
        known = next(result.after for listed, result in self._results if listed is source)
        graph = to_graph(self.value(source))
        if self._measured and self._first_size is None:
            self._first_size = known or graph_size(graph)
        return graph


def write_back(upstream: Upstream, source: object, graph: Graph) -> None:
    """Implement `copy=False`: if the source is the caller's own `ModelProto`, overwrite it with the graph."""
    upstream._written_back = proto = upstream._protos[id(source)]
    if proto is not None:
        proto.CopyFrom(graph.to_onnx())
