"""What every runner is, and how a config names one."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from onnxchain.errors import BackendError, InputError, OnnxchainError, one_line
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.inputs.feeds import Feed, check_feed

_serial = itertools.count()
_T = TypeVar("_T")


def needs_no_copies(infer_impl: _T) -> _T:
    """Declare that an `infer_impl` neither writes to its inputs nor reuses its output buffers.

    The mark is on the method, not on the class, so that a subclass which overrides the method does not inherit it.
    """
    vars(infer_impl)["needs_no_copies"] = True
    return infer_impl


class BaseRunner:
    """Runs one model. Use it as a context manager, and call `infer` within.

    A subclass implements `infer_impl` and `get_input_metadata_impl` and, if it holds anything,
    `activate_impl` and `deactivate_impl`.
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

    def get_input_metadata(self, use_numpy_dtypes: bool | None = None) -> TensorMetadata:
        """The inputs that a feed must have. Their types are numpy's, whatever the argument."""
        require_active(self)
        return self.get_input_metadata_impl()

    def infer(self, feed_dict: Mapping[str, Any], check_inputs: bool = True, **options: Any) -> dict[str, Any]:
        """The outputs by name. A later call does not overwrite them. `options` go to `infer_impl`."""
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
        """The inputs that a feed may leave out."""
        return TensorMetadata()

    def library_version(self) -> str | None:
        """The library that does the work, with its version. It is asked of an active runner."""
        return None

    def to_backend(self) -> tuple[Backend, ModelSource] | None:
        """A backend and a model that make an equal runner, if there are such."""
        return None


def require_active(runner: BaseRunner) -> None:
    if not runner.is_active:
        raise BackendError(f"{runner.name} is not active. Use it in a `with` block, or call activate() first.")


def _copied(value: _T) -> _T:
    if isinstance(value, dict):
        return cast("_T", {key: _copied(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast("_T", [_copied(item) for item in value])
    return cast("_T", value.copy()) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class Backend:
    """A kind of runner with its options: an entry under `runners` in a config. Its fields are the options."""

    seeds_random_ops: ClassVar[bool] = False
    """Whether a random op with a `seed` draws the same numbers in every new runner."""
    builds_for_feeds: ClassVar[bool] = False
    """Whether a runner takes only shapes like those of the feeds that it was made for."""

    isolate: bool = field(default=False, kw_only=True)
    """Run it in a process of its own, so that a crash fails only its check."""
    timeout: float | None = field(default=None, kw_only=True)
    """The most seconds for loading the model, and for each inference. It implies `isolate`."""
    python: FilePath | None = field(default=None, kw_only=True)
    """The interpreter, or the folder, of another environment to run it in. It implies `isolate`."""

    def __post_init__(self) -> None:
        require_timeout(self.timeout)

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        """An inactive runner for a model. The feeds are there for a backend that must know the shapes early."""
        raise NotImplementedError(f"{type(self).__name__} does not implement runner")

    def preset(self) -> str:
        """The tolerance preset for the lowest precision that these options bring to a float32 model."""
        return "fp32"

    def check_build(self, model: Graph, feeds: Sequence[Feed]) -> str | None:
        """Prepare the model as far as is possible without running it, and give the library's version."""
        with self.runner(model, feeds) as runner:
            return runner.library_version()


def require_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout}.")


def require_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}.")
