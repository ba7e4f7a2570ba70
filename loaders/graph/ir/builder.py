"""Building the index of a model: linking every node to the tensors that it reads and defines."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.core import Index, Node, Port, Scope, Tensor
from onnxchain.loaders.graph.weights import WeightStore


def build_index(model: ModelProto, weights: WeightStore) -> Index:
    """Build the index of a model. The index wraps the model's messages and does not copy them."""
    index = Index(model, weights)
    _populate(index.main)
    return index


def insert_node(scope: Scope, proto: NodeProto) -> Node:
    """Add a `NodeProto` to a scope, and link it to the tensors that its inputs and outputs name."""
    node = Node(proto, scope)
    _define_outputs(node)
    _link_inputs(node)
    return node


def _populate(scope: Scope) -> None:
    _define_inputs_and_initializers(scope)
    # All definitions come first, because the nodes may be in any order.
    for proto in scope.proto.node:
        _define_outputs(Node(proto, scope))
    for node in scope.nodes:
        _link_inputs(node)
    for info in scope.proto.output:
        tensor = _resolve(scope, info.name)
        tensor.output_count += 1
        scope.output_ports.append(Port(tensor, info))
    for info in scope.proto.value_info:
        if described := scope.find(info.name):
            scope.value_info[described] = info


def _define_outputs(node: Node) -> None:
    index = node.scope.index
    node.scope.nodes[node] = None
    index.node_names.add(node.proto.name)
    for name in node.proto.output:
        tensor = index.local(node.scope, name) if name else index.omitted
        if name:
            if tensor.is_defined:
                index.defined_twice.append(name)
            tensor.producer = node
        node.outputs.append(tensor)


def _link_inputs(node: Node) -> None:
    """Connect a node to the tensors that it reads, and index its subgraphs."""
    index = node.scope.index
    for name in node.proto.input:
        tensor = _resolve(node.scope, name)
        node.inputs.append(tensor)
        if name:
            tensor.readers[node] = None
    for attribute, graph in protos.subgraphs(node.proto) if node.proto.attribute else ():
        node.subgraphs.append(Scope(index, graph, node, attribute))
        _populate(node.subgraphs[-1])
    if index.observer is not None:
        index.observer.node_changed(node)


def _resolve(scope: Scope, name: str) -> Tensor:
    """Return the tensor that a name refers to in a scope. An unknown name gets an undefined main-graph tensor."""
    index = scope.index
    if not name:
        return index.omitted
    tensor = scope.find(name)
    return index.local(index.main, name) if tensor is None else tensor


def _define_inputs_and_initializers(scope: Scope) -> None:
    for info in scope.proto.input:
        tensor = scope.index.local(scope, info.name)
        if tensor.is_input:
            scope.index.defined_twice.append(info.name)
        tensor.is_input = True
        scope.input_ports.append(Port(tensor, info))
    for initializer in scope.proto.initializer:
        _define_stored(scope, initializer.name).initializer = initializer
    for sparse in scope.proto.sparse_initializer:
        _define_stored(scope, sparse.values.name).sparse = sparse


def _define_stored(scope: Scope, name: str) -> Tensor:
    tensor = scope.index.local(scope, name)
    if tensor.is_stored:
        scope.index.defined_twice.append(name)
    scope.stored[tensor] = None
    return tensor
