"""The TensorRT backend, which builds and caches an engine for a model and its feeds."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import graph_fingerprint, require_file
from onnxchain.loaders.graph.target import TENSORRT, Target
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.trt import library
from onnxchain.runners.trt.config import CreateConfig
from onnxchain.runners.trt.engine_cache import CachedEngine
from onnxchain.runners.trt.engines import deserialize, engine_bytes_from_network
from onnxchain.runners.trt.network import load_plugins, network_from_onnx_bytes, plugin_paths
from onnxchain.runners.trt.profiles import Profile, profile_for
from onnxchain.runners.trt.runner import TrtRunner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrtBackend(Backend):
    """TensorRT or TensorRT-RTX. The engine is built for the shapes of the feeds, and cached."""

    builds_for_feeds: ClassVar[bool] = True

    precision: Literal["fp32", "tf32", "fp16", "bf16"] = "fp32"
    """The precision in which float32 ops may be computed. Only TensorRT 10 supports fp16 and bf16 here; with other
    versions, convert the model."""
    optimization_level: int | None = None
    """From 0, the fastest build, to 5, the fastest engine."""
    workspace: int | None = None
    """The limit in bytes on the temporary device memory that a layer may use."""
    plugins: Sequence[FilePath] | None = None
    """Shared libraries of plugins. Loading one runs its code."""
    cache: bool = True
    """Cache built engines on disk between runs."""
    shape_ranges: Mapping[str, Sequence[Sequence[int]]] | None = None
    """The minimum, optimal and maximum shape to build for, by input name. By default they are those of the feeds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in ("fp32", "tf32", "fp16", "bf16"):
            raise InputError(f"precision must be fp32, tf32, fp16 or bf16, not {self.precision!r}.")
        if self.optimization_level not in (None, *range(6)):
            raise InputError(f"optimization_level must be from 0 to 5, not {self.optimization_level}.")
        if self.workspace is not None and self.workspace < 0:
            raise InputError(f"workspace must be a number of bytes, not {self.workspace}.")
        self._given_profile()

    def _given_profile(self) -> Profile:
        profile = Profile()
        for name, shapes in (self.shape_ranges or {}).items():
            if len(shapes) != 3:
                raise InputError(f"shape_ranges needs three shapes for {name!r}: the minimum, optimal and maximum.")
            profile.add(name, *shapes)
        return profile

    def for_submodels(self) -> Backend:
        return replace(self, shape_ranges=None)

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        def engine() -> Any:
            library.require_supported_gpu()
            plan, was_cached = self._plan(model, feeds)
            if was_cached:
                with suppress(BackendError):  # a cached engine may not load, as after a driver update
                    return deserialize(plan)
                plan, _ = self._plan(model, feeds, rebuild=True)
            return deserialize(plan)

        return TrtRunner(engine)

    def target(self) -> Target:
        return TENSORRT

    def preset(self) -> str:
        return "fp16" if self.precision == "tf32" else self.precision  # TF32 has the mantissa of float16

    def check_build(self, model: Graph, feeds: Sequence[Feed]) -> str:
        self._plan(model, feeds)
        return library.version()

    def _plan(self, model: Graph, feeds: Sequence[Feed], rebuild: bool = False) -> tuple[bytes, bool]:
        """Return the serialized engine, built if necessary, and whether it was a cache hit."""
        paths = plugin_paths(self.plugins)
        for path in paths:  # the contents of the plugins are part of the cache key
            require_file(path)
        load_plugins(paths)
        # Parse even on a cache hit. Only the parser knows which inputs are shape tensors, whose values go into the
        # profile and so into the cache key.
        network = network_from_onnx_bytes(model, strongly_typed=self.precision in ("fp32", "tf32"))
        profile = profile_for(network[1], feeds, self._given_profile())
        cached = None
        if self.cache:
            plugins = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
            options = self.precision, self.optimization_level, self.workspace
            cached = CachedEngine([graph_fingerprint(model), profile, options, plugins])
            if not rebuild and (plan := cached.read()) is not None:
                return plan, True
        limits = {library.tensorrt().MemoryPoolType.WORKSPACE: self.workspace} if self.workspace is not None else None
        config = CreateConfig(
            tf32=self.precision == "tf32",
            fp16=self.precision == "fp16",
            bf16=self.precision == "bf16",
            profiles=[profile],
            memory_pool_limits=limits,
            builder_optimization_level=self.optimization_level,
        )
        _log.info("Building a TensorRT engine")
        plan = engine_bytes_from_network(network, config)
        if cached:
            cached.write(plan)
        return plan, False
