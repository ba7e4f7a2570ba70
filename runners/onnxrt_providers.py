"""What ONNX Runtime's execution providers and their settings imply. This module needs only the standard library."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxchain.errors import BackendError, listed

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]
"""An execution provider's name, such as `cuda` or `CUDAExecutionProvider`, alone or with its settings."""

_CPU = "CPUExecutionProvider"
_ALWAYS_ON_A_GPU = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "webgpu", "dml")
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "migraphx": "onnxruntime-migraphx",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
    "rocm": "onnxruntime-rocm",
    "webgpu": "onnxruntime-webgpu",
}
"""The package that has each provider. All of them install the same `onnxruntime` folder."""
_PRESET_OF_SWITCH = {"int8": "int8", "fp8": "int8", "bf16": "bf16", "fp16": "fp16"}


def provider_settings(providers: Sequence[Provider]) -> dict[str, dict[str, Any]]:
    """Return the settings of each provider, keyed by its short name, such as `cuda`."""
    settings = {_short_name(name): dict(given) for name, given in _entries(providers)}
    if "cuda" in settings:
        settings["cuda"].setdefault("use_tf32", 0)  # TF32 would silently give float32 the mantissa of float16
    return settings


def resolve_providers(runtime: Any, providers: Sequence[Provider]) -> list[tuple[str, dict[str, Any]]]:
    """Return the full name and settings of each requested provider. Raise for one that is not available."""
    available = {_short_name(name): name for name in runtime.get_available_providers()}
    for name, _ in _entries(providers):
        if _short_name(name) not in available:
            advice = _install_advice(_PACKAGES.get(_short_name(name)))
            raise BackendError(
                f"this ONNX Runtime has no provider {name!r}, only {listed(available.values())}.{advice}"
            )
    return [(available[name], settings) for name, settings in provider_settings(providers).items()]


def lowest_precision(providers: Sequence[Provider]) -> str:
    """Return the preset for the lowest precision in which these providers may run a float32 model."""
    presets = {_precision(name, settings) for name, settings in provider_settings(providers).items()}
    return next((preset for preset in ("int8", "bf16", "fp16") if preset in presets), "fp32")


def uses_gpu(providers: Sequence[Provider]) -> bool:
    """Return whether one of these providers, with its settings, runs on a GPU."""
    settings = provider_settings(providers)
    units = str(settings.get("coreml", {}).get("MLComputeUnits", "ALL"))
    return (
        any(name in settings for name in _ALWAYS_ON_A_GPU)
        or ("coreml" in settings and units in ("ALL", "CPUAndGPU"))
        or names_device(settings.get("openvino", {}).get("device_type", ""), "GPU")
    )


def names_device(device: object, kind: str) -> bool:
    """Return whether an OpenVINO device, such as `GPU.1` or `AUTO:GPU,CPU`, lists a kind. `-GPU` excludes it."""
    return any(part.strip().startswith(kind) for part in re.split("[:,]", str(device).upper()))


def require_work(session: Any) -> None:
    """Raise if the preferred provider has taken no node. The later ones are fallbacks, which need not take any."""
    preferred, nodes = session.get_providers()[0], _nodes_by_provider(session)
    if nodes and preferred not in nodes:
        ops = Counter(node.op_type for each in nodes.values() for node in each)
        raise BackendError(
            f"{preferred} started, but takes no node of this model, so {listed(nodes)} would run all of it. "
            f"The model's ops are {listed(ops, 6)}. Choose another provider, or set allow_idle_provider."
        )


def fallback_warnings(session: Any) -> list[str]:
    """Describe the nodes that the requested providers have left to the CPU."""
    preferred = session.get_providers()[0]
    nodes = {} if preferred == _CPU else _nodes_by_provider(session)
    if not (left := nodes.get(_CPU)):
        return []
    ops = ", ".join(f"{count:,} {op}" for op, count in Counter(node.op_type for node in left).most_common())
    names = listed((node.name for node in left if node.name), 8)
    total = sum(map(len, nodes.values()))
    return [f"{len(left):,} of {total:,} nodes fell back from {preferred} to the CPU ({ops}){names and ': '}{names}"]


def _nodes_by_provider(session: Any) -> dict[str, list[Any]]:
    """The result is empty for a session that has not recorded its assignment, and for an old ONNX Runtime."""
    nodes: dict[str, list[Any]] = {}
    try:
        parts = session.get_provider_graph_assignment_info()
    except Exception:
        return nodes
    for part in parts:
        nodes.setdefault(part.ep_name, []).extend(part.get_nodes())
    return nodes


def _precision(provider: str, settings: Mapping[str, Any]) -> str:
    enabled = {key for key, value in settings.items() if str(value).lower() in ("1", "true")}
    for switch, preset in _PRESET_OF_SWITCH.items():
        if enabled & {f"trt_{switch}_enable", f"migraphx_{switch}_enable"}:
            return preset
    # TF32 has the mantissa of float16, and the two TensorRT providers have no setting that turns it off.
    if provider in ("tensorrt", "nvtensorrtrtx") or "use_tf32" in enabled:
        return "fp16"
    if provider == "coreml" and settings.get("MLComputeUnits") != "CPUOnly":
        # Only an ML program keeps its types. In the default format, the GPU and the Neural Engine use float16.
        is_typed = settings.get("ModelFormat") == "MLProgram" and "AllowLowPrecisionAccumulationOnGPU" not in enabled
        return "fp32" if is_typed else "fp16"
    return _openvino_precision(settings) if provider == "openvino" else "fp32"


def _openvino_precision(settings: Mapping[str, Any]) -> str:
    device, config = str(settings.get("device_type", "CPU")).upper(), str(settings.get("load_config", ""))
    hints = re.findall(r"INFERENCE_PRECISION_HINT\W+(\w+)", config)
    asked = {text.lower().replace("fp", "f") for text in (*hints, str(settings.get("precision", "")), device[-4:])}
    if "bf16" in asked:
        return "bf16"
    keeps_types = bool(asked & {"f32", "accuracy"}) or "ACCURACY" in config
    is_half = "f16" in asked or names_device(device, "NPU") or (names_device(device, "GPU") and not keeps_types)
    return "fp16" if is_half else "fp32"


def _install_advice(package: str | None) -> str:
    if package is None:
        return ""
    from importlib import metadata

    names = {str(each.name).lower().replace("_", "-") for each in metadata.distributions()}
    installed = sorted(names & {"onnxruntime", *_PACKAGES.values()})
    command = f"Run `pip uninstall -y {' '.join(installed or ['onnxruntime'])}`, then `pip install {package}`."
    if package in installed and len(installed) > 1:
        return f" Both {' and '.join(installed)} are installed, and one has overwritten the other. {command}"
    return f" It is in the package {package}. {command}"


def _entries(providers: Sequence[Provider]) -> list[tuple[str, Mapping[str, Any]]]:
    requested: list[tuple[str, Mapping[str, Any]]] = []
    for entry in [providers] if isinstance(providers, str) else providers:
        requested += (
            [(entry, {})] if isinstance(entry, str) else entry.items() if isinstance(entry, Mapping) else [entry]
        )
    return requested


def _short_name(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
