"""Build mixed-precision variants of a model: float16, with chosen nodes kept in float32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnx import TensorProto

from onnxchain.comparators.tuning.search import KeptNodes
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import apply_plan, plan_fp16, select_nodes


def node_key(node: Node) -> str:
    """Return the name of a node's first output, which identifies the node in every copy of its graph."""
    return next((tensor.name for tensor in node.outputs if tensor), "")


@dataclass(frozen=True)
class Variant:
    """A model converted to float16, except for the nodes in `keeps`."""

    graph: Graph
    keeps: KeptNodes
    fp16_nodes: frozenset[str]
    """The keys of the nodes that compute in float16."""
    kept: Mapping[str, list[str]]
    """The names of all nodes that stay in float32, grouped by reason. This includes those that the conversion keeps by
    itself."""
    fp16_share: float | None
    """The fraction of the original float32 weight bytes that became float16. None if there were no such weights."""


def convert(original: Graph, keeps: KeptNodes, keep_io_types: bool) -> Variant:
    """Convert a copy of a graph to float16, except for the nodes in `keeps`."""
    graph = original.copy()
    chosen = {node: keep for name, keep in keeps.items() for node in select_nodes(graph, (), [name])}
    plan = plan_fp16(graph, chosen)
    plan.rounds_weights.update(node for node, keep in chosen.items() if not keep.with_weights)
    fp16_nodes = frozenset(node_key(node) for node in plan.half_inputs if node.scope.owner is None)
    kept: dict[str, list[str]] = {}
    for node, reason in plan.kept.items():
        kept.setdefault(chosen[node].reason if node in chosen else reason, []).append(node.name or node_key(node))
    apply_plan(plan, keep_io_types)
    before = _float_weight_bytes(original)
    return Variant(graph, keeps, fp16_nodes, kept, 1 - _float_weight_bytes(graph) / before if before else None)


def _float_weight_bytes(graph: Graph) -> int:
    tensors = (tensor for tensor, _ in protos.all_tensors(graph.snapshot()) if tensor.data_type == TensorProto.FLOAT)
    return sum(
        size for tensor in tensors if (size := dtypes.byte_size(tensor.data_type, tensor.dims)) >= SMALL_CONSTANT_BYTES
    )
