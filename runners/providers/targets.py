"""The forms that each execution provider runs well."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from onnxchain.loaders.graph.target import OPENVINO, TENSORRT, Target
from onnxchain.runner_types import DEFAULT, PROVIDERS
from onnxchain.runners.providers.settings import Provider, device_kind, provider_settings


def _own(names: str) -> tuple[str, ...]:
    return tuple(f"com.microsoft::{name}" for name in names.split())


_NORM = "SimplifiedLayerNormalization"
_FOR_DECODERS = _own("GroupQueryAttention SkipLayerNormalization SkipSimplifiedLayerNormalization")
CPU = Target(
    name=DEFAULT,
    fused_ops=(_NORM, *_own("FastGelu Gelu MultiHeadAttention RotaryEmbedding"), *_FOR_DECODERS),
    quantized_ops=_own("DynamicQuantizeLSTM GatherBlockQuantized MatMulNBits QAttention"),
    edits_integers=True,
    dynamic="integers",
    may_saturate=True,
    widens_float16=True,
)
_GPU = Target(name="", fused_ops=CPU.fused_ops, quantized_ops=_own("GatherBlockQuantized MatMulNBits"))
_COMPILER = Target(name="", fused_ops=(), sums_in_float16=True)
"""A provider that compiles whole parts of a graph finds the layers by itself, and leaves unknown ops to the CPU."""
_TARGETS = {
    "cpu": CPU,
    "xnnpack": CPU,
    "cuda": _GPU,
    "rocm": _GPU,
    "dml": replace(_GPU, quantized_ops=_own("MatMulNBits"), blocked_bits=(4,), sums_in_float16=True),
    # Its MultiHeadAttention is 5 to 9% off from 32 queries on, and the standard's Attention falls back to the CPU.
    "webgpu": replace(_GPU, fused_ops=(_NORM, *_own("FastGelu Gelu RotaryEmbedding")), sums_in_float16=True),
    "tensorrt": TENSORRT,
    "nvtensorrtrtx": TENSORRT,
    "openvino": replace(OPENVINO, fused_ops=(), sums_in_float16=True),
    "qnn": replace(
        _COMPILER, blocked_bits=(), activation_type="uint16", integer_io=True, quantizes_products=True, dynamic=None
    ),
}
_DEVICES: dict[str, Literal["cpu", "gpu", "other"]] = {"CPU": "cpu", "GPU": "gpu", "NPU": "other"}


def provider_target(providers: Sequence[Provider], has_vnni: bool) -> Target:
    """Describe a list of providers by the first. The others take only what that leaves."""
    settings = provider_settings(providers)
    first, kinds = next(iter(settings)), {device_kind(name, given) for name, given in settings.items()}
    target, kind = _TARGETS.get(first, _COMPILER), next(kind for kind in ("GPU", "NPU", "CPU") if kind in kinds)
    name = DEFAULT if first == "cpu" else next((name for name, own in PROVIDERS.items() if own == first), first)
    may_saturate = target.may_saturate and kind == "CPU" and not has_vnni
    return replace(target, name=name, device=_DEVICES[kind], may_saturate=may_saturate)
