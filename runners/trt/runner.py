"""Running a TensorRT engine."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onnxchain.errors import BackendError, InputError, listed
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner, needs_no_copies, require_active
from onnxchain.runners.trt import cuda, library
from onnxchain.runners.trt.profiles import model_name

_FLOATS = {"FLOAT": np.float32, "HALF": np.float16, "BF16": ml_dtypes.bfloat16, "FP8": ml_dtypes.float8_e4m3fn}
_TYPES = {**_FLOATS, "INT8": np.int8, "INT32": np.int32, "INT64": np.int64, "UINT8": np.uint8, "BOOL": np.bool_}


@dataclass(frozen=True)
class _Port:
    """An input or output tensor of an engine."""

    name: str
    dtype: np.dtype[Any]
    on_host: bool
    aliases: str | None
    """For an output that updates an input in place, as a cache update does, the name of that input."""


class TrtRunner(BaseRunner):
    """Runs a TensorRT engine on the current GPU."""

    def __init__(self, engine: Any, name: str | None = None, optimization_profile: int | None = None) -> None:
        """`engine` is an engine, an execution context, or a loader that gives either."""
        super().__init__(name, "tensorrt")
        self._source, self._profile = engine, optimization_profile
        self.engine: Any = None
        self.context: Any = None

    def activate_impl(self) -> None:
        trt = library.tensorrt()
        cuda.require_gpu()
        loaded: Any = Evaluation([self._source]).result(self._source)
        if not hasattr(loaded, "execute_async_v3") and not hasattr(loaded, "create_execution_context"):
            raise InputError(f"TrtRunner takes an engine, as EngineFromNetwork gives it, not {type(loaded).__name__}.")
        library.forget_errors()
        context = loaded if hasattr(loaded, "execute_async_v3") else loaded.create_execution_context()
        if context is None:
            raise library.failure("cannot create an execution context")
        self.engine, self.context = context.engine, context
        names = [self.engine.get_tensor_name(i) for i in range(self.engine.num_io_tensors)]
        outputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._outputs = list(map(self._port, outputs))
        self._inputs = {model_name(name, outputs): self._port(name) for name in names if name not in outputs}
        self._device = cuda.Device()
        self._allocator = _allocator_type()(self._device)
        try:
            if self._profile is not None:
                self._select_profile(self._profile)
        except BaseException:
            self.deactivate_impl()
            raise

    def deactivate_impl(self) -> None:
        self._device.close()
        self.engine = self.context = None

    def set_profile(self, index: int) -> None:
        """Use another of the engine's optimization profiles."""
        require_active(self)
        self._select_profile(index)

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, port in self._inputs.items():
            metadata.add(name, port.dtype, self.engine.get_tensor_shape(port.name))
        return metadata

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        if fixed := [name for name in feed_dict if name not in self._inputs]:
            raise BackendError(f"the engine has no input {listed(fixed)}. An input with a default becomes a constant.")
        try:
            return self._run(feed_dict)
        finally:
            # Unbind host memory, or the next `infer_shapes` would write to an array that the caller owns or has freed.
            for port in (*self._inputs.values(), *self._outputs):
                if port.on_host:
                    self.context.set_tensor_address(port.name, 0)

    def _run(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        library.forget_errors()
        # TensorRT accesses host tensors during execution, so these arrays must stay alive until it has finished.
        on_host = {port.name: self._bind_input(name, port, feed_dict[name]) for name, port in self._inputs.items()}
        with library.explained("finds the input shapes incompatible"):
            if unknown := self.context.infer_shapes():
                raise library.failure(f"cannot derive shapes without {listed(unknown)}")
        shapes = {port.name: self._bind_output(port, on_host) for port in self._outputs}
        self._allocator.shapes, self._allocator.error = {}, None
        queued = self.context.execute_async_v3(self._device.stream)
        self._device.synchronize()
        if self._allocator.error is not None:
            raise self._allocator.error
        if not queued:
            raise library.failure("failed to run the engine")
        shapes |= self._allocator.shapes
        outputs = {}
        for port in self._outputs:
            if min(shape := shapes[port.name], default=0) < 0:
                raise library.failure(f"did not give the shape of {port.name!r}")
            if port.on_host:
                outputs[port.name] = on_host[port.name]
            else:
                outputs[port.name] = self._device.download(port.aliases or port.name, shape, port.dtype)
        self._device.synchronize()
        return outputs

    def _bind_input(self, name: str, port: _Port, value: Any) -> Array:
        array = _as_engine_dtype(name, np.asarray(value, order="C"), port.dtype)
        if not self.context.set_input_shape(port.name, array.shape):
            raise library.failure(f"does not take the shape {list(array.shape)} for {name!r}")
        self._set_address(port, array.ctypes.data if port.on_host else self._device.upload(port.name, array))
        return array

    def _bind_output(self, port: _Port, on_host: dict[str, Array]) -> tuple[int, ...]:
        shape = tuple(self.context.get_tensor_shape(port.name))
        if port.aliases:
            self._set_address(port, self._device.reserve(port.aliases, 0))  # the buffer that the input was copied to
        elif min(shape, default=0) < 0:  # the shape depends on the data
            if port.on_host or not self.context.set_output_allocator(port.name, self._allocator):
                raise library.failure(f"does not accept an output allocator for {port.name!r}")
            self.context.set_tensor_address(port.name, 0)
        elif port.on_host:
            on_host[port.name] = np.empty(shape, port.dtype)
            self._set_address(port, on_host[port.name].ctypes.data)
        else:
            self._set_address(port, self._device.reserve(port.name, math.prod(shape) * port.dtype.itemsize))
        return shape

    def _set_address(self, port: _Port, address: int) -> None:
        if not self.context.set_tensor_address(port.name, address):
            raise library.failure(f"refuses the memory for {port.name!r}")

    def _select_profile(self, index: int) -> None:
        if not 0 <= index < self.engine.num_optimization_profiles:
            raise InputError(f"there is no profile {index}: the engine has {self.engine.num_optimization_profiles}.")
        with library.explained(f"cannot switch to profile {index}"):
            self.context.set_optimization_profile_async(index, self._device.stream)

    def _port(self, name: str) -> _Port:
        trt, kind = library.tensorrt(), self.engine.get_tensor_dtype(name).name
        if kind not in _TYPES:
            raise BackendError(f"{name!r} has the type {kind}, which cannot be copied. Cast it in the model.")
        if self.engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise BackendError(f"{name!r} has a vectorized format. Build the engine with linear inputs and outputs.")
        on_host = self.engine.get_tensor_location(name) == trt.TensorLocation.HOST
        # Older releases of TensorRT have no aliased outputs, and lack the method.
        can_alias = self.engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT and not on_host
        find_input = getattr(self.engine, "get_aliased_input_tensor", None) if can_alias else None
        return _Port(name, np.dtype(_TYPES[kind]), on_host, find_input(name) if find_input else None)

    def library_version(self) -> str:
        return library.version()


def _as_engine_dtype(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Return an input in the engine's dtype, or raise: TensorRT receives only an address, and cannot check the type.

    Only float64 is converted, to float32, since the parser narrows that type by itself.
    """
    if array.dtype != dtype and (array.dtype.name, dtype.name) != ("float64", "float32"):
        raise InputError(f"input {name!r} must be {dtype.name}, not {array.dtype.name}.")
    return array.astype(dtype, copy=False)


@functools.cache
def _allocator_type() -> Any:
    base = library.tensorrt().IOutputAllocator

    class Allocator(base):  # type: ignore[misc, valid-type]
        """Allocates device memory for outputs whose shapes depend on the data."""

        def __init__(self, device: cuda.Device) -> None:
            base.__init__(self)
            self.device = device
            self.shapes: dict[str, tuple[int, ...]] = {}
            self.error: Exception | None = None

        def reallocate_output_async(self, tensor_name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            try:
                return self.device.reserve(tensor_name, size)
            except Exception as error:  # TensorRT would only print it
                self.error = error
                return 0

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = tuple(shape)

    return Allocator
