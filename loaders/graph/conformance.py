"""What ONNX's own checker says of a model. It takes a stub for a tensor that is held in memory."""

from __future__ import annotations

from onnx import ModelProto, checker, shape_inference

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.errors import one_line
from onnxchain.loaders.graph.model import Graph
from onnxchain.loaders.graph.storage.weights import LARGE, TOKEN_PREFIX, point_to


def checker_complaint(graph: Graph) -> str | None:
    """The first breach of the standard in the model's structure."""
    try:
        checker.check_model(_checkable(graph))
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return one_line(error)
    return None


def type_conflict(graph: Graph) -> str | None:
    """The first place where types or shapes do not fit together."""
    try:
        shape_inference.infer_shapes(_checkable(graph), check_type=True, strict_mode=True)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        first = str(error).strip().splitlines()[0]
        return first.removeprefix("[ShapeInferenceError] ").removeprefix("Inference error(s): ")
    return None


def _checkable(graph: Graph) -> ModelProto:
    model = graph.skeleton()
    for tensor, holder in protos.all_tensors(model):
        if graph.weights.is_absent(tensor):
            point_to(tensor, TOKEN_PREFIX)
        elif (weight := graph.weights.find(tensor)) and (
            weight.span.length < LARGE or not protos.may_be_external(tensor, holder)
        ):
            graph.weights.fill(tensor)
    return model
