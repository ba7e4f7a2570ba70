"""Strict stand-ins for what needs a GPU: CUDA's runtime, an engine and its context. ONNX Runtime does the sums."""

import ctypes
import types

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import runtime as real

from onnxchain.loaders.graph import dtypes, ort, protos
from onnxchain.runners.trt import library

OK, INVALID = real.cudaError_t.cudaSuccess, real.cudaError_t.cudaErrorInvalidValue
TYPES = {"float32": "FLOAT", "bfloat16": "BF16", "int64": "INT64", "bool": "BOOL"}


class Cuda:
    """Device addresses point at nothing, and work is done only when the stream is waited for."""

    cudaMemcpyKind = real.cudaMemcpyKind

    def __init__(self):
        self.memory, self.streams, self.queue, self.most_bytes, self._next = {}, set(), [], 1 << 30, 0

    def cudaGetDeviceCount(self):
        return OK, 1

    def cudaDriverGetVersion(self):
        return OK, 12040

    def cudaGetDevice(self):
        return OK, 0

    def cudaGetDeviceProperties(self, device):
        return OK, types.SimpleNamespace(name=b"Double", major=8, minor=9)

    def cudaRuntimeGetVersion(self):
        return OK, 13000

    def cudaMalloc(self, size):
        if size > self.most_bytes:
            return real.cudaError_t.cudaErrorMemoryAllocation, None
        if not size:
            return OK, 0
        self._next += 256
        self.memory[self._next] = bytearray(b"\xab" * size)
        return OK, self._next

    def cudaFree(self, devPtr):
        del self.memory[devPtr]
        return (OK,)

    def cudaStreamCreate(self):
        self.streams.add(7)
        return OK, real.cudaStream_t(7)

    def cudaStreamDestroy(self, stream):
        self.streams.remove(int(stream))
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        is_upload = kind == real.cudaMemcpyKind.cudaMemcpyHostToDevice
        if int(stream) not in self.streams or len(self.memory.get(dst if is_upload else src, b"")) < max(count, 1):
            return (INVALID,)
        if is_upload:
            self.queue.append(lambda: self.write(dst, ctypes.string_at(src, count)))
        else:
            ctypes.memset(dst, 0xCD, count)
            self.queue.append(lambda: ctypes.memmove(dst, bytes(self.memory[src]), count))
        return (OK,)

    def cudaStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()
        return (OK,)

    def write(self, address, data):
        assert len(data) <= len(self.memory[address])
        self.memory[address][: len(data)] = data


class Engine:
    """An output with the dimension `data` gets its shape only as it runs. `profiles` give the largest sizes."""

    def __init__(self, model, cuda, on_host=(), profiles=(8,), aliases=None):
        self._aliases = aliases or {}
        self._cuda, self._on_host, self._profiles = cuda, on_host, profiles
        self._session = ort.plain_session(model.SerializeToString())
        self._outputs = {info.name: info for info in model.graph.output}
        self._inputs = {("__" if i.name in self._outputs else "") + i.name: i for i in model.graph.input}
        self._all = self._inputs | self._outputs

    num_io_tensors = property(lambda self: len(self._all))
    num_optimization_profiles = property(lambda self: len(self._profiles))

    def get_tensor_name(self, index):
        return list(self._all)[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self._inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, TYPES[self._dtype(name).name])

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if name in self._on_host else trt.TensorLocation.DEVICE

    def get_tensor_shape(self, name):
        return trt.Dims([n if isinstance(n, int) else -1 for n in protos.declared_shape(self._all[name])])

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def create_execution_context(self):
        return Context(self)

    def _dtype(self, name):
        return dtypes.to_numpy(self._all[name].type.tensor_type.elem_type)


class Context:
    def __init__(self, engine):
        self._engine, self._cuda, self._profile = engine, engine._cuda, 0
        self._shapes, self._addresses, self._allocators = {}, {}, {}

    engine = property(lambda self: self._engine)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if stream_handle not in self._cuda.streams:
            raise RuntimeError("no such stream")  # the bindings never return False here
        self._profile = profile_index
        return True

    def set_input_shape(self, name, shape):
        declared, most = self._engine.get_tensor_shape(name), self._engine._profiles[self._profile]
        self._shapes[name] = shape
        pairs = zip(shape, declared, strict=False)
        return len(shape) == len(declared) and all(n == m or (m < 0 and n <= most) for n, m in pairs)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return type(memory) is int and (not memory or (memory in self._cuda.memory) != (name in self._engine._on_host))

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return isinstance(output_allocator, trt.IOutputAllocator)

    def infer_shapes(self):
        """As the real one, it raises for shapes that clash, and writes to each host output that has an address."""
        if unknown := [name for name in self._engine._inputs if name not in self._shapes]:
            return unknown
        try:
            values = self._compute()
        except Exception as error:
            library.logger().log(trt.ILogger.Severity.ERROR, str(error))
            raise RuntimeError("infer_shapes error code: -1") from None
        for name, value in values.items():
            if name in self._engine._on_host and self._addresses.get(name):
                ctypes.memmove(self._addresses[name], value.tobytes(), value.nbytes)
        return []

    def get_tensor_shape(self, name):
        if "data" in protos.declared_shape(self._engine._all[name]):
            return self._engine.get_tensor_shape(name)
        return trt.Dims(self._compute()[name].shape)

    def execute_async_v3(self, stream_handle):
        needed = [name for name in self._engine._all if name not in self._allocators]
        if stream_handle not in self._cuda.streams or not all(map(self._addresses.get, needed)):
            return False
        if any(self._addresses[output] != self._addresses[source] for output, source in self._engine._aliases.items()):
            return False
        self._cuda.cudaStreamSynchronize(stream_handle)
        for name, value in self._compute().items():
            address, data = self._addresses.get(name), value.tobytes()
            if allocator := self._allocators.get(name):
                address = allocator.reallocate_output_async(name, address, len(data) + 100, 256, stream_handle)
                if not address:
                    return False
                allocator.notify_shape(name, trt.Dims(value.shape))
            if name in self._engine._on_host:
                self._cuda.queue.append(lambda a=address, d=data: ctypes.memmove(a, d, len(d)))
            else:
                self._cuda.queue.append(lambda a=address, d=data: self._cuda.write(a, d))
        return True

    def _compute(self):
        feed = {}
        for name, info in self._engine._inputs.items():
            array, address = np.empty(self._shapes[name], self._engine._dtype(name)), self._addresses[name]
            on_host = name in self._engine._on_host
            data = ctypes.string_at(address, array.nbytes) if on_host else self._cuda.memory[address][: array.nbytes]
            feed[info.name] = np.frombuffer(bytes(data), array.dtype).reshape(array.shape)
        return ort.run(self._engine._session, feed)
