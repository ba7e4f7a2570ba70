"""What every runner is, and how a config names one."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from onnxchain.loaders.graph.errors import BackendError, OnnxchainError, one_line
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.metadata import TensorMetadata
from onnxchain.runners.feeds import Feed, check_feed

_serial = itertools.count()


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
            self.activate_impl()
            self.is_active = True

    def deactivate(self) -> None:
        """Free the model."""
        if self.is_active:
            self.is_active = False
            self.deactivate_impl()

    def get_input_metadata(self, use_numpy_dtypes: bool | None = None) -> TensorMetadata:
        """The inputs that a feed must have. Their types are numpy's, whatever the argument."""
        self._require_active()
        return self.get_input_metadata_impl()

    def infer(self, feed_dict: Mapping[str, Any], check_inputs: bool = True) -> dict[str, Any]:
        """The outputs by name. A later call does not overwrite them."""
        self._require_active()
        if check_inputs:
            check_feed(feed_dict, self.get_input_metadata_impl(), self._optional_inputs())
        self.inference_time, started = None, time.perf_counter()
        try:
            outputs = self.infer_impl(dict(feed_dict))
        except OnnxchainError:
            raise
        except Exception as error:
            raise BackendError(f"{self.name} failed: {type(error).__name__}: {one_line(error)}") from error
        if self.inference_time is None:
            self.inference_time = time.perf_counter() - started
        return outputs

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

    def _optional_inputs(self) -> TensorMetadata:
        """The inputs that a feed may leave out."""
        return TensorMetadata()

    def _require_active(self) -> None:
        if not self.is_active:
            raise BackendError(f"{self.name} is not active. Use it in a `with` block, or call activate() first.")


@dataclass(frozen=True)
class Backend:
    """A kind of runner with its options: an entry under `runners` in a config. Its fields are the options."""

    seeds_random_ops: ClassVar[bool] = False
    """Whether a random op with a `seed` draws the same numbers in every new runner."""

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        """An inactive runner for a model. The feeds are there for a backend that must know the shapes early."""
        raise NotImplementedError(f"{type(self).__name__} does not implement runner")

    def preset(self) -> str:
        """The tolerance preset for the lowest precision that these options bring to a float32 model."""
        return "fp32"
