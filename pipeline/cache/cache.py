"""`Cache`, through which one run reads and writes cached results."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from onnxchain.comparators.baseline import Baseline, pack_baseline, record, unpack_baseline
from onnxchain.comparators.compare import Recorder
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
from onnxchain.runners.inputs.feeds import write_arrays
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.random_ops import noise_sources
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_MAX_RECENT = 4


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

    def _baseline(self, model: str | None, side: Side, inputs: Inputs, candidate: Graph) -> Baseline:
        """Return the reference's feeds and outputs from the cache, or record and store them."""

        def find_key() -> str | None:
            with suppress(NoKeyError):
                return model and self.keys.baseline(model, side, inputs, candidate)
            return None

        if not (key := find_key()):
            return record(side, inputs, candidate)
        with self.store.claimed(key):
            if entry := self.store.read(key):
                with suppress(OSError, ValueError):
                    return self._read_baseline(entry)
            baseline = record(side, inputs, candidate)
            if not baseline.unrepeatable and key == find_key():
                self._write_baseline(key, baseline)
        return baseline

    def _read_baseline(self, entry: dict[str, Any]) -> Baseline:
        arrays = dict(np.load(io.BytesIO(self.store.read_blob(entry["arrays"])), allow_pickle=False))
        return unpack_baseline(entry, arrays, entry["version"])

    def _write_baseline(self, key: str, baseline: Baseline) -> None:
        arrays: dict[str, Any] = {}
        packed, archive = pack_baseline(baseline, arrays), io.BytesIO()
        write_arrays(archive, arrays)
        with self.writing() as draft:
            draft.commit(key, {**packed, "arrays": draft.add([archive.getbuffer()]), "version": baseline.version})


def _may_pass_by_chance(check: Check, models: Sequence[LoadedModel]) -> bool:
    """Whether the candidate has unseeded random ops, so that a pass might not repeat.

    Random ops that the reference has too do not count: running the reference has shown that they have no effect.
    """
    random_tensors = [noise_sources(model.graph) for model in models]
    seeded = [target.backend.seeds_random_ops for target in check.targets]
    harmless = random_tensors[0] if len(random_tensors) > 1 else frozenset()
    return bool(check.reference) and not seeded[-1] and not random_tensors[-1] <= harmless
