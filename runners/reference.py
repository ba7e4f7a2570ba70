"""The runner and backend for `onnx.reference`, the evaluator that comes with onnx."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxchain.errors import BackendError, one_line
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.target import Target
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.model_runner import ModelRunner


class ReferenceRunner(ModelRunner):
    """Runs a model on `onnx.reference`, which is slow and computes in the types that the model declares."""

    def __init__(self, model: ModelSource, name: str | None = None) -> None:
        super().__init__(model, name, "reference")
        self._evaluator: Any = None

    def load_impl(self, graph: Graph) -> None:
        from onnx.reference import ReferenceEvaluator

        graph.weights.require_present(graph.snapshot())
        edits.sort_nodes(graph.index)  # the evaluator needs the nodes in topological order
        try:
            self._evaluator = ReferenceEvaluator(graph.to_onnx(), new_ops=_missing_ops(graph))
        except Exception as error:
            raise BackendError(f"the reference evaluator cannot load the model: {_truncated_message(error)}") from error

    def deactivate_impl(self) -> None:
        self._evaluator = None

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        try:
            with np.errstate(all="ignore"):
                values = self._evaluator.run(None, feed_dict)
        except Exception as error:
            raise BackendError(f"the reference evaluator failed: {_truncated_message(error)}") from error
        return dict(zip(self._evaluator.output_names, map(_copy_output, values), strict=True))

    def library_version(self) -> str:
        return f"onnx {onnx.__version__}"

    def to_backend(self) -> tuple[Backend, ModelSource] | None:
        return (ReferenceBackend(), self.model) if type(self) is ReferenceRunner else None


def _missing_ops(graph: Graph) -> list[Any]:
    """Return implementations of the ops that the evaluator lacks at the model's opset.

    The evaluator has DequantizeLinear only from opset 19. That version only added types, so it also serves older
    opsets.
    """
    from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_19

    members = {"op_domain": "", "op_schema": onnx.defs.get_schema("DequantizeLinear", 19)}
    return [type("DequantizeLinear", (DequantizeLinear_19,), members)] if graph.opsets.get("", 19) < 19 else []


def _copy_output(value: Any) -> Any:
    """Copy an output, since the evaluator may return an array of the feed or a weight itself."""
    if isinstance(value, list):
        return [_copy_output(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.array(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def _truncated_message(error: Exception) -> str:
    """Return an error's text, truncated because some of the evaluator's errors list every op that it implements."""
    text = one_line(error)
    return text if len(text) < 300 else f"{text[:300]}…"


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    """The reference evaluator of onnx, in numpy."""

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        return ReferenceRunner(model)

    def target(self) -> Target:
        return Target(name="reference")
