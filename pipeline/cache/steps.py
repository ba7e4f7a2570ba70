"""Chains whose steps take their results from the cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from onnxchain.comparators.verify import TakeReference
from onnxchain.loaders.evaluation import StepLog, Upstream
from onnxchain.loaders.graph.graph import Graph, Size
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.hashing import NoKeyError
from onnxchain.pipeline.cache.models import assemble, make_manifest
from onnxchain.pipeline.config.saved_files import SAVES
from onnxchain.pipeline.execution.checks import input_names
from onnxchain.pipeline.execution.workspace import LoadedModel, SourcedEvaluation
from onnxchain.runners.random_ops import noise_sources

if TYPE_CHECKING:
    from onnxchain.pipeline.cache.cache import CachingBench


def hands_on(step: object) -> bool:
    """Whether a step's result is the model that it was given."""
    return type(step) in (*SAVES, TakeReference)


class CachedEvaluation(SourcedEvaluation):
    """A step's key follows from the content of what it is given. So the steps after a script are cached too."""

    def __init__(
        self,
        targets: Iterable[object],
        log: StepLog,
        sources: Mapping[OnnxFromPath, LoadedModel],
        workspace: CachingBench,
    ) -> None:
        super().__init__(targets, log, sources)
        self._bench = workspace
        self._paths: dict[int, Path | None] = {}

    def _perform(self, step: Any, upstream: Upstream) -> object:
        sources = self._sources[id(step)]
        digests = [self.digests.get(id(source)) for source in sources]
        if hands_on(step):
            self.digests[id(step)] = digests[0]
        if hands_on(step) or step.__class__ is OnnxFromPath:
            value = super()._perform(step, upstream)
        elif key := self._key(step, digests):
            with self._bench.store.claimed(key):
                value = self._recall(step, key, upstream) or self._work(step, key, digests, upstream)
        else:
            value = self._work(step, None, digests, upstream)
        if isinstance(value, Graph):
            self._paths[id(step)] = value.origin.path
        return value

    def _key(self, step: Any, digests: list[str | None]) -> str | None:
        try:
            return self._bench.keys.step(step, digests)
        except NoKeyError:
            return None

    def _source_paths(self, step: object) -> list[Path | None]:
        return [self._paths.get(id(source)) for source in self._sources[id(step)]]

    def _recall(self, step: object, key: str, upstream: Upstream) -> Graph | None:
        if not (entry := self._bench.store.read(key)):
            return None
        path = None if entry["continues"] is None else self._source_paths(step)[entry["continues"]]
        try:
            graph = assemble(entry["model"], self._bench.store, self._bench.files, path)
        except (OSError, ValueError):
            return None
        graph.notes, upstream._first_size = entry["notes"], entry["before"] and Size(*entry["before"])
        self.digests[id(step)] = entry["model"]["digest"]
        self._bench.names[entry["model"]["digest"]] = frozenset(entry["names"])
        self._recalled.add(id(step))
        return graph

    def _work(self, step: Any, key: str | None, digests: list[str | None], upstream: Upstream) -> object:
        value, workspace = super()._perform(step, upstream), self._bench
        if isinstance(value, ModelProto):
            self.digests[id(step)] = workspace.identify(Graph.from_onnx(value))
        if not isinstance(value, Graph):
            return value
        # A file among its arguments may have changed meanwhile, and a step that runs a random model may be lucky.
        if key != self._key(step, digests) or (getattr(step, "runner", None) and noise_sources(value)):
            key = None
        continued = [n for n, path in enumerate(self._source_paths(step)) if path and path == value.origin.path]
        with workspace.writing() as draft:
            model = make_manifest(value, workspace.files, draft)
            before = upstream._first_size and astuple(upstream._first_size)
            entry = {"model": model, "notes": value.notes, "before": before, "continues": max(continued, default=None)}
            draft.commit(key or model["digest"], entry | {"names": sorted(input_names(value))})
            # From here on its new weights are in a file that the next step's entry can refer to.
            stored = assemble(model, workspace.store, workspace.files, value.origin.path)
            stored.notes, self.digests[id(step)] = value.notes, model["digest"]
            return stored
        return value
