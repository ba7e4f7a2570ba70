"""From the index back to ONNX's messages."""

from __future__ import annotations

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.builder import Index
from onnxchain.loaders.graph.ir.core import Node, Scope, Tensor
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes


def export_model(index: Index) -> ModelProto:
    """A new message for the model as it is now. An edited graph comes out sorted."""
    model = protos.clone(index.model)
    if index.edited:
        edits.make_results_unique(index)
        _export_scope(index.main, model.graph)
    return model


def export_node(node: Node) -> NodeProto:
    """A node's message, with its subgraphs as they are now. Without subgraphs it is not a copy."""
    if not node.subgraphs:
        return node.proto
    proto = protos.clone(node.proto)
    for scope, (_, graph) in zip(node.subgraphs, protos.subgraphs(proto), strict=True):
        _export_scope(scope, graph)
    return proto


def _export_scope(scope: Scope, graph: GraphProto) -> None:
    for field in ("node", "initializer", "sparse_initializer", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(map(export_node, sorted_nodes(scope)))
    graph.initializer.extend(tensor.initializer for tensor in scope.stored if tensor.initializer is not None)
    graph.sparse_initializer.extend(tensor.sparse for tensor in scope.stored if tensor.sparse is not None)
    graph.input.extend(_named(port.info, port.tensor) for port in scope.input_ports)
    graph.output.extend(_named(port.info, port.tensor) for port in scope.output_ports)
    graph.value_info.extend(_named(info, tensor) for tensor, info in scope.value_info.items() if tensor.is_defined)


def _named(info: ValueInfoProto, tensor: Tensor) -> ValueInfoProto:
    info.name = tensor.name
    return info
