"""The session loader, runner and backend for ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from onnxchain import _system
from onnxchain.errors import BackendError
from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Evaluation, Upstream, has_own_call_impl
from onnxchain.loaders.graph import Graph, dtypes, ort
from onnxchain.loaders.graph.io import hand_off
from onnxchain.loaders.graph.target import Target
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies, require_threads
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.kernels import Kernel, read_onnxrt_profile
from onnxchain.runners.onnxrt_session import open_session
from onnxchain.runners.providers.placement import fallback_warnings
from onnxchain.runners.providers.settings import Provider, lowest_precision, provider_settings
from onnxchain.runners.providers.targets import provider_target
from onnxchain.runners.size_nodes import with_size_nodes


@dataclass(frozen=True)
class SessionFromOnnx(Loader[Any]):
    """Create an `onnxruntime.InferenceSession`. ONNX Runtime reads the weights from disk, not through Python."""

    model_bytes: ModelSource
    """The model, in any form."""
    providers: Sequence[Provider] | None = None
    """The execution providers in order of preference. An unavailable one is an error. The default is the CPU."""
    graph_optimization_level: Any = None
    """`none`, `basic`, `extended`, `all` (the default) or an `onnxruntime.GraphOptimizationLevel`."""
    threads: int | None = None
    """The threads that one op may use. The default is one for each core."""
    custom_op_libraries: Sequence[FilePath] | None = None
    """Shared libraries that implement custom ops. Loading one runs its code."""
    allow_idle_provider: bool = field(default=False, kw_only=True)
    """Accept that the first provider takes no node of the model. By default that is an error."""
    vnni: bool = field(default=False, kw_only=True)
    """Compute 8-bit products without overflow, as a CPU with VNNI does. On one without, that is slower."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model_bytes,)

    def load(self, upstream: Upstream) -> Any:
        return self._open(upstream.graph(self.model_bytes))

    def _open(self, graph: Graph, prefix: str | None = None) -> Any:
        """With `prefix`, the session writes a profile to a file whose path starts with it."""
        options = self.providers, self.graph_optimization_level, self.threads, self.custom_op_libraries
        graph, size_nodes = with_size_nodes(graph, self.providers)
        with hand_off(graph) as files:
            source = ort.runtime(), files.model, str(files.folder), ort.error_text
            return open_session(*source, *options, self.allow_idle_provider, self.vnni, size_nodes, prefix)


session_from_onnx = immediate(SessionFromOnnx)


class OnnxrtRunner(BaseRunner):
    """Runs a model on ONNX Runtime."""

    def __init__(self, sess: Any, name: str | None = None) -> None:
        """`sess` is a session, a callable that returns one, or a model in any form."""
        super().__init__(name, "onnxruntime")
        self._source = sess
        self.sess: Any = None

    def activate_impl(self) -> None:
        loaded = Evaluation([self._source]).result(self._source)
        self.sess = loaded if hasattr(loaded, "get_providers") else session_from_onnx(loaded)  # type: ignore[arg-type]

    def deactivate_impl(self) -> None:
        self.sess = None

    def get_input_metadata_impl(self) -> TensorMetadata:
        return _metadata(arg for arg in self.sess.get_inputs() if not arg.type.startswith("optional"))

    def get_optional_input_metadata(self) -> TensorMetadata:
        optional = [arg for arg in self.sess.get_inputs() if arg.type.startswith("optional")]
        return _metadata(optional + self.sess.get_overridable_initializers())

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        try:
            return ort.run(self.sess, feed_dict)
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed: {ort.error_text(error)}") from error

    def library_version(self) -> str:
        return f"onnxruntime {ort.runtime().__version__}"

    def placement_warnings(self) -> list[str]:
        return fallback_warnings(self.sess)

    def to_backend(self) -> tuple[Backend, ModelSource] | None:
        source = self._source
        if type(self) is not OnnxrtRunner or hasattr(source, "get_providers"):
            return None
        if type(source) is not SessionFromOnnx:
            # Any other callable may return a session, which cannot be sent to another process.
            is_model = not callable(source) or (isinstance(source, Loader) and not has_own_call_impl(source))
            return (OnnxrtBackend(), source) if is_model else None
        level = source.graph_optimization_level
        if level is not None and not isinstance(level, str):
            level = level.name.lower().removeprefix("ort_enable_").replace("ort_disable_all", "none")
        backend = OnnxrtBackend(source.providers, level or "all", source.threads, source.custom_op_libraries)
        return replace(backend, allow_idle_provider=source.allow_idle_provider, vnni=source.vnni), source.model_bytes


