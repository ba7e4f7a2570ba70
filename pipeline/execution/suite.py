"""Running several config files together, and choosing between local and cluster execution."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxchain import _system
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.cache import eviction
from onnxchain.pipeline.cache.cache import Cache
from onnxchain.pipeline.cache.store import Store, running
from onnxchain.pipeline.config import selection
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.config.document import Entry
from onnxchain.pipeline.config.files import read_configs
from onnxchain.pipeline.execution.run import Executor, KnownNames, Run
from onnxchain.pipeline.execution.workspace import Workspace
from onnxchain.pipeline.reports.report import Report
from onnxchain.runners.cache_folder import cache_folder

_log = logging.getLogger(__name__)


class Suite:
    """A set of config files, read with some of their variables overridden."""

    def __init__(self, paths: Sequence[FilePath], overrides: Mapping[str, Entry]) -> None:
        self.configs = read_configs([Path(path).expanduser() for path in paths], overrides)
        """One config for each file, or for each entry of a file's matrix."""
        self._overrides = overrides

    def run(
        self, update_goldens: bool, select: str | None, cache: bool, locate: bool, jobs: int, scheduler: str | None
    ) -> Report:
        """Run the selected checks and return the report. See `Pipeline.run` for the arguments."""
        if jobs < 1 or (jobs > 1 and scheduler):
            raise InputError("give either a number of jobs (1 or more) or a scheduler, not both.")
        configs = selection.select(self.configs, select)
        with open_executor(cache, jobs, scheduler) as executor:
            return self.start(executor, update_goldens, locate).report(configs)

    def start(self, executor: Executor, update_goldens: bool, locate: bool) -> Run:
        """Return a `Run` for these configs, without starting any work."""
        return Run(executor, KnownNames(self.configs), update_goldens, locate, self._command)

    def _command(self, config: Config, check: Check) -> str:
        words = ["onnxchain", "run", str(config.path)]
        for name, entry in self._overrides.items():
            if name in config.variables:
                value = entry.plain()
                words += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
        return _system.join_command([*words, "-k", check.name])


@contextmanager
def open_executor(cache: bool = True, jobs: int = 1, scheduler: str | None = None) -> Iterator[Executor]:
    """Yield an executor for this process or for a Dask cluster. The cache is pruned on exit, if it was opened."""
    with ExitStack() as stack:
        is_cluster = jobs > 1 or scheduler
        store = _open_store(stack, needed=bool(scheduler)) if cache or is_cluster else None
        if not is_cluster:
            yield Executor(Workspace(Cache(store) if store else None))
            return
        from onnxchain.pipeline.execution.cluster import cluster_executor

        if store is None or not cache:  # the workers still need a place to pass models through
            folder = stack.enter_context(_system.temporary_folder(store.scratch if store else None))
            store = Store(folder, folder)
        yield stack.enter_context(cluster_executor(store, cache, jobs, scheduler))


def _open_store(stack: ExitStack, needed: bool) -> Store | None:
    root, limit = cache_folder().absolute(), eviction.size_limit()

    def prune() -> None:
        with suppress(OSError):
            eviction.prune(root, limit)

    stack.callback(prune)
    try:
        return Store(root, stack.enter_context(running(root)))
    except OSError as error:
        problem = f"cannot use {root} as the cache: {error.strerror}. Set ONNXCHAIN_CACHE_DIR to another folder."
        if needed:
            raise InputError(problem) from error
        _log.warning("%s", problem)
        return None
