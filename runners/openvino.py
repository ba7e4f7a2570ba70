"""The runner and backend for OpenVINO."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxchain import _system
from onnxchain.errors import BackendError, InputError, did_you_mean, import_extra, one_line
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import WeightLayout, write_model
from onnxchain.loaders.graph.ir import edits, op_traits
from onnxchain.loaders.graph.passes import inline_functions
from onnxchain.loaders.graph.target import OPENVINO, Target
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies, require_threads
from onnxchain.runners.inputs.feeds import Feed, model_inputs
from onnxchain.runners.kernels import Kernel, median_times
from onnxchain.runners.model_runner import ModelRunner
from onnxchain.runners.providers.settings import names_device

_PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_FLOAT8 = {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2, "f8e8m0": ml_dtypes.float8_e8m0fnu}
_NOT_IN_NUMPY = {"bf16": ml_dtypes.bfloat16, **_FLOAT8}


@dataclass(frozen=True)
class OpenVinoBackend(Backend):
    """OpenVINO."""

    device: str = "CPU"
    """A device as OpenVINO names it."""
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The precision to compute in. OpenVINO's own default would be bfloat16 on a recent CPU."""
    threads: int | None = None
    """The threads that OpenVINO may use. The default is one for each core."""
    properties: Mapping[str, Any] = field(default_factory=dict)
    """Further properties for `compile_model`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_threads(self.threads)
        if self.precision not in _PRECISIONS:
            raise InputError(f"unknown precision {self.precision!r}.{did_you_mean(self.precision, _PRECISIONS)}")
        if _PRECISION_HINT in self.properties:
            raise InputError(f"give `precision` in place of {_PRECISION_HINT}, so that the tolerance can follow it.")

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        return OpenVinoRunner(model, None, self.device, self.precision, self.threads, self.properties)

    def target(self) -> Target:
        is_cpu = self.device == "CPU"
        device: Any = "gpu" if names_device(self.device, "GPU") else "cpu" if is_cpu else "other"
        return replace(OPENVINO, device=device, may_saturate=is_cpu, widens_float16=is_cpu)

    def preset(self) -> str:
        return self.precision

    def profile(self, model: Graph, feeds: Sequence[Feed], runs: int) -> list[Kernel]:
        properties = {**self.properties, "PERF_COUNT": "YES"}
        times = []
        with OpenVinoRunner(model, None, self.device, self.precision, self.threads, properties) as runner:
            for feed in [*feeds] * (runs + 1):
                runner.infer(feed, check_inputs=False)
                times.append(runner.kernel_times())
            compressed = runner.compressed_kernels()
        kernels = []
        for (name, op, kind), seconds in median_times(times[len(feeds) :]):
            is_product = op_traits.layer_kind(op) in ("matrix", "conv")
            has_integers = kind.lower().endswith(("i8", "u8")) or name in compressed
            kernels.append(Kernel(name, op, seconds, self.device, is_product and has_integers))
        return kernels


class OpenVinoRunner(ModelRunner):
    """Runs a model on OpenVINO. The options are those of `OpenVinoBackend`."""

    def __init__(
        self,
        model: ModelSource,
        name: str | None = None,
        device: str = "CPU",
        precision: Literal["fp32", "fp16", "bf16"] = "fp32",
        threads: int | None = None,
        properties: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, name, "openvino")
        self._options = OpenVinoBackend(device, precision, threads, properties or {})
        self._request: Any = None

    def load_impl(self, graph: Graph) -> None:
        main = graph.index.main
        for port in (*main.input_ports, *main.output_ports):
            if port.info.type.WhichOneof("value") not in (None, "tensor_type"):
                raise BackendError(f"OpenVINO takes and returns only tensors, and {port.tensor.name!r} is not one.")
        self._graph = graph
        self._prepare([])

    def _prepare(self, overridden: list[str]) -> None:
        """Compile the model, with the inputs in `overridden` as required inputs.

        OpenVINO turns an input that has a default into a constant, so an input that is to be fed loses its initializer.
        """
        graph = self._graph.copy()
        for name in overridden:
            edits.remove_initializer(graph.tensor(name))
        if graph.header.functions:  # OpenVINO does not support local functions
            inline_functions(graph)
        compiled = self._compile(graph)
        self._require_precision(compiled)
        # OpenVINO merges names, such as an Identity's input and output, so match tensors by position where possible.
        self._inputs = list(model_inputs(graph))
        self._outputs = [tensor.name for tensor in graph.index.main.outputs]
        if len(compiled.inputs) != len(self._inputs):
            self._inputs = [next(n for n in self._inputs if n in port.get_names()) for port in compiled.inputs]
        if len(compiled.outputs) != len(self._outputs):
            raise BackendError(f"OpenVINO gives {len(compiled.outputs)} outputs, not {len(self._outputs)}.")
        self._compiled = compiled
        self._request, self._overridden = compiled.create_infer_request(), overridden

    def _compile(self, graph: Graph) -> Any:
        options, core = self._options, _library().Core()
        properties: dict[str, Any] = {_PRECISION_HINT: _PRECISIONS[options.precision]}
        if options.precision == "fp32":
            properties["EXECUTION_MODE_HINT"] = "ACCURACY"  # otherwise OpenVINO may quantize activations
        if options.threads:
            properties["INFERENCE_NUM_THREADS"] = options.threads
        # OpenVINO finds external data only next to a model file.
        with _system.temporary_folder() as folder:
            path = Path(folder, "model.onnx")
            write_model(graph, path, WeightLayout())
            try:
                model = core.read_model(path)
                _bypass_string_copies(model)
                return core.compile_model(model, options.device, {**properties, **options.properties})
            except Exception as error:
                raise BackendError(f"OpenVINO cannot load the model: {_explain(error)}") from error

    def _require_precision(self, compiled: Any) -> None:
        """Raise unless the requested precision is used. OpenVINO silently picks another if the device lacks it."""
        if _PRECISION_HINT in compiled.get_property("SUPPORTED_PROPERTIES"):  # AUTO and HETERO do not report it
            used, options = compiled.get_property(_PRECISION_HINT).get_type_name(), self._options
            if used != _PRECISIONS[options.precision]:
                raise BackendError(
                    f"OpenVINO cannot compute in {options.precision} on this {options.device}, and would use {used}."
                )

    def deactivate_impl(self) -> None:
        self._request = self._compiled = None

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        given = [name for name in self.get_optional_input_metadata() if name in feed_dict]
        if new := [name for name in given if name not in self._overridden]:
            self._prepare(self._overridden + new)
        for name in set(self._overridden).difference(feed_dict):
            feed_dict[name] = self._graph.weights.read(cast("TensorProto", self._graph.tensor(name).initializer))
        try:
            for position, name in enumerate(self._inputs):
                self._request.set_input_tensor(position, _to_tensor(np.asarray(feed_dict[name])))
            self._request.start_async()  # `infer` would convert every output a second time
            self._request.wait()
        except RuntimeError as error:
            raise BackendError(f"OpenVINO failed: {_explain(error)}") from error
        return {name: _to_array(self._request.get_output_tensor(i)) for i, name in enumerate(self._outputs)}

    def kernel_times(self) -> dict[tuple[str, str, str], float]:
        """Return the seconds of the last run by node, op and implementation. It needs the property `PERF_COUNT`."""
        ran = (info for info in self._request.profiling_info if info.status.name == "EXECUTED")
        return {(info.node_name, info.node_type, info.exec_type): info.real_time.total_seconds() for info in ran}

    def compressed_kernels(self) -> set[str]:
        """Return the names of the kernels that read their weights as integers."""
        ops = (op for op in self._compiled.get_runtime_model().get_ordered_ops() if len(op.inputs()) > 1)
        return {op.get_friendly_name() for op in ops if op.input(1).get_element_type().bitwidth <= 8}

    def library_version(self) -> str:
        return f"openvino {_library().__version__.split('-')[0]}"

    def to_backend(self) -> tuple[Backend, ModelSource] | None:
        return (self._options, self.model) if type(self) is OpenVinoRunner else None


def _library() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return import_extra("openvino", "openvino")


def _bypass_string_copies(model: Any) -> None:
    """Bypass Identity ops on strings. OpenVINO copies them as raw bytes, then crashes on a double free."""
    for op in model.get_ordered_ops():
        if op.get_type_name() == "Identity" and op.get_output_element_type(0).get_type_name() == "string":
            for consumer in op.output(0).get_target_inputs():
                consumer.replace_source_output(op.input_value(0))


def _to_tensor(array: Any) -> Any:
    library = _library()
    if array.dtype.kind in "OUS":
        return library.Tensor(array.astype(str))
    for name, dtype in _NOT_IN_NUMPY.items():
        if array.dtype == dtype:
            tensor = library.Tensor(getattr(library.Type, name), library.Shape(array.shape))
            tensor.data.view(dtype)[...] = array
            return tensor
    # OpenVINO does not accept `longlong`, and only a view turns that into the equal `int64`.
    return library.Tensor(np.array(array, array.dtype.name, order="C").view(array.dtype.name))


def _to_array(tensor: Any) -> Any:
    kind = tensor.element_type.get_type_name()
    if kind == "string":
        return np.array(tensor.str_data, object).reshape(tuple(tensor.shape))
    if kind != "boolean" and tensor.element_type.bitwidth < 8:
        raise BackendError(f"an output of OpenVINO has the packed type {kind}. Cast it to a wider one in the model.")
    return np.array(tensor.data.view(_NOT_IN_NUMPY[kind]) if kind in _NOT_IN_NUMPY else tensor.data)


def _explain(error: Exception) -> str:
    """Return the text of an OpenVINO error without its C++ source locations."""
    return re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+: ?", "", one_line(error))
