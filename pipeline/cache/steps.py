"""Caching the result of each step of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxchain.comparators.chain_reference import TakeReference
from onnxchain.loaders.evaluation import StepResult
from onnxchain.loaders.frameworks.onnx_from_transformers import OnnxFromTransformers
from onnxchain.loaders.graph import Graph, GraphSize
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.notes import INTERRUPTED, SearchNote, StepCall, Tried, WarningNote, search_among, warnings_among
from onnxchain.pipeline.cache.cache import Cache
from onnxchain.pipeline.cache.hashing import NoKeyError
from onnxchain.pipeline.cache.models import assemble, make_manifest
from onnxchain.pipeline.config.saved_files import SAVING_STEPS
from onnxchain.runners.inputs.feeds import input_names
from onnxchain.runners.random_ops import noise_sources


def is_pass_through(step: object) -> bool:
    """Whether a step returns its input model unchanged."""
    return type(step) in (*SAVING_STEPS, TakeReference)


class StepCache:
    """The cache for the steps of one evaluation.

    A step's key depends on the content of its input models, not on how they were made. So the steps after an
    uncacheable one, such as a script, can still be cache hits.
    """

    def __init__(self, cache: Cache, digests: dict[int, str | None]) -> None:
        """`digests` maps the `id` of each step to the digest of its result, and is filled in as the steps run."""
        self._cache = cache
        self._digests = digests
        self._paths: dict[int, Path | None] = {}

    def perform(self, step: Any, sources: Sequence[object], run: Callable[[], StepResult]) -> StepResult:
        """A `StepHook`: take the step's result from the cache, or else run the step and store its result."""
        digests = [self._digests.get(id(source)) for source in sources]
        paths = [self._paths.get(id(source)) for source in sources]
        if is_pass_through(step):
            self._digests[id(step)] = digests[0]
        if is_pass_through(step) or step.__class__ is OnnxFromPath:
            result = run()
        elif key := self._key(step, digests):
            with self._cache.store.claimed(key):
                result = self._read(step, key, paths) or self._write(step, key, digests, paths, run())
        else:
            result = self._write(step, None, digests, paths, run())
        if isinstance(result.value, Graph):
            self._paths[id(step)] = result.value.origin.path
        return result

    def _key(self, step: Any, digests: list[str | None]) -> str | None:
        try:
            return self._cache.keys.step(step, digests)
        except NoKeyError:
            return None

    def _read(self, step: object, key: str, paths: list[Path | None]) -> StepResult | None:
        if not (entry := self._cache.store.read(key)):
            return None
        path = None if entry["continues"] is None else paths[entry["continues"]]
        path = step.origin_path() if isinstance(step, OnnxFromTransformers) else path
        try:
            graph = assemble(entry["model"], self._cache.store, self._cache.files, path)
        except (OSError, ValueError):
            return None
        graph.notes = [WarningNote(note) if note in entry["warnings"] else note for note in entry["notes"]]
        if tried := [Tried(*row) for row in entry["tried"]]:  # the note of a search comes last
            graph.notes[-1] = SearchNote.of(graph.notes[-1], tried, (StepCall(*call) for call in entry["recipe"]))
        self._digests[id(step)] = entry["model"]["digest"]
        self._cache.input_names[entry["model"]["digest"]] = frozenset(entry["names"])
        return StepResult(graph, entry["before"] and GraphSize(*entry["before"]), cached=True)

    def _write(
        self, step: Any, key: str | None, digests: list[str | None], paths: list[Path | None], result: StepResult
    ) -> StepResult:
        value, cache = result.value, self._cache
        if isinstance(value, ModelProto):
            self._digests[id(step)] = cache.identify(Graph.from_onnx(value))
        if not isinstance(value, Graph):
            return result
        # Do not reuse the result if a file argument changed while the step ran, or if the step ran a model with
        # random ops and so may have passed by chance.
        is_partial = INTERRUPTED in value.notes
        if is_partial or key != self._key(step, digests) or (getattr(step, "runner", None) and noise_sources(value)):
            key = None
        continued = [position for position, path in enumerate(paths) if path and path == value.origin.path]
        with cache.writing() as draft:
            model = make_manifest(value, cache.files, draft)
            before = result.before and astuple(result.before)
            entry: dict[str, Any] = {
                "model": model,
                "notes": value.notes,
                "before": before,
                "continues": max(continued, default=None),
            }
            entry |= {"names": sorted(input_names(value)), "warnings": warnings_among(value.notes)}
            search = search_among(value.notes)
            entry["tried"], entry["recipe"] = [astuple(r) for r in search.tried], [astuple(c) for c in search.recipe]
            draft.commit(key or model["digest"], entry)
            # Continue with the stored model: its new weights are in a blob that the next step's entry can refer to.
            stored = assemble(model, cache.store, cache.files, value.origin.path)
            stored.notes = value.notes
            self._digests[id(step)] = model["digest"]
            return replace(result, value=stored)
        return result
