"""ONNX Runtime, as both constant folding and the runner need it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.errors import one_line

_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")


@functools.cache
def runtime() -> Any:
    """The `onnxruntime` module, told not to send telemetry."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def quiet_options() -> Any:
    """Session options under which a failure is raised without also being printed."""
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    return options


def plain_session(model: bytes) -> Any:
    """A session that runs a small model as it is written."""
    options = quiet_options()
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    return runtime().InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    """All outputs of a session. Types that numpy lacks go in and come out as those of ml_dtypes."""
    outputs = session.get_outputs()
    names = [output.name for output in outputs]
    options = runtime().RunOptions()
    options.log_severity_level = 4
    if any(_NOT_IN_NUMPY.fullmatch(output.type) for output in outputs):
        values = session.run_with_ort_values(names, {name: _wrap(value) for name, value in feed.items()}, options)
        return dict(zip(names, map(_unwrap, values), strict=True))
    feed = {name: _wrap(value) if _is_foreign(value) else value for name, value in feed.items()}
    return dict(zip(names, session.run(names, feed, options), strict=True))


def explain(error: BaseException) -> str:
    """One of its errors, without the status code and the C++ locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", one_line(error))
    text = re.sub(r"\S+\.(?:cc|cpp|h):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])? ", "", text)
    return text.replace("Non-zero status code returned while running", "in").replace(" Status Message:", ":")


def element_type(type_name: str) -> int:
    """The ONNX number of a type such as `tensor(float)`, or 0 if it is no tensor."""
    match = re.fullmatch(r"tensor\((\w+)\)", type_name)
    return int(TensorProto.DataType.Value(match[1].upper())) if match else 0


def _is_foreign(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2


def _wrap(value: Any) -> Any:
    array = np.asarray(value, order="C")
    if not _is_foreign(array):
        return runtime().OrtValue.ortvalue_from_numpy(array)
    tensor = numpy_helper.from_array(array)
    wrapped = runtime().OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(wrapped.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), wrapped.tensor_size_in_bytes()))
    return wrapped


def _unwrap(value: Any) -> Any:
    if not _NOT_IN_NUMPY.fullmatch(value.data_type()):
        return value.numpy()
    dtype, shape = value.element_type(), value.shape()
    data = ctypes.string_at(value.data_ptr(), dtypes.byte_size(dtype, shape))
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))
