"""Making execution providers available: those of the installed build, and those of plugin packages."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
from collections.abc import Sequence
from typing import Any, TypeAlias

from onnxchain.errors import BackendError, listed, one_line
from onnxchain.runners.providers.placement import CPU
from onnxchain.runners.providers.settings import Provider, device_kind, provider_settings, qnn_backend, short_name

Chosen: TypeAlias = list[tuple[str, dict[str, Any]]]

_BUILDS = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "migraphx": "onnxruntime-migraphx",
    "rocm": "onnxruntime-rocm",
    "cann": "onnxruntime-cann",
}
"""The build of ONNX Runtime that has each provider. All of them install the same `onnxruntime` folder."""
_PLUGINS = {
    "webgpu": "onnxruntime-ep-webgpu",
    "qnn": "onnxruntime-qnn",
    "openvino": "onnxruntime-ep-openvino",
    "nvtensorrtrtx": "onnxruntime-ep-nv-tensorrt-rtx",
}
"""Packages that go beside ONNX Runtime. Any other is found if its name is `onnxruntime-ep-PROVIDER`."""


def load_providers(runtime: Any, providers: Sequence[Provider]) -> Chosen:
    """Return the full name and settings of each requested provider. Raise for one that is not available."""
    settings = provider_settings(providers)
    if settings.keys() & {"cuda", "tensorrt"} and "cuda" in _available(runtime):
        _preload_cuda(runtime)
    return [(_available(runtime).get(name) or _register(runtime, name), given) for name, given in settings.items()]


def add_providers(runtime: Any, options: Any, chosen: Chosen) -> Chosen | None:
    """Return the `providers` to create a session with. Plugins are chosen by device, so then `options` gets them."""
    has_devices = hasattr(runtime, "get_ep_devices") and any(name != CPU for name, _ in chosen)
    devices = runtime.get_ep_devices() if has_devices else []
    plugins = {
        name: [d for d in devices if d.ep_name == name and "library_path" in d.ep_metadata] for name, _ in chosen
    }
    if not any(plugins.values()):
        return chosen
    for name, settings in chosen:
        texts = {key: str(int(value) if isinstance(value, bool) else value) for key, value in settings.items()}
        if plugins[name]:
            _add_plugin(options, short_name(name), plugins[name], texts)
        elif name != CPU:
            options.add_provider(name, texts)
    return None


def _add_plugin(options: Any, name: str, devices: list[Any], settings: dict[str, str]) -> None:
    """A software driver or an emulator shows as a CPU. Only for OpenVINO is that a device in its own right."""
    kind = device_kind(name, settings)
    fitting = [device for device in devices if device.device.type.name == kind]
    if name == "openvino" and not fitting:
        raise BackendError(f"OpenVINO's plugin finds no {kind} on this machine.")
    if name == "qnn" and "backend_path" not in settings:
        locate = getattr(importlib.import_module("onnxruntime_qnn"), f"get_qnn_{qnn_backend(settings)}_path")
        settings.pop("backend_type", None)
        settings["backend_path"] = locate()
    options.add_provider_for_devices((fitting or devices)[:1], settings)


def _available(runtime: Any) -> dict[str, str]:
    return {short_name(name): name for name in runtime.get_available_providers()}


@functools.cache
def _preload_cuda(runtime: Any) -> None:
    """Load the CUDA and cuDNN libraries that pip installs, which are on no search path."""
    if hasattr(runtime, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):  # it prints advice, even where the system has the libraries
            runtime.preload_dlls()


@functools.cache
def _register(runtime: Any, name: str) -> str:
    """Register a provider's plugin, and return the provider's full name."""
    package = _PLUGINS.get(name, f"onnxruntime-ep-{name}")
    module = package.replace("-", "_")
    if not (module.isidentifier() and importlib.util.find_spec(module)):
        available = listed(runtime.get_available_providers())
        raise BackendError(f"ONNX Runtime has no provider {name!r}, only {available}.{_install_advice(name)}")
    try:
        plugin = importlib.import_module(module)
        full_name = str(plugin.get_ep_name())
        runtime.register_execution_provider_library(full_name, plugin.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no narrower type
        cause = one_line(error)
        raise BackendError(f"{package} does not load into ONNX Runtime {runtime.__version__}: {cause}") from error
    if not any(device.ep_name == full_name for device in runtime.get_ep_devices()):
        runtime.unregister_execution_provider_library(full_name)
        raise BackendError(f"{package} is installed, but finds no device on this machine. Check the driver.")
    return full_name


def _install_advice(name: str) -> str:
    if name in _PLUGINS:
        return f" It is a plugin. Run `pip install {_PLUGINS[name]}`."
    if (package := _BUILDS.get(name)) is None:
        return " It is in the builds for macOS." if name == "coreml" else ""
    from importlib import metadata

    names = {str(each.name).lower().replace("_", "-") for each in metadata.distributions()}
    installed = sorted(names & {"onnxruntime", "onnxruntime-openvino", "onnxruntime-webgpu", *_BUILDS.values()})
    command = f"Run `pip uninstall -y {' '.join(installed or ['onnxruntime'])}`, then `pip install {package}`."
    if package in installed and len(installed) > 1:
        return f" Both {' and '.join(installed)} are installed, and one has overwritten the other. {command}"
    return f" It is in the package {package}. {command}"
