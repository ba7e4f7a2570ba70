"""Caching the result of each step of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxchain.comparators.verify import TakeReference
from onnxchain.loaders.evaluation import StepResult
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.graph import Graph, GraphSize
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.cache import Cache
from onnxchain.pipeline.cache.hashing import NoKeyError
from onnxchain.pipeline.cache.models import assemble, make_manifest
from onnxchain.pipeline.cache.torch_modules import module_digest
from onnxchain.pipeline.config.saved_files import SAVING_STEPS
from onnxchain.pipeline.loaded_model import input_names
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
        try:
            graph = assemble(entry["model"], self._cache.store, self._cache.files, path)
        except (OSError, ValueError):
            return None
        graph.notes = entry["notes"]
        self._digests[id(step)] = entry["model"]["digest"]
        self._cache.input_names[entry["model"]["digest"]] = frozenset(entry["names"])
        return StepResult(graph, entry["before"] and GraphSize(*entry["before"]), cached=True)

    def _write(
        self, step: Any, key: str | None, digests: list[str | None], paths: list[Path | None], result: StepResult
    ) -> StepResult:
        value, cache = result.value, self._cache
        if isinstance(value, ModelProto):
            self._digests[id(step)] = cache.identify(Graph.from_onnx(value))
        if isinstance(step, TorchModule):
            self._digests[id(step)] = module_digest(step, value, cache.files)
        if not isinstance(value, Graph):
            return result
        # Do not reuse the result if a file argument changed while the step ran, or if the step ran a model with
        # random ops and so may have passed by chance.
        if key != self._key(step, digests) or (getattr(step, "runner", None) and noise_sources(value)):
            key = None
        continued = [position for position, path in enumerate(paths) if path and path == value.origin.path]
        with cache.writing() as draft:
            model = make_manifest(value, cache.files, draft)
            before = result.before and astuple(result.before)
            entry = {"model": model, "notes": value.notes, "before": before, "continues": max(continued, default=None)}
            draft.commit(key or model["digest"], entry | {"names": sorted(input_names(value))})
            # Continue with the stored model: its new weights are in a blob that the next step's entry can refer to.
            stored = assemble(model, cache.store, cache.files, value.origin.path)
            stored.notes, self._digests[id(step)] = value.notes, model["digest"]
            return replace(result, value=stored)
        return result
