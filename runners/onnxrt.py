"""ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Evaluation, Upstream
from onnxchain.loaders.graph import dtypes, ort
from onnxchain.loaders.graph.errors import BackendError, InputError, listed, nearest
from onnxchain.loaders.graph.handoff import handoff
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.metadata import TensorMetadata
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.feeds import Feed

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]
"""A name such as `cuda` or `CUDAExecutionProvider`, alone or with its settings."""

_SUFFIX = "ExecutionProvider"
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


@dataclass(frozen=True)
class SessionFromOnnx(Loader[Any]):
    """Make an `onnxruntime.InferenceSession`. It reads the weights from the files, not through Python."""

    model_bytes: ModelSource
    """The model, in any form."""
    providers: Sequence[Provider] | None = None
    """In order of preference. One that is missing is an error. The default is the CPU."""
    graph_optimization_level: Any = None
    """`none`, `basic`, `extended`, `all` (the default) or an `onnxruntime.GraphOptimizationLevel`."""
    threads: int | None = None
    """The threads that one op may use. The default is one for each core."""
    custom_op_libraries: Sequence[FilePath] | None = None
    """Shared libraries that implement custom ops. Loading one runs its code."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model_bytes,)

    def load(self, upstream: Upstream) -> Any:
        providers, options = _resolve_providers(self.providers or ["cpu"]), self._options()
        with handoff(upstream.graph(self.model_bytes)) as files:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(files.folder))
            try:
                for library in self.custom_op_libraries or ():
                    options.register_custom_ops_library(str(library))
                session = ort.runtime().InferenceSession(files.model, options, providers=providers, enable_fallback=0)
            except Exception as error:
                raise BackendError(f"ONNX Runtime cannot load the model: {ort.explain(error)}") from error
        if missing := [name for name, _ in providers if name not in session.get_providers()]:
            raise BackendError(f"ONNX Runtime could not start {listed(missing)}. Check the device and its libraries.")
        return session

    def _options(self) -> Any:
        options, level = ort.quiet_options(), self.graph_optimization_level
        if isinstance(level, str):
            if level not in _LEVELS:
                raise InputError(f"unknown optimization level {level!r}.{nearest(level, _LEVELS)}")
            level = getattr(ort.runtime().GraphOptimizationLevel, _LEVELS[level])
        if level is not None:
            options.graph_optimization_level = level
        options.intra_op_num_threads = self.threads or 0
        return options


session_from_onnx = immediate(SessionFromOnnx)


def _resolve_providers(providers: Sequence[Provider]) -> list[tuple[str, dict[str, Any]]]:
    asked: list[tuple[str, Mapping[str, Any]]] = []
    for entry in [providers] if isinstance(providers, str) else providers:
        asked += [(entry, {})] if isinstance(entry, str) else entry.items() if isinstance(entry, Mapping) else [entry]
    available = {name.removesuffix(_SUFFIX).lower(): name for name in ort.runtime().get_available_providers()}
    resolved = []
    for name, settings in asked:
        short = name.lower().removesuffix(_SUFFIX.lower())
        if short not in available:
            raise BackendError(f"this ONNX Runtime has no provider {name!r}, only {listed(available.values())}.")
        resolved.append((available[short], dict(settings)))
    return resolved


class OnnxrtRunner(BaseRunner):
    """Runs a model on ONNX Runtime."""

    def __init__(self, sess: Any, name: str | None = None) -> None:
        """`sess` is a session, a callable that returns one, or a model in any form."""
        super().__init__(name, "onnxruntime")
        self._source = sess
        self.sess: Any = None

    def activate_impl(self) -> None:
        made = Evaluation([self._source]).result(self._source)
        self.sess = made if hasattr(made, "get_providers") else session_from_onnx(made)  # type: ignore[arg-type]

    def deactivate_impl(self) -> None:
        self.sess = None

    def get_input_metadata_impl(self) -> TensorMetadata:
        return _metadata(arg for arg in self.sess.get_inputs() if not arg.type.startswith("optional"))

    def _optional_inputs(self) -> TensorMetadata:
        optional = [arg for arg in self.sess.get_inputs() if arg.type.startswith("optional")]
        return _metadata(optional + self.sess.get_overridable_initializers())

    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        try:
            return ort.run(self.sess, feed_dict)
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed: {ort.explain(error)}") from error


def _metadata(args: Any) -> TensorMetadata:
    metadata = TensorMetadata()
    for arg in args:
        dtype = ort.element_type(arg.type)
        # It gives an empty shape both for a scalar and for an unknown rank.
        metadata.add(arg.name, dtypes.to_numpy(dtype) if dtype else None, arg.shape or None if dtype else None)
    return metadata


@dataclass(frozen=True)
class OnnxrtBackend(Backend):
    """ONNX Runtime."""

    seeds_random_ops: ClassVar[bool] = True

    providers: Sequence[Provider] | None = None
    """In order of preference: `cuda`, or with settings `{cuda: {device_id: 1}}`. The default is the CPU."""
    optimization_level: Literal["none", "basic", "extended", "all"] = "all"
    """How far it rewrites the graph before it runs."""
    threads: int | None = None
    """The threads that one op may use. The default is one for each core."""
    custom_op_libraries: Sequence[FilePath] | None = None
    """Shared libraries that implement custom ops. Loading one runs its code."""

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        session = SessionFromOnnx(
            model, self.providers, self.optimization_level, self.threads, self.custom_op_libraries
        )
        return OnnxrtRunner(session)
