"""The base classes: `BaseRunner` runs one model, and `Backend` holds the options that runners are created from."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar, cast

import numpy as np

from onnxchain.errors import BackendError, InputError, OnnxchainError, one_line
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.target import TargetSource
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runner_types import load_backend
from onnxchain.runners.inputs.feeds import Feed, check_feed
from onnxchain.runners.inputs.generated.reach import Reach, reach_of
from onnxchain.runners.kernels import Kernel

_serial = itertools.count()
_T = TypeVar("_T")


def needs_no_copies(infer_impl: _T) -> _T:
    """Declare that an `infer_impl` neither writes to its inputs nor reuses its output buffers.

    The mark is on the method, not on the class, so that a subclass which overrides the method does not inherit it.
    """
    vars(infer_impl)["needs_no_copies"] = True
    return infer_impl


class BaseRunner:
    """Runs one model. Use it as a context manager, and call `infer` inside the `with` block.

    A subclass implements `infer_impl` and `get_input_metadata_impl`. If it holds resources, such as a session, it also
    implements `activate_impl` and `deactivate_impl`.
    """

    def __init__(self, name: str | None = None, prefix: str | None = None) -> None:
        self.name = name or f"{prefix or 'runner'}-{next(_serial)}"
        self.is_active = False
        self.inference_time: float | None = None
        """The seconds that the last inference took. `infer_impl` may set it, to leave out its own overhead."""

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *exception: object) -> None:
        self.deactivate()

    def activate(self) -> None:
        """Load the model."""
        if not self.is_active:
            try:
                self.activate_impl()
            except OnnxchainError:
                raise
            except Exception as error:
                raise BackendError(f"{self.name} cannot start: {type(error).__name__}: {one_line(error)}") from error
            self.is_active = True

    def deactivate(self) -> None:
        """Free the model."""
        if self.is_active:
            self.is_active = False
            self.deactivate_impl()

    def reset(self) -> None:
        """Forget all earlier calls of `infer`. By default, the runner is deactivated and activated again.

        Override this if the runner has state that activation does not clear, or can clear it more cheaply.
        """
        self.deactivate()
        self.activate()

    def get_input_metadata(self, use_numpy_dtypes: bool | None = None) -> TensorMetadata:
        """Return the types and shapes of the required inputs.

        The types are always numpy dtypes: `use_numpy_dtypes` is ignored.
        """
        require_active(self)
        return self.get_input_metadata_impl()

    def infer(self, feed_dict: Mapping[str, Any], check_inputs: bool = True, **options: Any) -> dict[str, Any]:
        """Run the model on one feed, and return the outputs by name.

        A later call does not overwrite the returned arrays. `options` are passed to `infer_impl`.
        """
        require_active(self)
        if check_inputs:
            check_feed(feed_dict, self.get_input_metadata_impl(), self.get_optional_input_metadata())
        # A user's runner may write to its inputs or reuse its buffers, which would falsify a comparison.
        is_safe = getattr(self.infer_impl, "needs_no_copies", False)
        feed = dict(feed_dict) if is_safe else _copied(dict(feed_dict))
        self.inference_time, started = None, time.perf_counter()
        try:
            outputs = self.infer_impl(feed, **options)
        except OnnxchainError:
            raise
        except Exception as error:
            raise BackendError(f"{self.name} failed: {type(error).__name__}: {one_line(error)}") from error
        if self.inference_time is None:
            self.inference_time = time.perf_counter() - started
        return outputs if is_safe else _copied(outputs)

    def last_inference_time(self) -> float | None:
        return self.inference_time

    def activate_impl(self) -> None:
        pass

    def deactivate_impl(self) -> None:
        pass

    def get_input_metadata_impl(self) -> TensorMetadata:
        raise NotImplementedError(f"{type(self).__name__} does not implement get_input_metadata_impl")

    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} does not implement infer_impl")

    def get_optional_input_metadata(self) -> TensorMetadata:
        """Return the types and shapes of the inputs that a feed may leave out."""
        return TensorMetadata()

    def library_version(self) -> str | None:
        """Return the name and version of the inference library, if known. Called only on an active runner."""
        return None

    def placement_warnings(self) -> list[str]:
        """Describe the parts of the model that do not run where they were asked to. Called only on an active runner."""
        return []

    def to_backend(self) -> tuple[Backend, ModelSource] | None:
        """Return a backend and a model from which an equivalent runner can be created, or None if there are none."""
        return None


def require_active(runner: BaseRunner) -> None:
    """Raise `BackendError` unless the runner has been activated."""
    if not runner.is_active:
        raise BackendError(f"{runner.name} is not active. Use it in a `with` block, or call activate() first.")


def _copied(value: _T) -> _T:
    """Return `value` with every array copied, including arrays nested in dicts and lists."""
    if isinstance(value, dict):
        return cast("_T", {key: _copied(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast("_T", [_copied(item) for item in value])
    return cast("_T", value.copy()) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class Backend(TargetSource):
    """A runner type with its options, which are the dataclass fields. Each entry under `runners` in a config is one."""

    seeds_random_ops: ClassVar[bool] = False
    """Whether a random op with a `seed` attribute generates the same numbers in every new runner."""
    builds_for_feeds: ClassVar[bool] = False
    """Whether a runner is built for the shapes of the feeds passed to `runner`, and may reject other shapes."""

    isolate: bool = field(default=False, kw_only=True)
    """Run the backend in a separate process, so that a crash fails only the check that uses it."""
    timeout: float | None = field(default=None, kw_only=True)
    """The time limit in seconds for loading the model, and for each inference. Implies `isolate`."""
    python: FilePath | None = field(default=None, kw_only=True)
    """Run the backend in another Python environment, given by its interpreter or its folder. Implies `isolate`."""

    def __post_init__(self) -> None:
        require_timeout(self.timeout)

    @property
    def is_isolated(self) -> bool:
        return self.isolate or self.timeout is not None or self.python is not None

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        """Create an inactive runner for a model. `feeds` is for backends that need the input shapes at build time."""
        raise NotImplementedError(f"{type(self).__name__} does not implement runner")

    def reach(self, model: Graph) -> Reach:
        """Return what a model asks of generated feeds when it runs here."""
        return reach_of(model)

    def preset(self) -> str:
        """Return the tolerance preset for the lowest precision in which these options may run a float32 model."""
        return "fp32"

    def optimizing(self, level: Literal["none", "basic", "extended"]) -> Backend:
        """Return this backend with its graph optimizer turned down, if it has such levels."""
        return self

    def on_one_thread(self) -> Backend:
        """Return this backend as it is timed best: on one thread, if it has such an option."""
        return replace(self, threads=1) if hasattr(self, "threads") else self  # type: ignore[call-arg]

    def for_submodels(self) -> Backend:
        """Return the backend that runs a few nodes cut from a model, without the demands made of a whole model."""
        return self

    def profile(self, model: Graph, feeds: Sequence[Feed], runs: int) -> list[Kernel]:
        """Run a model on each feed, `runs` times after a warm-up, and return the time of each kernel."""
        raise InputError("this runner has no profiler. Use onnxruntime or openvino.")

    def check_build(self, model: Graph, feeds: Sequence[Feed]) -> str | None:
        """Load or compile the model without running it, and return the inference library's version."""
        with self.runner(model, feeds) as runner:
            return runner.library_version()


BackendLike: TypeAlias = str | Mapping[str, Any] | Backend | None
"""The name of a runner type, a mapping with a `type` and its options, or a `Backend`. None means ONNX Runtime."""


def as_backend(runner: BackendLike) -> Backend:
    return load_backend(runner, Backend)


def require_timeout(timeout: float | None) -> None:
    """Raise `InputError` unless `timeout` is None or a positive, finite number."""
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout}.")


def require_threads(threads: int | None) -> None:
    """Raise `InputError` unless `threads` is None or at least 1."""
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}.")
