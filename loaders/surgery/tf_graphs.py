"""Steps that import frozen TensorFlow graphs. They need the extra `tf`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf import message, text_format
from onnx import ModelProto

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, nearest, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io.reader import require_file
from onnxchain.loaders.surgery.tf_conversion import check_opset, convert, tensorflow, tf2onnx

_PLUMBING = frozenset(
    {"Assign", "AssignAdd", "AssignSub", "Enter", "LoopCond", "NextIteration", "ReadVariableOp", "Switch"}
    | {"VarIsInitializedOp"}
)
_VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})


@dataclass(frozen=True)
class GraphFromFrozen(Loader[tuple[Any, list[str]]]):
    """Read a frozen TensorFlow graph, for `OnnxFromTfGraph`. It gives the `tf.Graph` and the names of its outputs."""

    uses_framework: ClassVar[bool] = True

    path: FilePath | Any
    """A `.pb` or `.pbtxt` file. From Python also a `GraphDef` or a `tf.Graph`."""
    outputs: Sequence[str] | None = None
    """The output tensors, such as `logits:0`. By default, the results that nothing reads."""

    def load(self, upstream: Upstream) -> tuple[Any, list[str]]:
        graph = self.path if isinstance(self.path, tensorflow().Graph) else _import(self.path)
        outputs = _unread(graph) if self.outputs is None else _tensor_names(graph, self.outputs)
        if not outputs:
            raise InputError("the graph has no result that could be an output. Name some as outputs.")
        return graph, outputs


@dataclass(frozen=True)
class OnnxFromTfGraph(Loader[ModelProto]):
    """Convert a frozen TensorFlow graph with tf2onnx. An op that it does not support is an error."""

    uses_framework: ClassVar[bool] = True

    graph: Any
    """`GraphFromFrozen`, or else a `tf.Graph` and its output names as a pair, or a callable that returns them."""
    opset: int | None = None
    """From 7 to 18. The default is 11."""
    optimize: bool | None = None
    """False skips the optimizers of TensorFlow and tf2onnx."""

    def sources(self) -> tuple[Any, ...]:
        return (self.graph,)

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        pair = upstream.value(self.graph)
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], tensorflow().Graph)):
            raise InputError(
                f"expected a tf.Graph and its output names, not {type(pair).__name__}. Use GraphFromFrozen."
            )
        outputs = _tensor_names(pair[0], pair[1])
        graph_def = _needed(pair[0].as_graph_def(add_shapes=True), outputs)
        inputs = [f"{node.name}:0" for node in graph_def.node if node.op == "Placeholder"]
        if variables := [node.name for node in graph_def.node if node.op in _VARIABLES]:
            raise InputError(f"the graph is not frozen: {variables[0]!r} is a variable. Use OnnxFromSavedModel.")
        optimize = self.optimize is not False
        if optimize:
            with tensorflow().Graph().as_default():  # it cannot run eagerly
                graph_def = tf2onnx().tf_loader.tf_optimize(inputs, outputs, graph_def)
        return convert(graph_def, inputs, outputs, self.opset or 11, optimize, {})


graph_from_frozen = immediate(GraphFromFrozen)
onnx_from_tf_graph = immediate(OnnxFromTfGraph)


def _import(source: Any) -> Any:
    tf = tensorflow()
    graph_def = _read(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if not isinstance(graph_def, tf.compat.v1.GraphDef):
        raise InputError(f"expected a path, a GraphDef or a tf.Graph, not {type(source).__name__}.")
    with tf.Graph().as_default() as graph:
        try:
            tf.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError) as error:
            raise InputError(f"TensorFlow cannot load the graph: {one_line(error)}") from error
    return graph


def _read(path: Path) -> Any:
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        raise InputError(f"{path} is a SavedModel, not a frozen graph. Use OnnxFromSavedModel.")
    require_file(path)
    graph_def = tensorflow().compat.v1.GraphDef()
    try:
        if path.suffix == ".pbtxt":
            text_format.Parse(path.read_bytes(), graph_def)
        else:
            graph_def.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a frozen TensorFlow graph.") from error
    if not graph_def.node:
        raise InputError(f"{path} is not a frozen TensorFlow graph: it has no nodes.")
    return graph_def


def _unread(graph: Any) -> list[str]:
    ops = graph.get_operations()
    awaited = {earlier.name for op in ops for earlier in op.control_inputs}
    outputs: list[str] = []
    for op in ops:
        is_last = len(op.inputs) and op.name not in awaited and not any(tensor.consumers() for tensor in op.outputs)
        # A loop or a branch of TensorFlow 1 leaves its counters and its condition hanging.
        if is_last and op.type not in _PLUMBING | {"Exit"} and op.inputs[0].op.type != "Switch":
            outputs += (tensor.name for tensor in (op.outputs[:1] if "FusedBatchNorm" in op.type else op.outputs))
    return outputs or [op.outputs[0].name for op in ops if op.type == "Exit" and not op.outputs[0].consumers()]


def _tensor_names(graph: Any, names: Sequence[str]) -> list[str]:
    known = dict.fromkeys(tensor.name for op in graph.get_operations() for tensor in op.outputs)
    full = [name if ":" in name else f"{name}:0" for name in as_list(names)]
    for name in full:
        if name not in known:
            raise InputError(f"the TensorFlow graph has no tensor {name!r}.{nearest(name, known)}")
    return full


def _needed(graph_def: Any, outputs: Sequence[str]) -> Any:
    """The part of a graph that the outputs need, so that a label or a training op is no input and no error."""
    return tensorflow().compat.v1.graph_util.extract_sub_graph(graph_def, [n.rpartition(":")[0] for n in outputs])
