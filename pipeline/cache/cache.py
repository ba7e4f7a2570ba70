"""The cache during one run."""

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
    """Stores models, reference outputs and verdicts. Of verdicts, only a pass is stored."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.files = FileDigests()
        self.keys = CacheKeys(self.files)
        self._has_warned = False
        self._recent: dict[object, LoadedModel] = {}
        self.input_names: dict[str, frozenset[str]] = {}
        """The `input_names` of models by their digests, which spares indexing a model that no check has to run."""

    @contextmanager
    def writing(self) -> Iterator[PendingEntry]:
        """A block that is given up, with one warning a run, if the cache cannot be written."""
        try:
            with self.store.draft() as draft:
                yield draft
        except (OSError, ValueError) as error:
            if not self._has_warned:
                _log.warning("Some results are not cached in %s: %s", self.store.root, error)
            self._has_warned = True

    def open(self, loader: OnnxFromPath, read: Callable[[], LoadedModel]) -> LoadedModel:
        """A source model. Successive entries of a matrix mostly share their sources, so the last few stay open."""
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
        return str(make_manifest(graph, self.files)["digest"])

    def verdict(
        self, check: Check, models: Sequence[LoadedModel], work: Callable[[Recorder], CheckResult]
    ) -> tuple[CheckResult, bool]:
        key = self._check_key(check, models)
        if key and (entry := self.store.read(key)):
            (result,) = adapter(list[CheckResult]).validate_python([entry])
            return replace(result, reference=str(check.reference or ""), candidate=str(check.candidate)), True
        result = work(lambda *arguments: self._baseline(models[0].digest, *arguments))
        if key and result and not _may_be_luck(check, models) and key == self._check_key(check, models):
            with self.writing() as draft:
                draft.commit(key, asdict(result))
        return result, False

    def _check_key(self, check: Check, models: Sequence[LoadedModel]) -> str | None:
        digests = [model.digest for model in models if model.digest]
        with suppress(NoKeyError):
            return self.keys.check(check, digests) if len(digests) == len(models) else None
        return None

    def _baseline(self, model: str | None, side: Side, inputs: Inputs, candidate: Graph) -> Baseline:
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


def _may_be_luck(check: Check, models: Sequence[LoadedModel]) -> bool:
    """Whether a side draws numbers that no seed fixes, and that the other has not shown to be without effect."""
    noise = [noise_sources(model.graph) for model in models]
    seeded = [target.backend.seeds_random_ops for target in check.targets]
    harmless = noise[0] if len(noise) > 1 else frozenset()
    return bool(check.reference) and not seeded[-1] and not noise[-1] <= harmless
