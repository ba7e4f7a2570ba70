"""Device memory and streams, through cuda-bindings."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxchain.errors import BackendError, OnnxchainError, import_extra
from onnxchain.loaders.graph.dtypes import Array


def runtime() -> Any:
    """Import and return the CUDA runtime API of cuda-bindings."""
    return import_extra("cuda.bindings.runtime", "tensorrt")


def require_gpu(purpose: str = "run a model") -> None:
    """Raise `BackendError` unless a GPU is available. Without one, some TensorRT calls abort the process."""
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


def compute_capability() -> tuple[int, int] | None:
    """Return that of the current device, or None without a GPU."""
    try:
        require_gpu()
    except OnnxchainError:
        return None
    properties = _call("cudaGetDeviceProperties", _call("cudaGetDevice"))
    return properties.major, properties.minor


def describe_gpu() -> str:
    """Return the current device's name and compute capability, and the major version of CUDA."""
    properties = _call("cudaGetDeviceProperties", _call("cudaGetDevice"))
    return f"{properties.name!r} {properties.major}.{properties.minor} CUDA {_call('cudaRuntimeGetVersion') // 1000}"


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(runtime(), name)(*arguments)
    if int(status):
        raise BackendError(f"CUDA failed in {name}: {status.name}.")
    return values[0] if values else None


class Device:
    """A CUDA stream with named device buffers that grow as needed.

    Copies are asynchronous, so their host arrays are kept alive until `synchronize`.
    """

    def __init__(self) -> None:
        self._stream = _call("cudaStreamCreate")
        self._buffers: dict[str, tuple[int, int]] = {}
        self._in_flight: list[Array] = []

    @property
    def stream(self) -> int:
        return int(self._stream)

    def reserve(self, name: str, size: int) -> int:
        """Grow the named buffer to at least `size` bytes, and return its address.

        The address is never null, which TensorRT rejects even for an empty tensor.
        """
        address, capacity = self._buffers.get(name, (0, 0))
        if capacity < max(size, 1):
            if self._buffers.pop(name, None):
                _call("cudaFree", address)
            address = int(_call("cudaMalloc", max(size, 1)))
            self._buffers[name] = address, max(size, 1)
        return address

    def upload(self, name: str, array: Array) -> int:
        """Queue a copy of an array into the named buffer, and return the buffer's address."""
        array = np.asarray(array, order="C")
        address = self.reserve(name, array.nbytes)
        self._copy(address, array.ctypes.data, array, "cudaMemcpyHostToDevice")
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Queue a copy of the named buffer into a new array. The returned array is valid only after `synchronize`."""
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
        """Free the buffers and the stream.

        Errors are ignored: after a device fault these calls fail too, and raising would hide the original fault.
        """
        library = runtime()
        library.cudaStreamSynchronize(self._stream)
        while self._buffers:
            library.cudaFree(self._buffers.popitem()[1][0])
        library.cudaStreamDestroy(self._stream)

    def _copy(self, destination: int, source: int, array: Array, kind: str) -> None:
        if array.nbytes:
            self._in_flight.append(array)
            direction = getattr(runtime().cudaMemcpyKind, kind)
            _call("cudaMemcpyAsync", destination, source, array.nbytes, direction, self._stream)
