"""The methods of `Node` and `Tensor` that need more than the index."""

from __future__ import annotations

from typing import Any

from onnx import AttributeProto, ModelProto

from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.large_constants import stored_value
from onnxchain.loaders.graph.ir import attributes
from onnxchain.loaders.graph.ir.core import Node, Tensor
from onnxchain.loaders.graph.ir.export import export_node


def tensor_value(tensor: Tensor, as_list: bool) -> Any:
    stored = stored_value(tensor)
    if stored is None:
        raise InputError(f"tensor {tensor.name!r} is not a dense constant, so it has no value to read.")
    value = tensor.scope.index.weights.read(stored)
    return value.tolist() if as_list else value


def known_attributes(node: Node) -> dict[str, AttributeProto]:
    schema = attributes.schema_for(node)
    holder = ModelProto()
    whole = holder.graph.node.add()
    whole.attribute.extend(a for a in export_node(node).attribute if schema is None or a.name in schema.attributes)
    for tensor, _ in protos.all_tensors(holder):
        node.scope.index.weights.fill(tensor)
    return {attribute.name: attribute for attribute in whole.attribute}
