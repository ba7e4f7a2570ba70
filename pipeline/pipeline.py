"""`Pipeline`, the Python interface for running a config file."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.document import Entry
from onnxchain.pipeline.execution.suite import Suite
from onnxchain.pipeline.reports.report import Report


class Pipeline:
    """The models to build and the checks to run, as a config file describes them. Create one with `from_yaml`."""

    def __init__(self, paths: Sequence[FilePath], overrides: Mapping[str, Entry]) -> None:
        self._suite = Suite(paths, overrides)

    @classmethod
    def from_yaml(cls, path: FilePath, /, **vars: Any) -> Self:
        """Read and validate a config. Keyword arguments override its `vars` and the variables of its matrix."""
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
        """Build the models, run the checks and return the report.

        A step, check or matrix entry that fails is recorded in the report and does not stop the others. The exception
        is a config without a matrix whose source is not a usable model: that raises `InputError` before anything is
        written.

        `update_goldens` records each golden again, from the first candidate that the config checks against it. `select`
        filters checks by name, like `-k` on the command line. `jobs` above 1 starts a local Dask cluster, and
        `scheduler` is the address of an existing one.
        """
        report = self._suite.run(update_goldens, select, cache, locate, jobs, scheduler)
        for model in report.models:
            for warning in model.warnings:
                logging.getLogger(__name__).warning("model %r: %s", model.name, warning)
        return report
