"""Building, loading and saving TensorRT engines."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Evaluation, Upstream
from onnxchain.loaders.graph.io import require_file
from onnxchain.loaders.graph.weights import write_file
from onnxchain.runners.trt import library
from onnxchain.runners.trt.config import CreateConfig


@dataclass(frozen=True)
class _Build:
    """The options and the build step that `EngineBytesFromNetwork` and `EngineFromNetwork` share."""

    network: Any
    """`(builder, network)`, with or without the parser, or a loader that gives them."""
    config: Any = None
    """An `IBuilderConfig`, or a callable such as `CreateConfig` that makes one from the builder and the network."""
    save_timing_cache: FilePath | None = None
    """Where to write the timing cache, if the build has one."""

    def sources(self) -> tuple[Any, ...]:
        return (self.network,)

    def _serialized(self, upstream: Upstream) -> bytes:
        parts = upstream.value(self.network)
        if not isinstance(parts, tuple | list) or len(parts) < 2:
            raise InputError(f"expected a network, as NetworkFromOnnxPath gives it, not {type(parts).__name__}.")
        builder, network = parts[:2]
        config = CreateConfig() if self.config is None else self.config
        config = config(builder, network) if callable(config) else config
        library.forget_errors()
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise library.failure("cannot build an engine")
        if self.save_timing_cache and not library.is_rtx() and (timings := config.get_timing_cache()):
            write_file(Path(self.save_timing_cache).expanduser(), [bytes(timings.serialize())])
        return bytes(plan)


@dataclass(frozen=True)
class EngineBytesFromNetwork(_Build, Loader[bytes]):
    """Build a serialized engine. With TensorRT-RTX this needs no GPU."""

    def load(self, upstream: Upstream) -> bytes:
        return self._serialized(upstream)


@dataclass(frozen=True)
class EngineFromNetwork(_Build, Loader[Any]):
    """Build an engine and load it on the GPU."""

    runtime: Any = None
    """The `trt.Runtime` to load it with."""

    def load(self, upstream: Upstream) -> Any:
        library.require_supported_gpu("load an engine")
        return deserialize(self._serialized(upstream), self.runtime)


@dataclass(frozen=True)
class EngineFromBytes(Loader[Any]):
    """Load a serialized engine on the GPU. An engine holds code: load only those that you trust."""

    serialized_engine: Any
    """The bytes, or a loader that gives them."""
    runtime: Any = None
    """The `trt.Runtime` to load it with."""

    def sources(self) -> tuple[Any, ...]:
        return (self.serialized_engine,)

    def load(self, upstream: Upstream) -> Any:
        return deserialize(upstream.value(self.serialized_engine), self.runtime)


@dataclass(frozen=True)
class EngineFromPath(Loader[Any]):
    """Load an engine file on the GPU. An engine holds code: load only those that you trust."""

    path: Any
    """The file, or a callable that gives its path."""
    runtime: Any = None
    """The `trt.Runtime` to load it with."""

    def load(self, upstream: Upstream) -> Any:
        path = Path(Evaluation([self.path]).result(self.path)).expanduser()  # type: ignore[arg-type]
        require_file(path)
        return deserialize(path.read_bytes(), self.runtime)


@dataclass(frozen=True)
class BytesFromEngine(Loader[bytes]):
    """Serialize an engine."""

    engine: Any
    """An engine, or a loader that gives one."""

    def sources(self) -> tuple[Any, ...]:
        return (self.engine,)

    def load(self, upstream: Upstream) -> bytes:
        return _bytes_of(upstream.value(self.engine))


@dataclass(frozen=True)
class SaveEngine(Loader[Any]):
    """Write an engine to a file atomically, and return the engine."""

    engine: Any
    """An engine, or a loader that gives one. A serialized engine is also accepted, and needs no GPU."""
    path: FilePath

    def sources(self) -> tuple[Any, ...]:
        return (self.engine,)

    def load(self, upstream: Upstream) -> Any:
        engine = upstream.value(self.engine)
        write_file(Path(self.path).expanduser(), [_bytes_of(engine)])
        return engine


bytes_from_engine = immediate(BytesFromEngine)
engine_bytes_from_network = immediate(EngineBytesFromNetwork)
engine_from_bytes = immediate(EngineFromBytes)
engine_from_network = immediate(EngineFromNetwork)
engine_from_path = immediate(EngineFromPath)
save_engine = immediate(SaveEngine)


def deserialize(plan: Any, runtime: Any = None) -> Any:
    """Load a serialized engine on the GPU, with the given `trt.Runtime` or a new one."""
    trt = library.tensorrt()
    library.require_supported_gpu("load an engine")
    trt.init_libnvinfer_plugins(library.logger(), "")
    with library.explained("cannot start"):
        runtime = runtime or trt.Runtime(library.logger())
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise library.failure("cannot load the engine")
    return engine


def _bytes_of(engine: Any) -> bytes:
    try:
        return bytes(memoryview(engine.serialize() if hasattr(engine, "serialize") else engine))
    except TypeError:
        raise InputError(f"expected an engine, not {type(engine).__name__}.") from None
