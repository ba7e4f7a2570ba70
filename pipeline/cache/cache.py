"""`Cache`, through which one run reads and writes cached results."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace

from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.reference.baseline_files import read_baseline, write_baseline
from onnxchain.comparators.reference.recording import Recorder, Request, record
from onnxchain.comparators.results import CheckResult
from onnxchain.loaders import hub
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.hashing import FileDigests, NoKeyError, file_state
from onnxchain.pipeline.cache.keys import CacheKeys
from onnxchain.pipeline.cache.models import make_manifest
from onnxchain.pipeline.cache.store import PendingEntry, Store
from onnxchain.pipeline.config.binder import adapter
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.runners.random_ops import noise_sources
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_MAX_RECENT = 4
_MAX_BASELINE_BYTES = 10**9
"""The reference of a longer check runs beside the candidate each time, and needs no room on disk."""


class Cache:
    """Caches models, reference outputs and check results. A check's result is stored only if it passed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.files = FileDigests()
        self.keys = CacheKeys(self.files)
        self._has_warned = False
        self._recent: dict[object, LoadedModel] = {}
        self.input_names: dict[str, frozenset[str]] = {}
        """Each model's `input_names` by its digest. This avoids indexing a model whose checks are all cache hits."""

    @contextmanager
    def writing(self) -> Iterator[PendingEntry]:
        """Yield a new entry to fill in and commit.

        If the cache cannot be written, the rest of the block is skipped. Only the first such failure logs a warning.
        """
        try:
            with self.store.draft() as draft:
                yield draft
        except (OSError, ValueError) as error:
            if not self._has_warned:
                _log.warning("Some results are not cached in %s: %s", self.store.root, error)
            self._has_warned = True

    def open(self, loader: OnnxFromPath, read: Callable[[], LoadedModel]) -> LoadedModel:
        """Open a source model with `read`. The last few stay open, since matrix entries often share their sources."""
        is_remote = hub.is_address(loader.path)
        try:
            key = loader, None if is_remote else file_state(os.stat(loader.path))
        except OSError:
            return read()
        source = self._recent.get(key) or read()
        if is_remote or not source.graph.origin.external_data:
            self._recent = dict(list((self._recent | {key: source}).items())[-_MAX_RECENT:])
        return source

    def identify(self, graph: Graph) -> str:
        """Return the digest of a model's content."""
        return str(make_manifest(graph, self.files)["digest"])

    def verdict(
        self, check: Check, models: Sequence[LoadedModel], work: Callable[[Recorder], CheckResult]
    ) -> tuple[CheckResult, bool]:
        """Return a check's result and whether it was a cache hit. On a miss, `work` runs the check."""
        key = self._check_key(check, models)
        if key and (entry := self.store.read(key)):
            (result,) = adapter(list[CheckResult]).validate_python([entry])
            return replace(result, reference=str(check.reference or ""), candidate=str(check.candidate)), True
        result = work(lambda *arguments: self._baseline(models[0].digest, *arguments))
        if key and result and not _may_pass_by_chance(check, models) and key == self._check_key(check, models):
            with self.writing() as draft:
                draft.commit(key, asdict(result))
        return result, False

    def _check_key(self, check: Check, models: Sequence[LoadedModel]) -> str | None:
        digests = [model.digest for model in models if model.digest]
        with suppress(NoKeyError):
            return self.keys.check(check, digests) if len(digests) == len(models) else None
        return None

    def _baseline(self, model: str | None, side: Side, request: Request) -> Baseline:
        """Return the reference's feeds and outputs from the cache, or record and store them."""

        def find_key() -> str | None:
            with suppress(NoKeyError):
                return self.keys.baseline(model, side.traceable, request) if model and side.traceable else None
            return None

        if not (key := find_key()):
            return record(side, request)
        with self.store.claimed(key), ExitStack() as stack:
            if entry := self.store.read(key):
                with suppress(OSError, ValueError):
                    return read_baseline(entry, self.store.open_blob(entry["arrays"]), entry["version"])
            baseline = stack.enter_context(closing(record(side, request))).stored(_MAX_BASELINE_BYTES)
            if not (baseline.is_live or baseline.unrepeatable) and key == find_key():
                with self.writing() as draft:
                    digest, data = draft.add_written(lambda file: write_baseline(baseline, file))
                    draft.commit(key, {**data, "arrays": digest, "version": baseline.version})
            stack.pop_all()
        return baseline


def _may_pass_by_chance(check: Check, models: Sequence[LoadedModel]) -> bool:
    """Whether the candidate has unseeded random ops, so that a pass might not repeat.

    Random ops that the reference has too do not count: running the reference has shown that they have no effect.
    """
    random_tensors = [noise_sources(model.graph) for model in models]
    seeded = [side.backend.seeds_random_ops for side in check.sides]
    harmless = random_tensors[0] if len(random_tensors) > 1 else frozenset()
    return bool(check.reference) and not seeded[-1] and not random_tensors[-1] <= harmless
