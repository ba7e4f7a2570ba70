"""A model in float16 with some nodes kept in float32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnx import TensorProto

from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import apply_plan, plan_fp16, select_nodes


@dataclass(frozen=True)
class KeepReason:
    """Why a node stays in float32."""

    reason: str
    with_weights: bool = False
    """Whether its weights do too. If not, they are stored in float16 and widened."""
    is_for_range: bool = False


KeptNodes = Mapping[str, KeepReason]
"""By the `key` of a node of the main graph."""


def key(node: Node) -> str:
    """What a node is known by in every copy of its graph."""
    return next((tensor.name for tensor in node.outputs if tensor), "")


@dataclass(frozen=True)
class Variant:
    graph: Graph
    keeps: KeptNodes
    halved: frozenset[str]
    """The keys of the nodes that compute in float16."""
    kept: Mapping[str, list[str]]
    """All nodes that stay in float32, measured or not, by the reason."""
    half_share: float | None
    """Of the bytes of the float32 weights, the share that is now float16. None if there were none."""


def convert(original: Graph, keeps: KeptNodes, keep_io_types: bool) -> Variant:
    graph = original.copy()
    chosen = {node: keep for name, keep in keeps.items() for node in select_nodes(graph, (), [name])}
    plan = plan_fp16(graph, chosen)
    plan.rounds_weights.update(node for node, keep in chosen.items() if not keep.with_weights)
    halved = frozenset(key(node) for node in plan.half_inputs if node.scope.owner is None)
    kept: dict[str, list[str]] = {}
    for node, reason in plan.kept.items():
        kept.setdefault(chosen[node].reason if node in chosen else reason, []).append(node.name or key(node))
    apply_plan(plan, keep_io_types)
    before = _float_weight_bytes(original)
    return Variant(graph, keeps, halved, kept, 1 - _float_weight_bytes(graph) / before if before else None)


def _float_weight_bytes(graph: Graph) -> int:
    tensors = (tensor for tensor, _ in protos.all_tensors(graph.snapshot()) if tensor.data_type == TensorProto.FLOAT)
    return sum(
        size for tensor in tensors if (size := dtypes.byte_size(tensor.data_type, tensor.dims)) >= SMALL_CONSTANT_BYTES
    )
