"""The IR version that a model needs. A runtime refuses a newer one than it knows, whatever the opset."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, helper

from onnxchain.loaders.graph import protos

_FIRST_TYPE_OF = {4: TensorProto.BFLOAT16, 9: 17, 10: 21, 11: 23, 12: 24, 13: 25, 14: 27}
"""The lowest number of an element type that each IR version has added."""


def lowest_ir_version(model: ModelProto) -> int:
    """Return the lowest IR version that has the model's opsets, types and features."""
    graphs = [model.graph, *(body for node in protos.all_nodes(model) for _, body in protos.subgraphs(node))]
    infos = [info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)]
    types = {info.type.tensor_type.elem_type for info in infos} | {t.data_type for t, _ in protos.all_tensors(model)}
    needs = {version: max(types, default=0) >= first for version, first in _FIRST_TYPE_OF.items()}
    features = [
        (4, model.ir_version >= 4),  # before that, an input with an initializer is a constant
        (6, any(graph.sparse_initializer for graph in graphs)),
        (7, model.training_info),
        (8, model.functions or any(info.type.HasField("optional_type") for info in infos)),
        (9, any(function.attribute_proto for function in model.functions)),
        (10, any(function.overload for function in model.functions)),
        (11, model.configuration),
    ]
    for_opsets = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    return max([for_opsets, *(version for version, is_needed in (*needs.items(), *features) if is_needed)])
