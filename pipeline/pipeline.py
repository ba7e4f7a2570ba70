"""Config files as something to run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.document import Entry
from onnxchain.pipeline.execution.suite import Suite
from onnxchain.pipeline.reports.report import Report


class Pipeline:
    """Models to make and checks to run on them. Get one from `from_yaml`."""

    def __init__(self, paths: Sequence[FilePath], overrides: Mapping[str, Entry]) -> None:
        self._suite = Suite(paths, overrides)

    @classmethod
    def from_yaml(cls, path: FilePath, /, **vars: Any) -> Self:
        """Read and check a config. Keyword arguments override its `vars`, and the variables of its matrix."""
        plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in vars.items()}
        return cls([path], {name: document.wrap(value, f"variable {name!r}") for name, value in plain.items()})

    def run(
        self,
        *,
        update_goldens: bool = False,
        select: str | None = None,
        cache: bool = True,
        locate: bool = True,
        jobs: int = 1,
        scheduler: str | None = None,
    ) -> Report:
        """Do the work. A step, check or entry of the matrix that fails is in the report, and does not stop the others.

        Without a matrix, a source that is no usable model raises `InputError` before anything is written.
        `update_goldens` records each golden anew, from the first candidate that the config gives it. `select` is as
        `-k`. `jobs` above 1 starts a local Dask cluster, and `scheduler` is the address of one that is running.
        """
        return self._suite.run(update_goldens, select, cache, locate, jobs, scheduler)
