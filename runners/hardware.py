"""Determine which backends need a GPU."""

from __future__ import annotations

from onnxchain.runners.base import Backend
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.onnxrt_providers import names_device, uses_gpu
from onnxchain.runners.trt.backend import TrtBackend


def needs_gpu(backend: Backend) -> bool:
    """Return whether a backend, with its options, runs models on a GPU."""
    if isinstance(backend, OnnxrtBackend):
        return uses_gpu(backend.providers or ())
    return isinstance(backend, TrtBackend) or names_device(getattr(backend, "device", ""), "GPU")
