"""Building models and running checks on a Dask cluster."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

from onnxchain import _system
from onnxchain.errors import OnnxchainError, import_extra, one_line
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.pipeline.cache.store import Store
from onnxchain.pipeline.config.chains import Config, Model, steps_behind
from onnxchain.pipeline.config.checks import Check, GoldenFile
from onnxchain.pipeline.config.saved_files import saves
from onnxchain.pipeline.execution import cluster_tasks
from onnxchain.pipeline.execution.run import BuildTask, CheckTask, Executor, checked_models
from onnxchain.pipeline.execution.workspace import BuildResult, CheckOutcome, Workspace, failed
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.runners.base import Backend

_log = logging.getLogger(__name__)
GPU = "GPU"
WAIT_SECONDS = 30.0
"""The seconds to wait for a scheduler, or for a worker that can take a task."""
_LOOPBACK = "127.0.0.1"


class _KilledError(OnnxchainError):
    """The scheduler gave up on a task because its workers kept dying."""


@contextmanager
def cluster_executor(store: Store, reuses: bool, jobs: int, scheduler: str | None) -> Iterator[Executor]:
    """Yield an executor for the cluster at `scheduler`, or for a new local cluster of `jobs` workers.

    Models are passed through `store`. `reuses` says whether cached results are used too.
    """
    distributed = import_extra("distributed", "dask")
    with ExitStack() as stack:
        _log.info("Connecting to %s", scheduler or f"{jobs} new workers")
        try:
            address = scheduler or _local_cluster(distributed, jobs, stack)
            client = stack.enter_context(distributed.Client(address, timeout=WAIT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise OnnxchainError(f"cannot reach the Dask scheduler {scheduler or ''}: {one_line(error)}") from error
        code = cluster_tasks.cache_at(store).keys.code.source
        yield _ClusterExecutor(client, cluster_tasks.SharedStore(store, reuses, code))


def _local_cluster(distributed: Any, jobs: int, stack: ExitStack) -> Any:
    cluster = distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        memory_limit=None,
        host=_LOOPBACK,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
        local_directory=str(stack.enter_context(_system.temporary_folder())),
        silence_logs=logging.CRITICAL,
    )
    stack.enter_context(cluster)
    # Only one worker has the GPU resource, so GPU tasks run one at a time.
    options = {**cluster.new_spec["options"], "resources": {GPU: 1}}
    cluster.worker_spec["gpu"] = {**cluster.new_spec, "options": options}
    cluster.scale(jobs)
    return cluster


class _ClusterExecutor(Executor):
    """Submits builds and checks as Dask tasks."""

    def __init__(self, client: Any, shared_store: cluster_tasks.SharedStore) -> None:
        super().__init__(Workspace(cluster_tasks.cache_at(shared_store.store) if shared_store.reuses else None))
        self._client = client
        self._shared_store = shared_store
        self._running: list[tuple[Any, bool]] = []
        self._recordings: dict[str, CheckTask] = {}
        self._no_worker_since: dict[bool, float] = {}

    def waves(self, configs: Sequence[Config]) -> Iterator[Sequence[Config]]:
        """Batch the configs. A new batch starts when a config and an earlier one use a file that either writes."""
        wave: list[Config] = []
        written: dict[str, object] = {}
        read: set[str] = set()
        for config in configs:
            writes, reads = dict(saves(config)), {os.path.realpath(loader.path) for _, loader in config.sources}
            overwrites = any(path in read or written.get(path, step) != step for path, step in writes.items())
            if overwrites or any(path in written for path in reads):
                yield wave
                wave, written, read = [], {}, set()
            wave.append(config)
            written |= writes
            read |= reads
        yield wave

    def build(self, config: Config, sources: Mapping[OnnxFromPath, LoadedModel]) -> BuildTask:
        written, checked = dict(saves(config)), checked_models(config)
        # Copy the weights of a source that the config overwrites, since a reference to that file would go stale.
        overwritten = {loader for loader in sources if os.path.realpath(loader.path) in written}
        handles = {loader: self._shared_store.put(model, loader in overwritten) for loader, model in sources.items()}
        started = []
        for models in _groups(config.models):
            steps = steps_behind(model.chain for model in models.values())
            group_sources = {step: handles[step] for step in steps if step.__class__ is OnnxFromPath}
            # A step only describes its target, or else tries whether that runs.
            used = (value for step in steps for name, value in vars(step).items() if name != "target")
            gpu = any(isinstance(value, Backend) and value.target().device == "gpu" for value in used)
            kept = checked.intersection(models)
            work = functools.partial(cluster_tasks.build, self._shared_store, models, group_sources, kept)
            started.append((models, self._submit(work, gpu)))

        def gather() -> dict[str, BuildResult[Any]]:
            results: dict[str, BuildResult[Any]] = {}
            for models, task in started:
                try:
                    results |= task()
                except OnnxchainError as error:
                    results |= dict.fromkeys(models, BuildResult(error=str(error), exit_code=error.exit_code))
            return results

        return gather

    def check(self, check: Check, models: Sequence[Any], chain: object) -> CheckTask:
        work = functools.partial(cluster_tasks.run_check, self._shared_store, check, models, chain)
        gpu = any(side.backend.target().device == "gpu" for side in check.sides)
        golden = os.path.realpath(check.reference.path) if isinstance(check.reference, GoldenFile) else ""
        if golden in self._recordings:
            self._recordings.pop(golden)()
        is_timed = check.criteria.max_slowdown is not None  # concurrent tasks would skew the timing
        task = None if is_timed else self._submit(work, gpu)

        @functools.cache
        def result() -> CheckOutcome:
            try:
                outcome: CheckOutcome = (task or self._submit_alone(work, gpu))()
            except OnnxchainError as error:
                return failed(check, str(error), error.exit_code)
            _log.info("%s: %s", outcome.result.verdict.value, check.name)
            return outcome

        if check.records:
            self._recordings[golden] = result
        return result

    def _submit(self, work: Callable[[], Any], gpu: bool, is_alone: bool = False) -> Callable[[], Any]:
        if self._client.status != "running":
            return _raise_connection_lost
        # If a worker dies, the scheduler retries its task on another worker.
        key = f"onnxchain-{os.urandom(8).hex()}"
        future = self._client.submit(work, key=key, resources={GPU: 1} if gpu else None)
        self._running.append((future, gpu))

        def result() -> Any:
            try:
                return self._result(future, gpu)
            except _KilledError:
                if is_alone:
                    raise
                # The scheduler also fails tasks that were only queued behind a crashing one, so retry this one alone.
                return self._submit_alone(work, gpu)()

        return result

    def _submit_alone(self, work: Callable[[], Any], gpu: bool) -> Callable[[], Any]:
        """Wait for all other tasks to end, then submit this one."""
        while self._running:
            self._wait(*self._running.pop())
        return self._submit(work, gpu, is_alone=True)

    def _result(self, future: Any, gpu: bool) -> Any:
        import distributed

        while self._wait(future, gpu):
            try:
                return future.result(timeout=WAIT_SECONDS)
            except CancelledError:
                _raise_connection_lost()
            except OnnxchainError:
                raise
            except Exception as error:
                if isinstance(error, TimeoutError) and future.status != "error":
                    continue  # the worker died before it returned the result
                if isinstance(error, distributed.KilledWorker):
                    raise _KilledError("every worker that took this task died. It may crash its backend.") from error
                raise OnnxchainError(f"on the cluster: {type(error).__name__}: {one_line(error)}") from error
        future.cancel()
        remedy = f' Start one with --resources "{GPU}=1".' if gpu else ""
        worker = "worker with a GPU" if gpu else "worker"
        raise OnnxchainError(f"for {WAIT_SECONDS:g} s the cluster has had no {worker}.{remedy}")

    def _wait(self, future: Any, gpu: bool) -> bool:
        """Wait for a task to end. Return False if no worker can take it, where Dask itself would wait forever."""
        import distributed

        while not future.done():
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            if any(not gpu or worker["resources"].get(GPU, 0) >= 1 for worker in workers):
                self._no_worker_since.pop(gpu, None)
            elif time.monotonic() - self._no_worker_since.setdefault(gpu, time.monotonic()) > WAIT_SECONDS:
                return False
            with suppress(TimeoutError, CancelledError), self._client.as_current():
                distributed.wait([future], timeout=1)
        return True


def _raise_connection_lost() -> NoReturn:
    """Report a broken connection. Dask then cancels every task, and does not resume them."""
    raise OnnxchainError("the connection to the Dask scheduler was lost.")


def _groups(models: Mapping[str, Model]) -> list[dict[str, Model]]:
    """Group the models that share a step, so that no step runs twice. Sharing only a source file does not count."""
    group_of: dict[int, dict[str, Model]] = {}
    steps_of: dict[int, list[int]] = {}
    groups: dict[int, dict[str, Model]] = {}
    for name, model in models.items():
        steps = [id(step) for step in steps_behind([model.chain]) if step.__class__ is not OnnxFromPath]
        group, *others = {id(group_of[s]): group_of[s] for s in steps if s in group_of}.values() or [{}]
        for other in others:
            group |= groups.pop(id(other))
            steps += steps_of.pop(id(other))
        group[name], groups[id(group)] = model, group
        steps_of.setdefault(id(group), []).extend(steps)
        group_of |= dict.fromkeys(steps, group)
    return list(groups.values())
