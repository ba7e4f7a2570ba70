"""Creating and running ONNX Runtime sessions, for both constant folding and the ONNX Runtime runner."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from onnxchain.errors import one_line
from onnxchain.loaders.graph import dtypes

_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")


@functools.cache
def runtime() -> Any:
    """Import and return `onnxruntime`, with its telemetry turned off by default."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def has_kernel(op: str, version: int) -> bool:
    """Return whether some provider has a kernel for a version of a standard op."""
    return any(first == version or first < version <= last < 1000 for first, last in _kernel_versions().get(op, ()))


@functools.cache
def _kernel_versions() -> dict[str, list[tuple[int, int]]]:
    """An open range ends at a huge number, but holds only for the version that it starts with."""
    versions: dict[str, list[tuple[int, int]]] = {}
    for kernel in runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if not kernel.domain:
            versions.setdefault(kernel.op_name, []).append(kernel.version_range)
    return versions


def quiet_options() -> Any:
    """Return session options under which a failure is raised without also being printed."""
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    return options


def plain_session(model: bytes) -> Any:
    """Create a single-threaded CPU session without graph optimizations, to run a small model exactly as written."""
    options = quiet_options()
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    return runtime().InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Run a session and return all outputs by name. Inputs and outputs of types that numpy lacks use ml_dtypes."""
    types = {output.name: output.type for output in session.get_outputs()}
    options = runtime().RunOptions()
    options.log_severity_level = 4
    if not any(map(_NOT_IN_NUMPY.fullmatch, types.values())):
        feed = {name: _to_ort_value(value) if _has_ml_dtype(value) else value for name, value in feed.items()}
        return dict(zip(types, session.run(list(types), feed, options), strict=True))
    # An output of a type that numpy lacks is available only as an `OrtValue`, which requires `OrtValue` inputs.
    # Python cannot read a sequence from an `OrtValue`, so outputs other than tensors take a second run.
    ort_inputs = {name: _to_ort_value(value) for name, value in feed.items() if value is not None}
    tensors = [name for name, kind in types.items() if kind.startswith("tensor")]
    results = session.run_with_ort_values(tensors, ort_inputs, options)
    outputs = dict(zip(tensors, map(_from_ort_value, results), strict=True))
    if others := [name for name in types if name not in tensors]:
        outputs |= zip(others, session.run(others, ort_inputs, options), strict=True)
    return {name: outputs[name] for name in types}


def error_text(error: BaseException) -> str:
    """Return the message of an ONNX Runtime error, without the status code and the C++ source locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", one_line(error))
    text = re.sub(r"\S+\.(?:cc|cpp|h):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])? ", "", text)
    return text.replace("Non-zero status code returned while running", "in").replace(" Status Message:", ":")


def element_type(type_name: str) -> int:
    """Return the ONNX element type for a name such as `tensor(float)`, or 0 if the name is not a tensor type."""
    match = re.fullmatch(r"tensor\((\w+)\)", type_name)
    return int(TensorProto.DataType.Value(match[1].upper())) if match else 0


def _has_ml_dtype(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _to_ort_value(value: Any) -> Any:
    if isinstance(value, list) or np.asarray(value).dtype.kind in "OUS":
        return _to_ort_value_via_model(value)
    array = np.asarray(value, order="C")
    if not _has_ml_dtype(array):
        return runtime().OrtValue.ortvalue_from_numpy(array)
    tensor = numpy_helper.from_array(array)
    wrapped = runtime().OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(wrapped.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), wrapped.tensor_size_in_bytes()))
    return wrapped


def _to_ort_value_via_model(value: Any) -> Any:
    """Wrap strings or a sequence, which the Python API cannot do, by running a model that outputs them."""
    items = value if isinstance(value, list) else [value]
    constants = [numpy_helper.from_array(item, str(number)) for number, item in enumerate(items)]
    op = "Identity" if items is not value else "SequenceConstruct" if items else "SequenceEmpty"
    node = helper.make_node(op, [constant.name for constant in constants], ["value"])
    graph = helper.make_graph([node], op, [], [ValueInfoProto(name="value")], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return plain_session(model.SerializeToString()).run_with_ort_values(["value"], {})[0]


def _from_ort_value(value: Any) -> Any:
    if not _NOT_IN_NUMPY.fullmatch(value.data_type()):
        return value.numpy()
    dtype, shape = value.element_type(), value.shape()
    data = ctypes.string_at(value.data_ptr(), dtypes.byte_size(dtype, shape))
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))
