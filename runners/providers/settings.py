"""What the settings of execution providers imply."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxchain.runner_types import PROVIDERS

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]
"""An execution provider's name, such as `cuda` or `CUDAExecutionProvider`, alone or with its settings."""

_ALWAYS_ON_A_GPU = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx", "webgpu", "dml")
_PRESET_OF_SWITCH = {"int8": "int8", "fp8": "int8", "bf16": "bf16", "fp16": "fp16"}


def provider_settings(providers: Sequence[Provider]) -> dict[str, dict[str, Any]]:
    """Return the settings of each provider, keyed by its short name, such as `cuda`."""
    settings = {short_name(name): dict(given) for name, given in _entries(providers)}
    if "cuda" in settings:
        settings["cuda"].setdefault("use_tf32", 0)  # TF32 would silently give float32 the mantissa of float16
    return settings


def lowest_precision(providers: Sequence[Provider]) -> str:
    """Return the preset for the lowest precision in which these providers may run a float32 model."""
    presets = {_precision(name, settings) for name, settings in provider_settings(providers).items()}
    return next((preset for preset in ("int8", "bf16", "fp16") if preset in presets), "fp32")


def device_kind(provider: str, settings: Mapping[str, Any]) -> str:
    """Return `CPU`, `GPU` or `NPU` for a provider's short name and its settings. `NPU` stands for any other device."""
    if provider == "coreml":
        return {"CPUOnly": "CPU", "CPUAndNeuralEngine": "NPU"}.get(str(settings.get("MLComputeUnits")), "GPU")
    if provider == "openvino":
        return next((kind for kind in ("GPU", "NPU") if names_device(settings.get("device_type", ""), kind)), "CPU")
    if provider == "qnn":
        return {"cpu": "CPU", "gpu": "GPU"}.get(qnn_backend(settings), "NPU")
    return "GPU" if provider in _ALWAYS_ON_A_GPU else "CPU" if provider in ("cpu", "xnnpack") else "NPU"


def qnn_backend(settings: Mapping[str, Any]) -> str:
    """Return `cpu`, `gpu` or, for the NPU, `htp`."""
    named = re.search(
        r"(?:^|qnn)(cpu|gpu)[^/\\]*$", str(settings.get("backend_path", settings.get("backend_type"))).lower()
    )
    return named[1] if named else "htp"


def names_device(device: object, kind: str) -> bool:
    """Return whether an OpenVINO device, such as `GPU.1` or `AUTO:GPU,CPU`, lists a kind. `-GPU` excludes it."""
    return any(part.strip().startswith(kind) for part in re.split("[:,]", str(device).upper()))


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
    if provider == "qnn":  # the NPU has no float32
        return "fp32" if qnn_backend(settings) in ("cpu", "gpu") else "fp16"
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


def _entries(providers: Sequence[Provider]) -> list[tuple[str, Mapping[str, Any]]]:
    requested: list[tuple[str, Mapping[str, Any]]] = []
    for entry in [providers] if isinstance(providers, str) else providers:
        named = {entry: {}} if isinstance(entry, str) else entry
        requested += named.items() if isinstance(named, Mapping) else [named]
    return requested


def short_name(name: str) -> str:
    """Return `dml` for `DmlExecutionProvider`, and for the runner type `directml`."""
    return PROVIDERS.get(name.lower(), name).lower().removesuffix("executionprovider")
