"""`Isolated`, a runner that delegates to a worker process, and functions that apply a backend's isolation options."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxchain import _system
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import hand_off
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies, require_timeout
from onnxchain.runners.inputs.feeds import Feed, model_inputs
from onnxchain.runners.isolation.process import Process
from onnxchain.runners.isolation.spec import backend_spec, find_interpreter
from onnxchain.runners.onnxrt import OnnxrtBackend


class Isolated(BaseRunner):
    """Wraps an inactive runner and runs it in a separate process, where a crash or a hang becomes a `BackendError`.

    `timeout` is the limit in seconds for loading, and for each inference. `python` is the interpreter or folder of
    another environment.

    The runners for ONNX Runtime, OpenVINO and the reference evaluator start in a new interpreter. Any other runner is
    copied by forking, so it cannot be combined with `python`, cannot use CUDA once this process has used it, and
    cannot be isolated on Windows.
    """

    def __init__(self, runner: BaseRunner, timeout: float | None = None, python: FilePath | None = None) -> None:
        if not isinstance(runner, BaseRunner):
            raise InputError(f"Isolated takes a runner, not {type(runner).__name__}.")
        require_timeout(timeout)
        super().__init__(runner.name)
        self._runner, self._timeout, self._python = runner, timeout, python
        self._library: str | None = None
        self._placement: list[str] = []

    def activate_impl(self) -> None:
        if self._runner.is_active:
            raise InputError(f"{self.name} is already active in this process. Isolate it before it is activated.")
        python = None if self._python is None else find_interpreter(self._python)
        recipe = self._runner.to_backend()
        spec = recipe and backend_spec(recipe[0], python is not None)
        if not spec and (python or not _system.CAN_FORK):
            cannot = f"run under {python}" if python else "be isolated on Windows, which cannot fork"
            raise InputError(
                f"{self.name} exists only in this process, so it cannot {cannot}. "
                "Use a Backend that is defined in a module, with plain values as its options."
            )
        graph = Evaluation([recipe[1]]).graph(recipe[1]) if recipe and spec else None
        if recipe and spec and graph and python and type(backend := recipe[0]) is OnnxrtBackend:
            graph, spec["session"] = backend.session_options(graph)
        self._process = Process(self._timeout, python, None if spec else self._load_in_fork)
        self._close = weakref.finalize(self, self._process.close)
        try:
            if graph and spec:
                self._load_in_new_interpreter(graph, spec)
            else:
                self._library, self._placement, *inputs = self._process.ask("load", None, "loading the model")
                self._required, self._optional = map(_from_plain, inputs)
        except BaseException:
            self._close()
            raise

    def _load_in_new_interpreter(self, graph: Graph, spec: dict[str, Any]) -> None:
        """Load the model in a new interpreter, which receives it as a file."""
        self._required, self._optional = model_inputs(graph), model_inputs(graph, with_default=True)
        deferred = self._runner if isinstance(self._runner, _Deferred) else None
        with hand_off(graph) as files:
            path = self._process.scratch / "model.onnx"
            path.write_bytes(files.model)
            spec |= {"model": path, "folder": files.folder, "feeds": list(deferred.feeds) if deferred else []}
            spec["build_only"] = bool(deferred and deferred.build_only)
            self._library, self._placement = self._process.ask("load", spec, "loading the model")

    def _load_in_fork(self, _: object) -> tuple[BaseRunner | None, Any]:
        """Activate the runner inside the forked process. Return it with what it says of itself."""
        runner = self._runner
        if isinstance(runner, _Deferred):
            if runner.build_only:
                return None, (runner.backend.check_build(runner.graph, runner.feeds), [], {}, {})
            runner = runner.backend.runner(runner.graph, runner.feeds)
        runner.activate()
        try:
            required = runner.get_input_metadata()
        except NotImplementedError:  # checks do not need input metadata, so a runner may omit it
            required = TensorMetadata()
        inputs = _to_plain(required), _to_plain(runner.get_optional_input_metadata())
        return runner, (runner.library_version(), runner.placement_warnings(), *inputs)

    def deactivate_impl(self) -> None:
        self._close()

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._required

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        outputs, self.inference_time = self._process.ask("infer", feed_dict, "running the model")
        return dict(outputs)

    def get_optional_input_metadata(self) -> TensorMetadata:
        return self._optional

    def placement_warnings(self) -> list[str]:
        return list(self._placement)

    def library_version(self) -> str | None:
        return self._library


class _Deferred(BaseRunner):
    """A placeholder for a backend's runner, so that even the runner's construction happens in the worker process."""

    def __init__(self, backend: Backend, graph: Graph, feeds: Sequence[Feed], build_only: bool = False) -> None:
        super().__init__(type(backend).__name__)
        self.backend, self.graph, self.feeds, self.build_only = backend, graph, feeds, build_only

    def to_backend(self) -> tuple[Backend, ModelSource]:
        return self.backend, self.graph


def make_runner(backend: Backend, graph: Graph, feeds: Sequence[Feed]) -> BaseRunner:
    """Create an inactive runner for the backend, wrapped in `Isolated` if the backend's options ask for that."""
    if not backend.is_isolated:
        return backend.runner(graph, feeds)
    return Isolated(_Deferred(backend, graph, feeds), backend.timeout, backend.python)


def build(backend: Backend, graph: Graph, feeds: Sequence[Feed]) -> str | None:
    """Call the backend's `check_build`, in a worker process if its options ask for that. Return the library version."""
    if not backend.is_isolated:
        return backend.check_build(graph, feeds)
    with Isolated(_Deferred(backend, graph, feeds, build_only=True), backend.timeout, backend.python) as runner:
        return runner.library_version()


def _to_plain(metadata: TensorMetadata) -> dict[str, Any]:
    """Convert metadata to values that a `Channel` can send. A dtype is sent as an empty array of that type."""
    return {name: (None if dtype is None else np.empty(0, dtype), shape) for name, (dtype, shape) in metadata.items()}


def _from_plain(plain: dict[str, Any]) -> TensorMetadata:
    metadata = TensorMetadata()
    for name, (empty, shape) in plain.items():
        metadata.add(name, None if empty is None else empty.dtype, shape)
    return metadata
