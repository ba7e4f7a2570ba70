"""The cache keys of steps, reference outputs and checks. Work that cannot be cached raises `NoKeyError`."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from onnxchain._lazy import is_built_in
from onnxchain.arguments import members, takes_path
from onnxchain.comparators.chain_reference import TakeReference
from onnxchain.comparators.golden_files import golden_folder
from onnxchain.comparators.metrics.tolerance import MetricScript
from onnxchain.comparators.reference.recording import Request
from onnxchain.errors import InputError
from onnxchain.loaders import hub
from onnxchain.loaders.base import Loader
from onnxchain.loaders.evaluation import has_own_call_impl
from onnxchain.loaders.graph.target import TargetSource
from onnxchain.loaders.invoke_from_script import InvokeFromScript
from onnxchain.loaders.pretrained.folders import fetch_weights
from onnxchain.loaders.pretrained.sidecars import sidecar_files
from onnxchain.loaders.surgery.edit_graph import EditGraph
from onnxchain.pipeline.cache.code import CodeDigests
from onnxchain.pipeline.cache.hashing import FileDigests, NoKeyError, digest_of
from onnxchain.pipeline.config.checks import Check, GoldenFile, ModuleReference
from onnxchain.pipeline.config.declarations import parameters
from onnxchain.pipeline.config.saved_files import SAVING_STEPS
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.real.files import find_feed_files
from onnxchain.runners.side import ModelSide


class CacheKeys:
    """Computes cache keys. A model enters a key by its content digest, so its path and history do not matter."""

    def __init__(self, files: FileDigests) -> None:
        self._files = files
        self.code = CodeDigests()

    def step(self, step: Loader[Any], sources: Sequence[str | None]) -> str:
        """Return the key of a step's result. `sources` are the digests of the models that the step receives."""
        has_effects = isinstance(step, (*SAVING_STEPS, InvokeFromScript, EditGraph))
        if has_effects or not step.cacheable or has_own_call_impl(step):
            raise NoKeyError("it always runs")
        if None in sources:
            raise NoKeyError("it takes something other than a model")
        positions = {id(source): position for position, source in enumerate(step.sources())}
        # Verify receives its reference indirectly, through a TakeReference step.
        positions |= {id(source.model): -1 for source in step.sources() if isinstance(source, TakeReference)}
        return digest_of("step", self._describe_dataclass(step, positions), sources)

    def baseline(self, model: str, side: ModelSide, request: Request) -> str:
        """Return the key of a reference's feeds and outputs. The feeds also depend on the candidate's input shapes."""
        shapes = [[name, spec.shape] for name, spec in (request.candidate_inputs or {}).items()]
        wanted = self._describe([side.backend, vars(request) | {"candidate_inputs": shapes}], {})
        return digest_of("baseline", model, side.outputs, wanted)

    def check(self, check: Check, models: Sequence[str]) -> str:
        """Return the key of a check's result. `models` are the digests of the models of its sides."""
        if check.criteria.max_slowdown is not None:
            raise NoKeyError("it measures time")
        if isinstance(check.reference, ModuleReference):
            raise NoKeyError("its reference is a PyTorch module")
        golden = None
        if isinstance(check.reference, GoldenFile):
            golden = self._files.content(golden_folder(check.reference.path))
        backends = [side.backend for side in check.sides]
        return digest_of("check", models, golden, self._describe([backends, vars(check.criteria)], {}))

    def _describe_dataclass(self, value: Any, sources: Mapping[int, int]) -> object:
        kind = type(value)
        is_ours = is_built_in(kind)
        if isinstance(value, Backend):
            _require_repeatable(value, is_ours)
        declared, described = parameters(kind), {}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            hint = declared[field.name].hint if field.name in declared else None
            if isinstance(item, Backend) and TargetSource in members(hint):  # the step does not run it
                item = item.target()
            is_path = takes_path(hint)
            if not is_ours and id(item) not in sources and _names_file(item, is_path):
                raise NoKeyError("it is given a file, which it may write")
            described[field.name] = self._describe(item, sources, is_path)
        return [kind.__module__, kind.__qualname__, self.code.of(kind), described]

    def _describe(self, value: Any, sources: Mapping[int, int], is_path: bool = False) -> object:
        """Convert a value to JSON data for a key. Different values never give the same data."""
        if id(value) in sources:
            return {"source": sources[id(value)]}
        if is_path and isinstance(value, str | os.PathLike):
            paths = _matching_paths(value)
            paths += [other for path in paths if path.name == "tokenizer.json" for other in sidecar_files(path)]
            return {"files": list(map(self._files.content, paths))}
        if value is None or isinstance(value, bool | int | float | str | enum.Enum):
            return repr(value)
        if isinstance(value, list | tuple):
            return [self._describe(item, sources, is_path) for item in value]
        if isinstance(value, Set):
            return sorted(map(repr, value))
        if isinstance(value, Mapping):
            return {"map": [self._describe(pair, sources) for pair in value.items()]}
        if isinstance(value, MetricScript):
            raise NoKeyError("it has a metric from a script")
        if dataclasses.is_dataclass(value) and not callable(value):
            return {"declared": self._describe_dataclass(value, sources)}
        raise NoKeyError(f"a {type(value).__name__} has no stable key")


def _matching_paths(pattern: str | os.PathLike[str]) -> list[Path]:
    try:
        if hub.is_repo(pattern):
            return [fetch_weights(pattern)]
        return [Path(pattern)] if os.path.isdir(pattern) else find_feed_files([pattern])
    except InputError as error:
        raise NoKeyError(str(error)) from error


def _names_file(value: Any, is_path: bool) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(_names_file(item, is_path) for item in (value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | os.PathLike) and (is_path or os.path.exists(value) or os.path.isabs(value))


def _require_repeatable(backend: Backend, is_ours: bool) -> None:
    if not getattr(backend, "cacheable", is_ours):
        raise NoKeyError("its runner is from another package")
    if backend.python:
        raise NoKeyError("its runner is in another environment")
    if getattr(backend, "custom_op_libraries", None):
        raise NoKeyError("its runner loads libraries")
    if backend.target().device != "cpu":
        raise NoKeyError("it runs on a device other than the CPU")
