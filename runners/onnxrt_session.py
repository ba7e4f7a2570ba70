"""Create an ONNX Runtime session. An isolated backend imports this module in an environment that may lack onnx."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from onnxchain.errors import BackendError, InputError, did_you_mean, listed

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]
"""An execution provider's name, such as `cuda` or `CUDAExecutionProvider`, alone or with its settings."""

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
    profile_prefix: str | None = None,
) -> Any:
    """Create a session with the requested execution providers, and raise if one of them is unavailable.

    `runtime` is the `onnxruntime` module, `folder` holds the model's external data, and `explain` turns one of ONNX
    Runtime's exceptions into a message.
    """
    chosen, options = _resolve_providers(runtime, providers or ["cpu"]), runtime.SessionOptions()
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
    try:
        for library in custom_op_libraries or ():
            options.register_custom_ops_library(str(library))
        session = runtime.InferenceSession(model, options, providers=chosen, enable_fallback=0)
    except Exception as error:
        raise BackendError(f"ONNX Runtime cannot load the model: {explain(error)}") from error
    if missing := [name for name, _ in chosen if name not in session.get_providers()]:
        raise BackendError(f"ONNX Runtime could not start {listed(missing)}. Check the device and its libraries.")
    return session


def provider_settings(providers: Sequence[Provider]) -> dict[str, dict[str, Any]]:
    """Return the settings of each provider, keyed by its short name, such as `cuda`."""
    settings = {_short_name(name): dict(given) for name, given in _entries(providers)}
    if "cuda" in settings:
        settings["cuda"].setdefault("use_tf32", 0)  # TF32 would silently give float32 the mantissa of float16
    return settings


def _resolve_providers(runtime: Any, providers: Sequence[Provider]) -> list[tuple[str, dict[str, Any]]]:
    """Return the full name and settings of each requested provider. Raise for one that is not available."""
    available = {_short_name(name): name for name in runtime.get_available_providers()}
    for name, _ in _entries(providers):
        if _short_name(name) not in available:
            raise BackendError(f"this ONNX Runtime has no provider {name!r}, only {listed(available.values())}.")
    return [(available[name], settings) for name, settings in provider_settings(providers).items()]


def _entries(providers: Sequence[Provider]) -> list[tuple[str, Mapping[str, Any]]]:
    requested: list[tuple[str, Mapping[str, Any]]] = []
    for entry in [providers] if isinstance(providers, str) else providers:
        requested += (
            [(entry, {})] if isinstance(entry, str) else entry.items() if isinstance(entry, Mapping) else [entry]
        )
    return requested


def _short_name(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
