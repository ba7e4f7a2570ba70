"""Determine which backends need a GPU."""

from __future__ import annotations

from onnxchain.runners.base import Backend
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.onnxrt_session import provider_settings
from onnxchain.runners.trt.backend import TrtBackend

_GPU_PROVIDERS = ("cuda", "tensorrt", "nvtensorrtrtx", "rocm", "migraphx")


def needs_gpu(backend: Backend) -> bool:
    """Return whether a backend, with its options, runs models on a GPU."""
    if isinstance(backend, OnnxrtBackend):
        return any(name in _GPU_PROVIDERS for name in provider_settings(backend.providers or ()))
    return isinstance(backend, TrtBackend) or str(getattr(backend, "device", "")).upper().startswith("GPU")
