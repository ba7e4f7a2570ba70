"""Create an ONNX Runtime session. An isolated backend imports this module in an environment that may lack onnx."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxchain.errors import BackendError, InputError, did_you_mean, listed
from onnxchain.runners.providers.loading import add_providers, load_providers
from onnxchain.runners.providers.placement import CPU, RECORD_ASSIGNMENT, SIZE_NODES, require_work
from onnxchain.runners.providers.settings import Provider

_LEVELS = {"none": "ORT_DISABLE_ALL"} | {name: f"ORT_ENABLE_{name.upper()}" for name in ("basic", "extended", "all")}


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
    vnni: bool = False,
    size_nodes: Sequence[str] = (),
    profile_prefix: str | None = None,
) -> Any:
    """Create a session with the requested execution providers, and raise if one is unavailable or the first is idle.

    `runtime` is the `onnxruntime` module, `folder` holds the model's external data, and `explain` turns one of ONNX
    Runtime's exceptions into a message. `size_nodes` are the names of the nodes that may stay on the CPU.
    """
    chosen = load_providers(runtime, providers or ["cpu"])
    options = runtime.SessionOptions()
    if isinstance(optimization_level, str):
        if optimization_level not in _LEVELS:
            hint = did_you_mean(optimization_level, _LEVELS)
            raise InputError(f"unknown optimization level {optimization_level!r}.{hint}")
        optimization_level = getattr(runtime.GraphOptimizationLevel, _LEVELS[optimization_level])
    if optimization_level is not None:
        options.graph_optimization_level = optimization_level
    options.log_severity_level = 4
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    if vnni:  # where the CPU lacks it, this takes slower kernels that do not overflow
        options.add_session_config_entry("session.x64quantprecision", "1")
    on_cpu = chosen[0][0] == CPU
    if not on_cpu:
        options.add_session_config_entry(RECORD_ASSIGNMENT, "1")
    try:
        for library in custom_op_libraries or ():
            options.register_custom_ops_library(str(library))
        named = add_providers(runtime, options, chosen)
        session = runtime.InferenceSession(model, options, providers=named, enable_fallback=0)
    except Exception as error:
        raise BackendError(f"ONNX Runtime cannot load the model: {explain(error)}") from error
    if missing := [name for name, _ in chosen if name not in session.get_providers()]:
        raise BackendError(f"ONNX Runtime could not start {listed(missing)}. Check the device and its libraries.")
    if not (on_cpu or allow_idle_provider):
        require_work(session)
    setattr(session, SIZE_NODES, size_nodes)
    return session
