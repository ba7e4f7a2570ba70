"""What a worker of a cluster does. Models come and go as references to the shared cache folder."""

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
    key: str
    digest: str | None
    path: Path | None


@dataclass(frozen=True)
class SharedStore:
    """Where the tasks of one run meet."""

    store: Store
    reuses: bool
    """Whether results are taken from the cache."""
    code: str
    """The digest of the client's own source."""

    def put(self, model: LoadedModel, copy_all: bool = False) -> ModelHandle:
        with self.store.draft() as draft:
            manifest = make_manifest(model.graph, cache_at(self.store).files, draft, copy_all)
            draft.commit(manifest["digest"], {"model": manifest})
        # A copy goes by its own digest, since results that are cached for the original refer to the original's file.
        return ModelHandle(
            manifest["digest"], manifest["digest"] if copy_all else model.digest, model.graph.origin.path
        )

    def get(self, reference: ModelHandle) -> LoadedModel:
        try:
            if not (entry := self.store.read(reference.key)):
                raise ValueError("its entry is gone")
            return LoadedModel(
                assemble(entry["model"], self.store, cache_at(self.store).files, reference.path), reference.digest
            )
        except (OSError, ValueError) as error:
            raise OnnxchainError(
                f"a worker cannot read a model: {error}. It needs the cache and the models under the client's paths."
            ) from error

    def workspace(self) -> Workspace:
        if not (self.store.scratch and self.store.scratch.is_dir()):
            raise OnnxchainError(
                f"a worker does not see {self.store.root}. Set ONNXCHAIN_CACHE_DIR to a shared folder."
            )
        cache = cache_at(self.store)
        if cache.keys.code.source != self.code:
            raise OnnxchainError("a worker has another onnxchain than the client. Install the same, and restart it.")
        return Workspace(cache if self.reuses else None)


@functools.lru_cache(maxsize=4)
def cache_at(store: Store) -> Cache:
    """One for each run, so that a process hashes a file once however many tasks need it."""
    return Cache(store)


def build(
    site: SharedStore, models: Mapping[str, Model], sources: Mapping[OnnxFromPath, ModelHandle], checked: frozenset[str]
) -> dict[str, BuildResult[ModelHandle]]:
    made = site.workspace().build(models, {loader: site.get(source) for loader, source in sources.items()}, checked)
    return {name: replace(one, model=one.model and site.put(one.model)) for name, one in made.items()}  # type: ignore[arg-type, misc]


def run_check(site: SharedStore, check: Check, models: Sequence[ModelHandle], chain: object) -> CheckOutcome:
    return site.workspace().check(check, [site.get(model) for model in models], chain)
