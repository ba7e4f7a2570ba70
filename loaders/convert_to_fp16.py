"""`ConvertToFp16`: convert a model from float32 to float16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnx import TensorProto

from onnxchain.errors import InputError
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import (
    Raised,
    apply_plan,
    inline_functions,
    plan_fp16,
    raise_opset,
    require_raisable,
    select_nodes,
    widen,
)


@dataclass(frozen=True)
class ConvertToFp16(CheckedTransform):
    """Convert float32 or bfloat16 weights and computation to float16, or float32 ones to bfloat16.

    A node stays in float32 if its op does not support float16, if it uses a constant outside float16's range (such as a
    mask value or an epsilon), if it sums the squares of a norm, or if sizes, integers or angles are computed from its
    result. The step does not run the model, so it cannot detect other activations that overflow. Local functions are
    inlined.
    """

    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""
    keep_io_types: bool | None = None
    """If False, convert the model's inputs and outputs to float16 too."""
    keep_ops: Sequence[str] | None = None
    """Op types to keep in float32."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to keep in float32. Each entry is a name or glob pattern, matched against node names and output names."""
    dtype: Literal["float16", "bfloat16"] = "float16"
    """The 16-bit type. bfloat16 has the range of float32, and raises the opset to 22. It is for GPUs: ONNX Runtime's
    CPU provider has few kernels for it."""
    raise_nodes: Raised | None = None
    """More nodes to keep in float32. It maps a node's first output to `weights`, if its weights may still be stored in
    16 bits, or to `float`. `optimize` writes it into a recipe."""

    def transform(self, graph: Graph) -> None:
        if self.dtype not in ("float16", "bfloat16"):
            raise InputError(f"dtype must be 'float16' or 'bfloat16', not {self.dtype!r}.")
        graph.validate()
        inline_functions(graph)
        if self.dtype == "bfloat16":
            raise_opset(graph, 22, "from which on all ops take bfloat16")
        else:
            widen(graph, TensorProto.BFLOAT16, self.keep_io_types is not False)
        dtype = TensorProto.BFLOAT16 if self.dtype == "bfloat16" else TensorProto.FLOAT16
        require_raisable(self.raise_nodes or {}, {tensor.name for node in graph.nodes() for tensor in node.outputs})
        raised = {n: kind for key, kind in (self.raise_nodes or {}).items() for n in select_nodes(graph, (), [key])}
        plan = plan_fp16(graph, select_nodes(graph, self.keep_ops, self.keep_nodes).union(raised), dtype)
        plan.rounds_weights.update(node for node, kind in raised.items() if kind == "weights")
        by_reason: dict[str, list[Node]] = {}
        for node, reason in plan.kept.items():
            by_reason.setdefault(reason, []).append(node)
        for reason, nodes in by_reason.items():
            others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
            graph.notes.append(f"kept {nodes[0]}{others} in float32: {reason}")
        apply_plan(plan, self.keep_io_types is not False)


convert_to_fp16 = immediate(ConvertToFp16)
