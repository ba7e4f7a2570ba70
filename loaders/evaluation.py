"""Running chains: each shared step once, and each result freed after its last use."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from onnxchain.errors import OnnxchainError, StepError, one_line
from onnxchain.loaders.graph.graph import Graph, Size, measure
from onnxchain.loaders.sources import to_graph

_log = logging.getLogger(__name__)
IMPORTED = time.time()
"""Before any step was. Code on disk that is newer may not be the code that runs, which a cache has to know."""


@dataclass(frozen=True)
class StepRecord:
    """What one step did."""

    step: str
    seconds: float
    before: Size | None
    after: Size | None
    notes: tuple[str, ...]
    cached: bool = False
    """Whether its result came from the cache."""


StepLog = dict[int, StepRecord]
"""By the `id` of the step."""


@dataclass
class _Result:
    value: object
    callers_proto: ModelProto | None = None
    """The caller's own message, which `copy=False` has made equal to the value."""


class Evaluation:
    """One run of some chains. Ask for each of the targets once, in any order."""

    def __init__(
        self,
        targets: Iterable[object],
        log: StepLog | None = None,
        bare: object = None,
    ) -> None:
        """Each step is measured and entered in `log`, if there is one. `bare` is a loader in its own `call_impl`."""
        self.log = log
        self._bare = bare
        self._recalled: set[int] = set()
        """The steps whose results a cache has supplied."""
        self._results: dict[int, _Result | OnnxchainError] = {}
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

    def _sources_of(self, step: Any) -> tuple[object, ...]:
        # A `call_impl` calls its sources by itself.
        is_ours = _is_loader(step) and (step is self._bare or not step._has_own_call_impl())
        return tuple(step.sources()) if is_ours else ()

    def _take(self, target: object) -> _Result:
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

    def _release(self, step: object) -> _Result | OnnxchainError:
        self._uses[id(step)] -= 1
        if not self._uses[id(step)]:
            return self._results.pop(id(step))
        result = self._results[id(step)]
        if isinstance(result, _Result) and isinstance(result.value, Graph):
            return _Result(result.value.copy(), result.callers_proto)
        return result

    def _run(self, step: Any) -> _Result:
        if not callable(step):
            return _Result(step.copy() if isinstance(step, Graph) else step)
        given = [(source, self._release(source)) for source in self._sources[id(step)]]
        for _, result in given:
            if isinstance(result, OnnxchainError):
                raise result
        upstream = Upstream([(s, r) for s, r in given if isinstance(r, _Result)], self.log is not None)
        name = type(step).__name__ if _is_loader(step) else getattr(step, "__name__", type(step).__name__)
        # The chains that a runner or a check evaluates for itself are not the user's progress.
        _log.log(logging.DEBUG if self.log is None else logging.INFO, "%s", name)
        started = time.perf_counter()
        try:
            value = self._perform(step, upstream)
        except OnnxchainError as error:
            error.step = error.step or name
            raise
        except Exception as error:
            failure = StepError(f"{type(error).__name__}: {one_line(error)}")
            failure.step = name
            raise failure from error
        if not _is_loader(step) and isinstance(value, Graph):
            value = value.copy()  # it is the caller's, and the next step would change it
        self._report(step, name, time.perf_counter() - started, upstream._first_size, value)
        return _Result(value, upstream._written_back)

    def _perform(self, step: Any, upstream: Upstream) -> object:
        """One step's own work. A cache overrides this."""
        return step._work(upstream, step is self._bare) if _is_loader(step) else step()

    def _report(self, step: object, name: str, seconds: float, before: Size | None, value: object) -> None:
        notes: list[str] = []
        if isinstance(value, Graph):
            notes, value.notes = value.notes, []
        for note in notes:
            _log.info("%s: %s", name, note)
        if self.log is not None:
            after = measure(value) if isinstance(value, Graph) else None
            self.log[id(step)] = StepRecord(name, seconds, before, after, tuple(notes), id(step) in self._recalled)


class Upstream:
    """The results of a step's sources. Each is handed out once for each time that the step lists it."""

    def __init__(self, results: list[tuple[object, _Result]], measured: bool) -> None:
        self._results = results
        self._measured = measured
        self._protos = {
            id(source): result.value if isinstance(result.value, ModelProto) else result.callers_proto
            for source, result in results
        }
        self._first_size: Size | None = None
        self._written_back: ModelProto | None = None

    def _peek(self, source: object) -> object:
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
            self._first_size = measure(graph)
        return graph

    def _write_back(self, source: object, graph: Graph) -> None:
        """If the source was the caller's own `ModelProto`, make that equal to the graph."""
        self._written_back = self._protos[id(source)]
        if self._written_back is not None:
            self._written_back.CopyFrom(graph.to_onnx())


def _is_loader(step: object) -> bool:
    return hasattr(type(step), "_work")
