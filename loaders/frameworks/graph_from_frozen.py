"""`GraphFromFrozen`: load a frozen TensorFlow graph. It needs the extra `tf`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from google.protobuf import message, text_format

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.tf2onnx_conversion import tensor_names, tensorflow
from onnxchain.loaders.graph.io import require_file

_BOOKKEEPING_OPS = frozenset(
    {"Assign", "AssignAdd", "AssignSub", "Enter", "LoopCond", "NextIteration", "ReadVariableOp", "Switch"}
    | {"VarIsInitializedOp"}
)


@dataclass(frozen=True)
class GraphFromFrozen(Loader[tuple[Any, list[str]]]):
    """Load a frozen TensorFlow graph for `OnnxFromTfGraph`. The result is a `tf.Graph` and its output names."""

    uses_framework: ClassVar[bool] = True

    path: FilePath | Any
    """A `.pb` or `.pbtxt` file. In Python it may also be a `GraphDef` or a `tf.Graph`."""
    outputs: Sequence[str] | None = None
    """The names of the output tensors, such as `logits:0`. The default is the results that have no consumers."""

    def load(self, upstream: Upstream) -> tuple[Any, list[str]]:
        graph = self.path if isinstance(self.path, tensorflow().Graph) else _import(self.path)
        outputs = _guess_outputs(graph) if self.outputs is None else tensor_names(graph, self.outputs)
        if not outputs:
            raise InputError("the graph has no result that could be an output. Name some as outputs.")
        return graph, outputs


graph_from_frozen = immediate(GraphFromFrozen)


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


def _guess_outputs(graph: Any) -> list[str]:
    """Guess a graph's outputs: the results of ops that have no consumers, apart from bookkeeping ops."""
    ops = graph.get_operations()
    control_dependencies = {earlier.name for op in ops for earlier in op.control_inputs}
    outputs: list[str] = []
    for op in ops:
        is_used = op.name in control_dependencies or any(tensor.consumers() for tensor in op.outputs)
        is_sink = len(op.inputs) and not is_used
        # TensorFlow 1 loops and branches leave their counters and conditions without consumers. Those are not outputs.
        if is_sink and op.type not in _BOOKKEEPING_OPS | {"Exit"} and op.inputs[0].op.type != "Switch":
            outputs += (tensor.name for tensor in (op.outputs[:1] if "FusedBatchNorm" in op.type else op.outputs))
    return outputs or [op.outputs[0].name for op in ops if op.type == "Exit" and not op.outputs[0].consumers()]
