"""Copying nodes from elsewhere, such as a function's or a Loop's body, into a scope."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.builder import insert_node
from onnxchain.loaders.graph.ir.core import Scope, Tensor


def splice_nodes(
    scope: Scope, nodes: Iterable[NodeProto], bound: Mapping[str, Tensor], prefix: str
) -> dict[str, Tensor]:
    """Add copies of sorted nodes to a scope, and return the tensor for each name that is bound or that they define.

    What the nodes define gets a new name that starts with `prefix`. Names that they read and that are not `bound` keep
    their meaning in the scope.
    """
    copies = [protos.clone(node) for node in nodes]
    names = {name: tensor.name for name, tensor in bound.items()}
    tensors = dict(bound)
    for node in copies:
        original = list(node.output)
        _rename(node, names, scope, prefix)
        tensors |= zip(original, insert_node(scope, node).outputs, strict=True)
    scope.index.edited = True
    return tensors


def _rename(node: NodeProto, names: dict[str, str], scope: Scope, prefix: str) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for _, body in protos.subgraphs(node):
        _rename_body(body, dict(names), scope, prefix)
    names |= {name: scope.index.fresh_name(prefix + name) for name in node.output if name}
    node.output[:] = [names[name] if name else "" for name in node.output]
    node.name = scope.index.fresh_node_name(prefix + (node.name or node.op_type))


def _rename_body(body: GraphProto, names: dict[str, str], scope: Scope, prefix: str) -> None:
    sparse = (tensor.values for tensor in body.sparse_initializer)
    defined: list[ValueInfoProto | TensorProto] = [*body.input, *body.initializer, *sparse]
    names |= {name: scope.index.fresh_name(prefix + name) for name in dict.fromkeys(item.name for item in defined)}
    for node in body.node:
        _rename(node, names, scope, prefix)
    for item in defined + list(body.output) + list(body.value_info):
        item.name = names.get(item.name, item.name)
