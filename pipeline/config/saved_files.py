"""Detecting conflicts between the files that a config saves and the files that it reads.

Sources are opened before any step runs, so reading a file that the config also saves would give its old content.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from onnxchain.loaders.base import FilePath
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.save_bytes import SaveBytes
from onnxchain.loaders.save_onnx import SaveOnnx
from onnxchain.pipeline.config.chains import Config, steps_behind
from onnxchain.pipeline.config.checks import Check, ModelOnRunner
from onnxchain.pipeline.config.document import Entry

SAVING_STEPS = (SaveOnnx, SaveBytes)


class SavedFiles:
    """Tracks the files that one config saves, while the config is being parsed."""

    def __init__(self) -> None:
        self._savers: dict[str, SaveOnnx | SaveBytes] = {}

    def saver_of(self, path: FilePath) -> SaveOnnx | SaveBytes | None:
        """Return the step that saves to this path, if there is one."""
        return self._savers.get(os.path.realpath(path))

    def add(self, entry: Entry, step: SaveOnnx | SaveBytes) -> None:
        """Register a saving step. Two steps may save to one path only if they are in the same chain."""
        other = self.saver_of(step.path)
        if other is not None and not any(earlier is other for earlier in steps_behind([step])):
            raise entry.error(f"another model is saved as {step.path} too. Give each a path of its own.")
        self._savers[os.path.realpath(step.path)] = step

    def require_fresh_sources(self, config: Config) -> None:
        """Reject a source file that the config also saves, unless the chain that saves it starts from that file."""
        for entry, loader in config.sources:
            saver = self.saver_of(loader.path)
            if saver is not None and loader not in steps_behind([saver]):
                raise entry.error(f"{loader.path} would be read before this config saves it. Name that model instead.")

    def require_two_models(self, entry: Entry, check: Check, config: Config) -> None:
        """Reject a check that seems to compare a new model with an old file, but would compare a model with itself."""
        reference, chain = check.reference, config.models[check.candidate.model].chain
        if isinstance(reference, ModelOnRunner) and reference.backend == check.candidate.backend:
            named = config.models[reference.model]
            is_saved_path = isinstance(named.chain, SAVING_STEPS) and named.origin == reference.model
            if is_saved_path and any(step is named.chain for step in config.models[check.candidate.model].steps):
                raise entry.error(
                    f"the reference {reference.model} is what the candidate saves. To check against the old file, "
                    "put Verify with that reference before the save."
                )
        if isinstance(chain, OnnxFromPath) and self.saver_of(chain.path):
            raise entry.error(
                f"the candidate would be {chain.path} as it is before this config saves over it. "
                "Name the model that is saved."
            )


def saves(config: Config) -> Iterator[tuple[str, object]]:
    """Yield the real path of each file that a config writes, with the step that writes it."""
    for model in config.models.values():
        for step in model.steps:
            if isinstance(step, SAVING_STEPS):
                yield os.path.realpath(step.path), step


def require_own_files(configs: list[Config], matrix: Entry) -> None:
    """Reject a matrix whose entries save different models to one path, or overwrite a file that another reads."""
    writers: dict[str, tuple[Config, object]] = {}
    for config in configs:
        for path, step in dict(saves(config)).items():
            first, other = writers.setdefault(path, (config, step))
            if first is not config and other != step:
                name = next(name for name, label in config.matrix.items() if label != first.matrix[name])
                raise matrix.error(
                    f"entries of the matrix save different models as {path}. "
                    f"Put ${{{name}.name}} in that path, or ${{{name}.stem}} for a file's name."
                )
    for config in configs:
        for _, loader in config.sources:
            if writers.get(os.path.realpath(loader.path), (config,))[0] is not config:
                raise matrix.error(f"an entry of the matrix saves over {loader.path}, which another reads.")
