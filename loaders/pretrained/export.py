"""Exporting a model of transformers without its weights, which the graph then finds in the safetensors files."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import sys
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.errors import InputError, StepError, import_extra
from onnxchain.loaders.cache_names import CACHE_SWITCH, STATES, STATES_MASK
from onnxchain.loaders.graph import Graph, Origin, dtypes, passes, protos
from onnxchain.loaders.graph.ir import edits, eliminate_dead_code
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, Weight, WeightStore
from onnxchain.loaders.pretrained.checkpoint import find_spans, load_module, quiet
from onnxchain.loaders.pretrained.signatures import ENCODED, Signature, signature_of

_log = logging.getLogger(__name__)
_OPSET = 18
_MAX_CAUSE = 300


def export_pretrained(folder: Path, task: str | None) -> Graph:
    """Export an encoder, a decoder or an encoder-decoder in float32, with its cache and dynamic axes."""
    module, weights = load_module(folder, task, "auto"), WeightStore()
    import_extra("onnxscript", "transformers")
    stubs = _take_out_weights(module, folder, weights)
    name = type(module).__name__
    try:
        with _silenced():
            signature = signature_of(module)
            _log.info("Tracing %s, which may take a minute", name)
            model = _trace(module, signature, stubs)
    except Exception as error:
        raise StepError(f"PyTorch cannot export {name}: {_cause(error)}") from error
    for stored in model.graph.initializer:
        if stored.data_location == TensorProto.EXTERNAL:
            own_name = stored.name
            stored.CopyFrom(stubs[stored.external_data[0].value])
            stored.name = own_name
        else:
            weights.lift(stored)
    graph = Graph(protos.clone(model), weights, Origin(folder / "config.json"))
    _declare_ports(graph, signature)
    if STATES in signature.inputs:
        _connect(graph)
    eliminate_dead_code(graph.index.main)
    graph.notes.append(f"exported {name}")
    return graph


def _take_out_weights(module: Any, folder: Path, weights: WeightStore) -> dict[str, TensorProto]:
    """Give a module float32 weights of which no large one is ever touched. Return their stubs, by address."""
    torch = sys.modules["torch"]
    large = {n: t for n, t in module.named_parameters() if t.is_floating_point() and t.nbytes >= LARGE_TENSOR_BYTES}
    spans, stubs = find_spans(folder, large), {}
    for name, tensor in module.named_parameters():
        if name in spans:
            dtype = dtypes.from_numpy(np.dtype(str(tensor.dtype).removeprefix("torch.")))
            stub = TensorProto(data_type=dtype, dims=tensor.shape)
            weights.attach(stub, Weight(spans[name]))
            tensor.data = torch.empty(tensor.shape)
            is_wide = stub.data_type == TensorProto.FLOAT
            stubs[str(tensor.data_ptr())] = stub if is_wide else passes.converted(weights, stub, TensorProto.FLOAT)
        elif tensor.is_floating_point():
            tensor.data = tensor.data.float()
    for inner in module.modules():
        for name, buffer in inner.named_buffers(recurse=False):
            setattr(inner, name, buffer.float() if buffer.is_floating_point() else buffer)
    module.config.dtype = torch.float32
    return stubs


def _trace(module: Any, signature: Signature, taken_out: Container[str]) -> Any:
    """Return the `ModelProto`. A weight that was taken out is external data, with its address as the location."""
    torch, ir = sys.modules["torch"], import_extra("onnx_ir", "transformers")
    names: list[str] = []

    class Flat(torch.nn.Module):  # type: ignore[name-defined, misc]
        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            outputs = signature.run(self.model, dict(zip(signature.inputs, tensors, strict=True)))
            names[:] = outputs
            return tuple(outputs.values())

    flat = Flat().eval()
    flat.model = module
    dynamic = torch.export.Dim.AUTO
    axes = tuple({i: dynamic for i, size in enumerate(s) if isinstance(size, str)} for s in signature.inputs.values())
    with torch.no_grad():
        example = tuple(signature.example().values())
        program = torch.export.export(flat, example, dynamic_shapes=(axes,), strict=False)
        _log.info("Translating its %s nodes to ONNX", f"{len(program.graph.nodes):,}")
        options = {"input_names": list(signature.inputs), "output_names": names, "opset_version": _OPSET}
        model = torch.onnx.export(program, optimize=False, verbose=False, **options).model
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if (address := str(getattr(tensor.raw, "data_ptr", int)())) in taken_out:
            value.const_value = ir.ExternalTensor(address, 0, 0, tensor.dtype, shape=tensor.shape, name=value.name)
    for node in model.graph.all_nodes():  # stack traces, which name the paths of this machine
        node.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values(), model.graph):
        value.metadata_props.clear()
    result = ir.to_proto(model)
    result.graph.ClearField("value_info")
    return result


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """On a failure, PyTorch prints its whole graph."""
    loggers = [logging.getLogger(name) for name in ("torch", "torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    with contextlib.ExitStack() as stack:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(logging.CRITICAL)
            stack.callback(logger.setLevel, level)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(quiet(sys.modules["transformers"]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    line = next(iter(re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines()), "")[:_MAX_CAUSE]
    return line if isinstance(error, InputError) else f"{type(error).__name__}: {line}"


def _declare_ports(graph: Graph, signature: Signature) -> None:
    """Name the dimensions. Raise if the exporter has fixed one, which means that the model branches on it."""
    main, names = graph.index.main, dict[object, str]()
    for port in main.input_ports:
        for found, wanted in zip(
            protos.declared_shape(port.info) or (), signature.inputs[port.tensor.name], strict=True
        ):
            if isinstance(wanted, str) and not isinstance(found, str):
                graph.warn(f"the model fixes the {wanted} of {port.tensor.name!r} at {found}")
            elif isinstance(wanted, str):
                names.setdefault(found, wanted)
    for port in (*main.input_ports, *main.output_ports):
        shape = [size if isinstance(size, int) else names.get(size) for size in protos.declared_shape(port.info) or ()]
        if port.tensor.name.startswith("present") and ".encoder" not in port.tensor.name:
            shape[2] = "total_sequence_length"
        protos.set_shape(port.info, shape)
    graph.index.edited = True


def _connect(graph: Graph) -> None:
    """Let a switch choose between the given keys and values of cross-attention and new ones, and link the encoder."""
    main = graph.index.main
    made = [port.tensor for port in main.output_ports if ".encoder." in port.tensor.name]
    given = [graph.tensor(tensor.name.replace("present", "past_key_values")) for tensor in made]
    for node in [node for tensor in given for node in tensor.readers if node.op == "Shape"]:
        # The exporter reads a size from any input that has it, but this cache is empty in the first run.
        if (axis := {(0, 1): 0, (2, 3): 1}.get((node.attribute("start", 0), node.attribute("end")))) is not None:
            edits.set_input(node, 0, graph.tensor(STATES))
            node.attrs.update(start=axis, end=axis + 1)
    passes.cache_cross_attention(graph, given, made, CACHE_SWITCH)
    links = {STATES: ENCODED} | ({STATES_MASK: "attention_mask"} if STATES_MASK in main.tensors else {})
    passes.link_parts(graph, links)
