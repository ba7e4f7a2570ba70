"""The tasks that run on Dask workers. Models are passed to and from them as handles into the shared cache folder."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxchain.errors import OnnxchainError
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.cache import Cache
from onnxchain.pipeline.cache.models import assemble, make_manifest
from onnxchain.pipeline.cache.store import Store
from onnxchain.pipeline.config.chains import Model
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.execution.workspace import BuildResult, CheckOutcome, Workspace
from onnxchain.pipeline.loaded_model import LoadedModel


@dataclass(frozen=True)
class ModelHandle:
    """A small, picklable reference to a model in the shared store."""

    key: str
    digest: str | None
    path: Path | None


@dataclass(frozen=True)
class SharedStore:
    """The cache folder through which the client and the workers of one run exchange models."""

    store: Store
    reuses: bool
    """Whether results are taken from the cache."""
    code: str
    """The digest of the client's onnxchain source, which each worker's must match."""

    def put(self, model: LoadedModel, copy_all: bool = False) -> ModelHandle:
        """Store a model and return its handle. `copy_all` also copies the weights that are in the user's files."""
        with self.store.draft() as draft:
            manifest = make_manifest(model.graph, cache_at(self.store).files, draft, copy_all)
            draft.commit(manifest["digest"], {"model": manifest})
        # A copy gets its own digest, because results cached for the original refer to the original's file.
        digest = manifest["digest"] if copy_all else model.digest
        return ModelHandle(manifest["digest"], digest, model.graph.origin.path)

    def get(self, handle: ModelHandle) -> LoadedModel:
        try:
            if not (entry := self.store.read(handle.key)):
                raise ValueError("its entry is gone")
            graph = assemble(entry["model"], self.store, cache_at(self.store).files, handle.path)
            return LoadedModel(graph, handle.digest)
        except (OSError, ValueError) as error:
            raise OnnxchainError(
                f"a worker cannot read a model: {error}. "
                "Workers must see the cache and the models at the same paths as the client."
            ) from error

    def workspace(self) -> Workspace:
        """Return a workspace for a task, after verifying that this worker has the client's folder and code."""
        if not (self.store.scratch and self.store.scratch.is_dir()):
            raise OnnxchainError(f"a worker cannot see {self.store.root}. Set ONNXCHAIN_CACHE_DIR to a shared folder.")
        cache = cache_at(self.store)
        if cache.keys.code.source != self.code:
            raise OnnxchainError(
                "a worker's onnxchain differs from the client's. Install the same version, and restart the worker."
            )
        return Workspace(cache if self.reuses else None)


@functools.lru_cache(maxsize=4)
def cache_at(store: Store) -> Cache:
    """Return this process's `Cache` for a run. Its tasks share it, so that each file is hashed only once."""
    return Cache(store)


def build(
    shared_store: SharedStore,
    models: Mapping[str, Model],
    sources: Mapping[OnnxFromPath, ModelHandle],
    checked: frozenset[str],
) -> dict[str, BuildResult[ModelHandle]]:
    """Build models on a worker, and return handles to those in `checked`."""
    workspace = shared_store.workspace()
    opened = {loader: shared_store.get(source) for loader, source in sources.items()}
    return {
        name: replace(built, model=built.model and shared_store.put(built.model))  # type: ignore[arg-type, misc]
        for name, built in workspace.build(models, opened, checked).items()
    }


def run_check(shared_store: SharedStore, check: Check, models: Sequence[ModelHandle], chain: object) -> CheckOutcome:
    """Run one check on a worker."""
    return shared_store.workspace().check(check, [shared_store.get(model) for model in models], chain)
