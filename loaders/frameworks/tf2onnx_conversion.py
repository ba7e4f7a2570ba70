"""The tf2onnx conversion that all TensorFlow importers share. Failures that tf2onnx only logs are raised as errors."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import ModelProto, checker

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, StepError, did_you_mean, import_extra, listed, one_line
from onnxchain.loaders.graph import protos

_DEFAULT_OPSET = 17
_OPSETS = range(7, 19)


def tensorflow() -> Any:
    """Import and return TensorFlow."""
    return import_extra("tensorflow", "tf")


def tf2onnx() -> Any:
    """Import and return tf2onnx."""
    tensorflow()
    return import_extra("tf2onnx", "tf")


def check_opset(opset: int | None) -> None:
    """Raise an `InputError` if tf2onnx cannot write this opset. None, which selects the default, is accepted."""
    if opset is not None and opset not in _OPSETS:
        raise InputError(f"tf2onnx writes opsets {_OPSETS[0]} to {_OPSETS[-1]}, not {opset}. Add ConvertOpset.")


def convert_function(function: Any, opset: int | None, optimize: bool, layers: Sequence[str] = ()) -> ModelProto:
    """Freeze the variables of a TensorFlow concrete function and convert it to ONNX. `layers` may name its outputs."""
    tf = tensorflow()
    names = _output_names(function.structured_outputs, layers)
    specs = [spec for spec in tf.nest.flatten(function.structured_input_signature) if isinstance(spec, tf.TensorSpec)]
    inputs = [tensor.name for tensor in function.inputs[: len(specs)]]
    outputs = [tensor.name for tensor in function.outputs[: len(names)]]
    wanted = [spec.name or name.removesuffix(":0") for spec, name in zip(specs, inputs, strict=True)]
    wanted += [f"{name}_output" if name in wanted else name for name in names]
    with tf.device("/cpu:0"), _capture_failures():
        graph_def = tf2onnx().tf_loader.from_function(function, inputs, outputs)
    renames = dict(zip(inputs + outputs, wanted, strict=True))
    return convert(graph_def, inputs, outputs, opset or _DEFAULT_OPSET, optimize, renames)


def convert(
    graph_def: Any, inputs: list[str], outputs: list[str], opset: int, optimize: bool, renames: Mapping[str, str]
) -> ModelProto:
    """Convert a frozen `GraphDef` to ONNX and check the result. `renames` maps tensor names to their ONNX names."""
    tf, converter = tensorflow(), tf2onnx()
    _expand_gelu_erfc(graph_def)
    with _capture_failures() as failures, tf.Graph().as_default() as graph:
        try:
            tf.import_graph_def(graph_def, name="")
            converted = converter.tfonnx.process_tf_graph(
                graph, opset=opset, input_names=inputs, output_names=outputs, tensors_to_rename=dict(renames)
            )
        except Exception as error:
            failures.raise_if_unsupported(opset)
            failed_nodes = [node for node in graph_def.node if node.name in failures.failed]
            what = f"{failed_nodes[0].op} node {failed_nodes[0].name!r}" if failed_nodes else "the graph"
            raise StepError(f"tf2onnx cannot convert {what} at opset {opset}: {one_line(error)}") from error
        failures.raise_if_unsupported(opset)
        if optimize:
            converted = converter.optimizer.optimize_graph(converted)
        model: ModelProto = converted.make_model("converted from TensorFlow")
    _check(model)
    return model


def _expand_gelu_erfc(graph_def: Any) -> None:
    """Replace Erfc with `1 - Erf` in TensorFlow's exact GELU, because tf2onnx does not support Erfc.

    Erfc nodes outside a GELU are not replaced, because the subtraction would lose their small values.
    """
    tf = tensorflow()
    for node in [node for node in graph_def.node if node.op == "Erfc" and "gelu" in node.name.lower()]:
        erf = graph_def.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr=node.attr)
        one = graph_def.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": node.attr["T"]})
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0, node.attr["T"].type))
        node.op, node.input[:] = "Sub", [one.name, erf.name]


def _check(model: ModelProto) -> None:
    """Run the ONNX checker, but allow inputs and outputs of unknown rank, which it rejects and backends accept."""
    probe = protos.clone(model)
    for info in (*probe.graph.input, *probe.graph.output):
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.shape.SetInParent()
    try:
        checker.check_model(probe)
    except checker.ValidationError as error:
        raise StepError(f"tf2onnx wrote an invalid model: {one_line(error)}") from error


class _FailureLog(logging.Handler):
    """A log handler that collects the ops that tf2onnx does not support and the nodes that it failed to convert.

    tf2onnx only logs an unsupported op, and leaves it in the model as if it were a standard ONNX op.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unsupported: dict[str, str] = {}
        self.failed: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        arguments = [str(item) for item in record.args] if isinstance(record.args, tuple) else []
        if str(record.msg).startswith("Tensorflow op [") and len(arguments) == 2:
            self.unsupported.setdefault(arguments[1], arguments[0])
        elif str(record.msg).startswith("Failed to convert node"):
            self.failed += arguments[:1]
        logging.getLogger(__name__).debug("tf2onnx: %s", record.getMessage())

    def raise_if_unsupported(self, opset: int) -> None:
        if self.unsupported:
            newer = f"Try opset={_OPSETS[-1]}, or rewrite" if opset < _OPSETS[-1] else "Rewrite"
            raise StepError(
                f"TensorFlow's op {listed(self.unsupported)} (in {listed(self.unsupported.values())}) is not supported "
                f"at opset {opset}. {newer} that part with other ops."
            )


@contextlib.contextmanager
def _capture_failures() -> Iterator[_FailureLog]:
    """Capture tf2onnx's warnings and errors while the block runs, instead of printing them."""
    logger, handler = logging.getLogger("tf2onnx"), _FailureLog()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def tensor_names(graph: Any, names: Sequence[str]) -> list[str]:
    """Return full tensor names, adding `:0` to a bare op name. A name that the graph does not have is an error."""
    known = dict.fromkeys(tensor.name for op in graph.get_operations() for tensor in op.outputs)
    full = [name if ":" in name else f"{name}:0" for name in as_list(names)]
    for name in full:
        if name not in known:
            raise InputError(f"the TensorFlow graph has no tensor {name!r}.{did_you_mean(name, known)}")
    return full


def _output_names(outputs: Any, layers: Sequence[str]) -> list[str]:
    """Choose output names: the keys of a dict of outputs, or else the names of the output layers.

    If those do not give each output a unique name, use `output_0`, `output_1` and so on.
    """
    count = sum(item is not None for item in tensorflow().nest.flatten(outputs))
    names = sorted(map(str, outputs)) if isinstance(outputs, Mapping) else list(layers)
    return names if len(names) == len(set(names)) == count else [f"output_{position}" for position in range(count)]
