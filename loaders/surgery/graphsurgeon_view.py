"""A `Graph` that mirrors a `gs.Graph`, so that pattern matches can refer to the user's own nodes and tensors."""

from __future__ import annotations

import sys
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, ValueInfoProto

from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import is_surgeon_graph
from onnxchain.loaders.graph.ir import Node, Scope, Tensor
from onnxchain.loaders.graph.weights import WeightStore


class GraphsurgeonView:
    """A structural copy of a `gs.Graph`: names, op types and connections, but no tensor values.

    `graph` is the copy, and `originals` maps its nodes and tensors back to the onnx-graphsurgeon objects.
    """

    def __init__(self, original: Any) -> None:
        model = ModelProto(ir_version=8)
        _copy_structure(original, model.graph)
        self.graph = Graph(model, WeightStore())
        self.originals: dict[Node | Tensor, Any] = {}
        self._pair(original, self.graph.index.main)

    def _pair(self, original: Any, scope: Scope) -> None:
        for gs_node, node in zip(original.nodes, scope.nodes, strict=True):
            self.originals[node] = gs_node
            self.originals |= zip([*node.inputs, *node.outputs], [*gs_node.inputs, *gs_node.outputs], strict=True)
            for inner in node.subgraphs:
                self._pair(gs_node.attrs[inner.attribute], inner)


def _copy_structure(original: Any, graph: GraphProto) -> None:
    constant = sys.modules["onnx_graphsurgeon"].Constant
    for name in dict.fromkeys(t.name for node in original.nodes for t in node.inputs if isinstance(t, constant)):
        graph.initializer.add(name=name)
    graph.input.extend(ValueInfoProto(name=tensor.name) for tensor in original.inputs)
    graph.output.extend(ValueInfoProto(name=tensor.name) for tensor in original.outputs)
    for node in original.nodes:
        proto = graph.node.add(op_type=node.op, name=node.name, domain=node.domain or "")
        proto.input.extend(tensor.name for tensor in node.inputs)
        proto.output.extend(tensor.name for tensor in node.outputs)
        for name, value in node.attrs.items():
            if is_surgeon_graph(value):
                body = proto.attribute.add(name=name, type=AttributeProto.GRAPH).g
                body.SetInParent()
                _copy_structure(value, body)
