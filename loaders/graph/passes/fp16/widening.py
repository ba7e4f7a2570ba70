"""Turning the parts of a model that are in a 16-bit float into float32."""

from __future__ import annotations

from onnx import TensorProto

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits, stored_value
from onnxchain.loaders.graph.passes.fp16.weight_conversion import converted

_FP32 = int(TensorProto.FLOAT)


def widen(graph: Graph, narrow: int, keep_io_types: bool) -> None:
    """Replace the type `narrow` by float32. With `keep_io_types`, Casts keep it for the model's inputs and outputs."""
    main = graph.index.main
    kept = [port for port in (*main.input_ports, *main.output_ports) if keep_io_types and not port.tensor.is_stored]
    kept = [port for port in kept if port.info.type.tensor_type.elem_type == narrow]
    for scope in main.walk():
        for tensor in scope.tensors.values():
            stored = stored_value(tensor) or tensor.initializer
            if stored is not None and stored.data_type == narrow:
                edits.set_constant(tensor, converted(graph.weights, stored, _FP32))
        for node in (node for node in scope.nodes if not node.domain):
            for name in {"to", "dtype", "output_dtype"}.intersection(node.attrs):
                if node.attribute(name) == narrow:
                    node.attrs[name] = _FP32
            if node.op == "ConstantOfShape" and (fill := node.attribute("value")) and fill.data_type == narrow:
                edits.set_attribute(node, "value", converted(graph.weights, fill, _FP32))
        ports = [port for port in (*scope.input_ports, *scope.output_ports) if port not in kept]
        for info in (*scope.value_info.values(), *(port.info for port in ports)):
            if info.type.tensor_type.elem_type == narrow:
                info.type.tensor_type.elem_type = _FP32
                graph.index.edited = True
    for tensor in dict.fromkeys(port.tensor for port in kept):
        inner = edits.new_tensor(main, f"{tensor.name}_fp32")
        edits.set_value_info(tensor, None)
        edits.redirect(tensor, inner)
        if tensor.producer is None:
            edits.add_node(main, "Cast", [tensor], [inner], {"to": _FP32})
        else:
            edits.set_output(tensor.producer, tensor.producer.outputs.index(tensor), inner)
            edits.add_node(main, "Cast", [inner], [tensor], {"to": int(narrow)})
