"""Create an ONNX Runtime session. An isolated backend imports this module in an environment that may lack onnx."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxchain.errors import BackendError, InputError, did_you_mean, listed
from onnxchain.runners.onnxrt_providers import Provider, require_work, resolve_providers

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def open_session(
    runtime: Any,
    model: bytes | str,
    folder: str,
    explain: Callable[[BaseException], str],
    providers: Sequence[Provider] | None,
    optimization_level: Any,
    threads: int | None,
    custom_op_libraries: Sequence[Any] | None,
    allow_idle_provider: bool = False,
    profile_prefix: str | None = None,
) -> Any:
    """Create a session with the requested execution providers, and raise if one is unavailable or the first is idle.

    `runtime` is the `onnxruntime` module, `folder` holds the model's external data, and `explain` turns one of ONNX
    Runtime's exceptions into a message.
    """
    chosen, options = resolve_providers(runtime, providers or ["cpu"]), runtime.SessionOptions()
    if isinstance(optimization_level, str):
        if optimization_level not in _LEVELS:
            raise InputError(
                f"unknown optimization level {optimization_level!r}.{did_you_mean(optimization_level, _LEVELS)}"
            )
        optimization_level = getattr(runtime.GraphOptimizationLevel, _LEVELS[optimization_level])
    if optimization_level is not None:
        options.graph_optimization_level = optimization_level
    options.log_severity_level = 4
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    if chosen[0][0] != "CPUExecutionProvider":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        for library in custom_op_libraries or ():
            options.register_custom_ops_library(str(library))
        session = runtime.InferenceSession(model, options, providers=chosen, enable_fallback=0)
    except Exception as error:
        raise BackendError(f"ONNX Runtime cannot load the model: {explain(error)}") from error
    if missing := [name for name, _ in chosen if name not in session.get_providers()]:
        raise BackendError(f"ONNX Runtime could not start {listed(missing)}. Check the device and its libraries.")
    if not allow_idle_provider:
        require_work(session)
    return session
