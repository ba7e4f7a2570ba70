"""`OnnxFromTfGraph`: convert a frozen TensorFlow graph. It needs the extra `tf`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from onnx import ModelProto

from onnxchain.errors import InputError
from onnxchain.loaders.base import Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.tf2onnx_conversion import check_opset, convert, tensor_names, tensorflow, tf2onnx

_VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})


@dataclass(frozen=True)
class OnnxFromTfGraph(Loader[ModelProto]):
    """Convert a frozen TensorFlow graph to ONNX. The step fails on an op that tf2onnx does not support."""

    uses_framework: ClassVar[bool] = True

    graph: Any
    """A `GraphFromFrozen` step, a pair of a `tf.Graph` and its output names, or a callable that returns such a pair."""
    opset: int | None = None
    """The ONNX opset version to write, from 7 to 18. The default is 11."""
    optimize: bool | None = None
    """If False, skip the optimizers of TensorFlow and tf2onnx."""

    def sources(self) -> tuple[Any, ...]:
        return (self.graph,)

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        pair = upstream.value(self.graph)
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], tensorflow().Graph)):
            raise InputError(f"expected a tf.Graph and output names, not {type(pair).__name__}. Use GraphFromFrozen.")
        outputs = tensor_names(pair[0], pair[1])
        graph_def = _prune_to_outputs(pair[0].as_graph_def(add_shapes=True), outputs)
        inputs = [f"{node.name}:0" for node in graph_def.node if node.op == "Placeholder"]
        if variables := [node.name for node in graph_def.node if node.op in _VARIABLES]:
            raise InputError(f"the graph is not frozen: {variables[0]!r} is a variable. Use OnnxFromSavedModel.")
        optimize = self.optimize is not False
        if optimize:
            with tensorflow().Graph().as_default():  # the optimizer cannot run in eager mode
                graph_def = tf2onnx().tf_loader.tf_optimize(inputs, outputs, graph_def)
        return convert(graph_def, inputs, outputs, self.opset or 11, optimize, {})


onnx_from_tf_graph = immediate(OnnxFromTfGraph)


def _prune_to_outputs(graph_def: Any, outputs: Sequence[str]) -> Any:
    """Prune a graph to what its outputs need, so that labels do not become inputs and training ops cause no errors."""
    return tensorflow().compat.v1.graph_util.extract_sub_graph(graph_def, [n.rpartition(":")[0] for n in outputs])
