"""Device memory and streams, through cuda-bindings."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxchain.errors import BackendError, import_extra
from onnxchain.loaders.graph.dtypes import Array


def runtime() -> Any:
    return import_extra("cuda.bindings.runtime", "tensorrt")


def require_gpu(purpose: str = "run a model") -> None:
    """Raise unless there is a GPU. Without one, some calls into TensorRT end the process."""
    try:
        status, count = runtime().cudaGetDeviceCount()
        if status.name == "cudaErrorInsufficientDriver" and (driver := _call("cudaDriverGetVersion") // 1000):
            raise BackendError(
                f"the NVIDIA driver is for CUDA {driver}, which is too old for the installed cuda-bindings. "
                f"Update it, or install cuda-bindings {driver} and a TensorRT for CUDA {driver}."
            )
        cause = status.name if int(status) else None if count else "no device"
    except RuntimeError:
        cause = "no CUDA library"
    if cause:
        raise BackendError(f"TensorRT needs an NVIDIA GPU and its driver to {purpose}, and there is none ({cause}).")


def describe_gpu() -> str:
    """The current device's name and compute capability, and the major version of CUDA."""
    properties = _call("cudaGetDeviceProperties", _call("cudaGetDevice"))
    return f"{properties.name!r} {properties.major}.{properties.minor} CUDA {_call('cudaRuntimeGetVersion') // 1000}"


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(runtime(), name)(*arguments)
    if int(status):
        raise BackendError(f"CUDA failed in {name}: {status.name}.")
    return values[0] if values else None


class Device:
    """A stream, with named buffers that grow as needed. The host arrays of a copy are held until `synchronize`."""

    def __init__(self) -> None:
        self._stream = _call("cudaStreamCreate")
        self._buffers: dict[str, tuple[int, int]] = {}
        self._in_flight: list[Array] = []

    @property
    def stream(self) -> int:
        return int(self._stream)

    def reserve(self, name: str, size: int) -> int:
        """The address of at least so many bytes. It is never null, which TensorRT refuses even for an empty tensor."""
        address, capacity = self._buffers.get(name, (0, 0))
        if capacity < max(size, 1):
            if self._buffers.pop(name, None):
                _call("cudaFree", address)
            address = int(_call("cudaMalloc", max(size, 1)))
            self._buffers[name] = address, max(size, 1)
        return address

    def upload(self, name: str, array: Array) -> int:
        array = np.asarray(array, order="C")
        address = self.reserve(name, array.nbytes)
        self._copy(address, array.ctypes.data, array, "cudaMemcpyHostToDevice")
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A new array, which holds the buffer's content after `synchronize`."""
        array = np.empty(shape, dtype)
        address, capacity = self._buffers.get(name, (0, 0))
        if array.nbytes > capacity:
            raise BackendError(f"{name!r} takes {array.nbytes:,} bytes, but only {capacity:,} were reserved for it.")
        self._copy(array.ctypes.data, address, array, "cudaMemcpyDeviceToHost")
        return array

    def synchronize(self) -> None:
        _call("cudaStreamSynchronize", self._stream)
        self._in_flight.clear()

    def close(self) -> None:
        """Free everything. After a fault of the device these calls fail too, which would only hide that fault."""
        library = runtime()
        library.cudaStreamSynchronize(self._stream)
        while self._buffers:
            library.cudaFree(self._buffers.popitem()[1][0])
        library.cudaStreamDestroy(self._stream)

    def _copy(self, target: int, source: int, array: Array, kind: str) -> None:
        if array.nbytes:
            self._in_flight.append(array)
            _call(
                "cudaMemcpyAsync", target, source, array.nbytes, getattr(runtime().cudaMemcpyKind, kind), self._stream
            )
