"""The dry run behind `run --plan`: what would run and what is cached. Nothing is run, written or downloaded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxchain.errors import OnnxchainError
from onnxchain.loaders import hub
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.cache import Cache
from onnxchain.pipeline.cache.hashing import NoKeyError
from onnxchain.pipeline.cache.steps import is_pass_through
from onnxchain.pipeline.cache.store import Store
from onnxchain.pipeline.config.chains import Config, steps_behind
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.execution.run import KnownNames
from onnxchain.pipeline.execution.workspace import Workspace
from onnxchain.pipeline.reports.plan import Plan, PlannedCheck, PlannedModel, PlannedStep
from onnxchain.pipeline.reports.results import with_matrix_label
from onnxchain.runners.cache_folder import cache_folder


def plan(chosen: Sequence[Config], configs: Sequence[Config], cache: bool, update_goldens: bool) -> Plan:
    """Return the plan for running the `chosen` configs, which were selected from `configs`."""
    result = Plan([], [], [])
    stored = Cache(Store(cache_folder()))
    known = KnownNames(map(_with_local_sources, configs))
    for config in chosen:
        planner = _Planner(stored, cache)
        result.problems.extend(planner.walk(config))
        for name, model in config.models.items():
            steps = tuple(PlannedStep(type(step).__name__, id(step) in planner.cached) for step in model.steps)
            result.models.append(PlannedModel(with_matrix_label(name, config.matrix), model.origin, steps))
        for check in config.checks:
            chains = [config.models[side.model].chain for side in check.sides]
            check = known.fit(config, check, planner.names[id(chains[0])])
            result.checks.append(planner.check(check, chains, check.records and update_goldens))
    return result


class _Planner:
    """Looks up the steps and checks of one config in the cache."""

    def __init__(self, cache: Cache, reuses: bool) -> None:
        self._cache = cache
        self._workspace = Workspace(cache)
        self._reuses = reuses
        self._digests: dict[int, str | None] = {}
        self.cached: set[int] = set()
        self.names: dict[int, frozenset[str]] = {}
        """For each step, the `input_names` of its result, as far as they are known."""

    def walk(self, config: Config) -> Iterator[str]:
        """Look up each step of a config in the cache, and yield an error message for each unusable source."""
        for entry, loader in config.sources:
            try:
                if local := _local(loader):
                    source = self._workspace.open(entry, local)
                    self._digests[id(loader)] = source.digest
                    self.names[id(loader)] = self._workspace.input_names(source)
            except OnnxchainError as error:
                yield with_matrix_label(str(error), config.matrix)
        for step in steps_behind(model.chain for model in config.models.values()):
            sources = step.sources()
            self.names.setdefault(id(step), self.names[id(sources[-1])] if sources else frozenset())
            if is_pass_through(step):
                self._digests[id(step)] = self._digests.get(id(sources[0]))
            elif step.__class__ is not OnnxFromPath and (found := self._entry(step)):
                self._digests[id(step)], self.names[id(step)] = found["model"]["digest"], frozenset(found["names"])
                self.cached.add(id(step))

    def check(self, check: Check, chains: Sequence[object], records: bool) -> PlannedCheck:
        try:
            key = self._cache.keys.check(check, [self._digests.get(id(chain)) or "" for chain in chains])
        except NoKeyError as reason:
            return PlannedCheck(check.name, False, str(reason))
        return PlannedCheck(check.name, self._reuses and not records and bool(self._cache.store.read(key)))

    def _entry(self, step: Any) -> Any:
        store = self._cache.store
        try:
            entry = store.read(self._cache.keys.step(step, [self._digests.get(id(s)) for s in step.sources()]))
        except NoKeyError:
            return None
        return entry if self._reuses and entry and store.blob(entry["model"]["skeleton"]).exists() else None


def _with_local_sources(config: Config) -> Config:
    return replace(config, sources=[(entry, local) for entry, loader in config.sources if (local := _local(loader))])


def _local(loader: OnnxFromPath) -> OnnxFromPath | None:
    """Return a loader that needs no download. For a Hub model it reads the last downloaded copy, or is None."""
    if not hub.is_address(loader.path):
        return loader
    found = hub.downloaded_copy(str(loader.path))
    return replace(loader, path=found) if found else None