def _metadata(args: Any) -> TensorMetadata:
    metadata = TensorMetadata()
    for arg in args:
        dtype = ort.element_type(arg.type)
        # ONNX Runtime reports an empty shape both for a scalar and for an unknown rank.
        metadata.add(arg.name, dtypes.to_numpy(dtype) if dtype else None, arg.shape or None if dtype else None)
    return metadata


@dataclass(frozen=True)
class OnnxrtBackend(Backend):
    """ONNX Runtime."""

    seeds_random_ops: ClassVar[bool] = True

    providers: Sequence[Provider] | None = None
    """The execution providers in order of preference: `cuda`, or with settings `{cuda: {device_id: 1}}`. The default is
    the CPU."""
    optimization_level: Literal["none", "basic", "extended", "all"] = "all"
    """How much ONNX Runtime optimizes the graph before running it."""
    threads: int | None = None
    """The threads that one op may use. The default is one for each core."""
    custom_op_libraries: Sequence[FilePath] | None = None
    """Shared libraries that implement custom ops. Loading one runs its code."""
    allow_idle_provider: bool = field(default=False, kw_only=True)
    """Accept that the first provider takes no node of the model. By default that is an error."""
    provider_options: Mapping[str, Any] | None = field(default=None, kw_only=True)
    """Settings of the first provider, such as `{device_id: 1}`."""
    vnni: bool = field(default=False, kw_only=True)
    """Stand only for CPUs whose 8-bit products do not overflow: x86 with VNNI, and Arm. Weights then get all 8 bits.
    On another CPU, the runner gives their results with slower kernels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_threads(self.threads)

    def preset(self) -> str:
        return lowest_precision(self.all_providers)

    def target(self) -> Target:
        return provider_target(self.all_providers, self.vnni)

    @property
    def all_providers(self) -> list[Provider]:
        """The providers, each with all its settings."""
        (first, own), *others = provider_settings(self.providers or ["cpu"]).items()
        return [(first, own | dict(self.provider_options or {})), *others]

    def optimizing(self, level: Literal["none", "basic", "extended"]) -> Backend:
        return replace(self, optimization_level=level)

    def for_submodels(self) -> Backend:
        return replace(self, allow_idle_provider=True)

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        return OnnxrtRunner(self._session(model))

    def session_options(self, model: Graph) -> tuple[Graph, dict[str, Any]]:
        """Return the model and the arguments for `open_session`, in an environment that has only ONNX Runtime."""
        names = "optimization_level", "threads", "custom_op_libraries", "allow_idle_provider", "vnni"
        model, size_nodes = with_size_nodes(model, self.providers)
        options = {name: getattr(self, name) for name in names}
        return model, options | {"providers": self.all_providers, "size_nodes": size_nodes}

    def _session(self, model: Graph) -> SessionFromOnnx:
        options = self.all_providers, self.optimization_level, self.threads, self.custom_op_libraries
        return SessionFromOnnx(model, *options, allow_idle_provider=self.allow_idle_provider, vnni=self.vnni)

    def profile(self, model: Graph, feeds: Sequence[Feed], runs: int) -> list[Kernel]:
        with _system.temporary_folder() as folder:
            session = self._session(model)._open(model, str(folder / "profile"))  # noqa: SLF001
            try:
                with OnnxrtRunner(session) as runner:
                    for feed in [*feeds] * (runs + 1):
                        runner.infer(feed, check_inputs=False)
            finally:
                trace = Path(session.end_profiling())
            return read_onnxrt_profile(trace, len(feeds))
