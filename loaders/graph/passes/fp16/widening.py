"""Turning the bfloat16 parts of a model into float32, from where they can be converted to float16."""

from __future__ import annotations

from onnx import TensorProto

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits, stored_value
from onnxchain.loaders.graph.passes.fp16.weight_conversion import converted

_BF16, _FP32 = int(TensorProto.BFLOAT16), int(TensorProto.FLOAT)


def widen_bfloat16(graph: Graph, keep_io_types: bool) -> None:
    """Replace bfloat16 by float32. With `keep_io_types`, Casts keep the type of the model's inputs and outputs."""
    main = graph.index.main
    kept = [port for port in (*main.input_ports, *main.output_ports) if keep_io_types and not port.tensor.is_stored]
    kept = [port for port in kept if port.info.type.tensor_type.elem_type == _BF16]
    for scope in main.walk():
        for tensor in scope.tensors.values():
            stored = stored_value(tensor) or tensor.initializer
            if stored is not None and stored.data_type == _BF16:
                edits.set_constant(tensor, converted(graph.weights, stored, _FP32))
        for node in (node for node in scope.nodes if not node.domain):
            for name in {"to", "dtype", "output_dtype"}.intersection(node.attrs):
                node.attrs.update({name: _FP32} if node.attribute(name) == _BF16 else {})
            if node.op == "ConstantOfShape" and (fill := node.attribute("value")) and fill.data_type == _BF16:
                edits.set_attribute(node, "value", converted(graph.weights, fill, _FP32))
        ports = [port for port in (*scope.input_ports, *scope.output_ports) if port not in kept]
        for info in (*scope.value_info.values(), *(port.info for port in ports)):
            if info.type.tensor_type.elem_type == _BF16:
                info.type.tensor_type.elem_type, graph.index.edited = _FP32, True
    for tensor in dict.fromkeys(port.tensor for port in kept):
        inner = edits.new_tensor(main, f"{tensor.name}_fp32")
        edits.set_value_info(tensor, None)
        edits.redirect(tensor, inner)
        if tensor.producer is None:
            edits.add_node(main, "Cast", [tensor], [inner], {"to": _FP32})
        else:
            edits.set_output(tensor.producer, tensor.producer.outputs.index(tensor), inner)
            edits.add_node(main, "Cast", [inner], [tensor], {"to": _BF16})
