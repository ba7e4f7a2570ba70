"""New nodes of any domain, from Python's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import NodeProto

from onnxchain.loaders.graph import attributes, editing
from onnxchain.loaders.graph.ir import Node, Scope, Tensor
from onnxchain.loaders.graph.schemas import find_schema


def create_node(
    scope: Scope,
    op_type: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[str],
    values: Mapping[str, Any],
    name: str,
    domain: str = "",
) -> Node:
    """Add a node with these attribute values. A domain that the model does not import yet gets version 1."""
    index = scope.index
    proto = NodeProto(op_type=op_type, name=name, input=[""] * len(inputs), output=outputs, domain=domain or None)
    schema = find_schema(op_type, index.opset(domain) or 1, domain)
    for key, value in values.items():
        if value is not None:
            kind = attributes.declared_type(schema, key)
            proto.attribute.append(attributes.encode(key, value, index.weights, kind))
    node = editing.insert_node(scope, proto)
    for position, tensor in enumerate(inputs):
        editing.set_input(node, position, tensor)
    index.import_domain(domain)
    return node
