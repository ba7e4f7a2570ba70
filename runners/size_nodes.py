"""Finding the nodes that compute sizes, positions and masks, which a provider rightly leaves to the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_value
from onnxchain.runners.providers.settings import Provider, provider_settings

_INDEX_TYPES = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
_CHEAP = op_traits.SELECTIONS | op_traits.ELEMENTWISE | op_traits.REDUCTIONS
_CHEAP |= {"Concat", "Constant", "ConstantOfShape", "CumSum", "GatherND", "Pad", "Range", "ScatterND", "Trilu"}
_MAX_SETTING = 64
"""A constant with more floats is a weight."""


def with_size_nodes(graph: Graph, providers: Sequence[Provider] | None) -> tuple[Graph, list[str]]:
    """Return a graph in which every node has a name, and the names of the size nodes. The CPU needs neither."""
    if next(iter(provider_settings(providers or ["cpu"]))) == "cpu":
        return graph, []
    graph = graph.copy()
    ports = (port for scope in graph.index.main.walk() for port in scope.input_ports)
    sizes = {port.tensor for port in ports if port.info.type.tensor_type.elem_type in _INDEX_TYPES}

    def is_size(tensor: Tensor) -> bool:
        if (stored := stored_value(tensor)) is None:
            return tensor in sizes
        return stored.data_type in _INDEX_TYPES or math.prod(stored.dims) <= _MAX_SETTING

    names = []
    for node in graph.index.main.running_order():
        node.name = node.name or graph.index.fresh_node_name(f"{node.op_type} for {node.outputs[0].name}")
        if node.op in ("Shape", "Size") or (node.op in _CHEAP and all(map(is_size, filter(None, node.inputs)))):
            sizes.update(node.outputs)
            names.append(node.name)
        elif _converts_a_port(node):
            names.append(node.name)
    return graph, names


def _converts_a_port(node: Node) -> bool:
    """An NPU takes and gives integers."""
    is_first = node.op == "QuantizeLinear" and node.inputs[0].is_input
    return node.scope.owner is None and (is_first or (node.op == "DequantizeLinear" and node.outputs[0].is_output))
