"""The step that converts a model to float16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import apply_plan, inline_functions, plan_fp16, select_nodes


@dataclass(frozen=True)
class ConvertToFp16(Transform):
    """Compute and store in float16 what was float32.

    Some nodes stay in float32: those whose op has no float16 form, those that work on constants beyond its range
    (a mask, an epsilon) and those from which sizes or integers follow. It does not run the model, so it cannot
    see activations overflow. Local functions are inlined.
    """

    copy: bool | None = None
    """False changes a `ModelProto` that is passed in."""
    keep_io_types: bool | None = None
    """False makes the inputs and outputs float16 too."""
    keep_ops: Sequence[str] | None = None
    """Op types that stay in float32."""
    keep_nodes: Sequence[str] | None = None
    """Nodes that stay in float32: names or patterns, of the node or of one of its outputs."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        inline_functions(graph)
        plan = plan_fp16(graph, select_nodes(graph, self.keep_ops, self.keep_nodes))
        by_reason: dict[str, list[Node]] = {}
        for node, reason in plan.kept.items():
            by_reason.setdefault(reason, []).append(node)
        for reason, nodes in by_reason.items():
            others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
            graph.notes.append(f"kept {nodes[0]}{others} in float32: {reason}")
        apply_plan(plan, self.keep_io_types is not False)


convert_to_fp16 = immediate(ConvertToFp16)
