"""Integer inputs and outputs for a statically quantized model, and the way back to floats for a check."""

from __future__ import annotations

import json
import math
from collections.abc import Collection

import numpy as np
from onnx import TensorProto

from onnxchain.errors import listed
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits, op_traits, remove_dead_nodes, stored_value
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder

_MOVING = op_traits.RESHAPES | {"Identity", "Transpose"}
_KEEPS_RANGE = _MOVING | {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean", "Relu"}
_METADATA_KEY = "quantized_io"


def write_integer_io(graph: Graph) -> None:
    """Make integers of the inputs and outputs that are quantized anyway. The metadata gets their parameters."""
    main, found, left = graph.index.main, {}, []
    for port in (*main.input_ports, *main.output_ports):
        tensor = port.tensor
        if port.info.type.tensor_type.elem_type != TensorProto.FLOAT or tensor.is_stored:
            continue
        is_plain = tensor.is_input + tensor.output_count == 1
        node = (_first_quantizer(tensor) if tensor.is_input else _last_dequantizer(tensor)) if is_plain else None
        if node is None or (parameters := _parameters(graph, node)) is None:
            left.append(tensor.name)
            continue
        scale, zero = parameters
        found[tensor.name] = {"scale": float(scale), "zero_point": int(zero)}
        if tensor.is_input:
            _convert_input(port, "DequantizeLinear", node.inputs[1:], zero.dtype)
        else:
            _convert_output(port, "QuantizeLinear", node.inputs[1:], zero.dtype)
        _drop_round_trip(tensor, node)
    if found:
        protos.update_metadata(graph.header, {_METADATA_KEY: json.dumps(found)})
        described = (f"{name!r} ({each['scale']:.6g}, {each['zero_point']})" for name, each in found.items())
        graph.notes.append(f"made integers of {', '.join(described)}. The metadata has each scale and zero point")
    if left:
        graph.notes.append(f"left {listed(left, 4)} in floats, since no quantized node is next to them")


def integer_ports(graph: Graph) -> list[str]:
    """Return the names of the inputs and outputs of a model that `write_integer_io` has been through."""
    is_converted = any(entry.key == _METADATA_KEY for entry in graph.header.metadata_props)
    return [port.tensor.name for port in _ports(graph)] if is_converted else []


def with_float_io(graph: Graph, names: Collection[str]) -> Graph:
    """Return a model that takes and gives floats for those of `names` that it only dequantizes, or has quantized."""
    if not any(_quantizer_at(graph, port, names) for port in _ports(graph)):
        return graph
    graph = graph.copy()
    for port, node in [(port, _quantizer_at(graph, port, names)) for port in _ports(graph)]:
        if node and port.tensor.is_input:
            _convert_input(port, "QuantizeLinear", node.inputs[1:], np.dtype(np.float32))
        elif node:
            _convert_output(port, "DequantizeLinear", node.inputs[1:], np.dtype(np.float32))
    return graph


def _ports(graph: Graph) -> list[Port]:
    return [*graph.index.main.input_ports, *graph.index.main.output_ports]


def _quantizer_at(graph: Graph, port: Port, names: Collection[str]) -> Node | None:
    tensor = port.tensor
    if tensor.name not in names or tensor.is_stored or tensor.is_input + tensor.output_count != 1:
        return None
    nodes = _value_readers(tensor) if tensor.is_input else [tensor.producer] if tensor.producer else []
    wanted = "DequantizeLinear" if tensor.is_input else "QuantizeLinear"
    if not all(node.op == wanted and node.scope is tensor.scope for node in nodes):
        return None
    found = {_parameters(graph, node) for node in nodes}
    return nodes[0] if len(found) == 1 and None not in found else None


def _value_readers(tensor: Tensor) -> list[Node]:
    return [node for node in tensor.readers if node.op not in ("Shape", "Size")]


def _parameters(graph: Graph, node: Node) -> tuple[np.float32, np.integer] | None:
    """Return the scale and the zero point, if each is one stored number."""
    stored = [each for each in map(stored_value, node.inputs[1:]) if each is not None and math.prod(each.dims) == 1]
    if len(stored) != 2 or stored[0].data_type != TensorProto.FLOAT:
        return None
    scale, zero = (graph.weights.read(each).flat[0] for each in stored)
    return scale, zero


def _first_quantizer(tensor: Tensor) -> Node | None:
    while len(readers := _value_readers(tensor)) == 1 and readers[0].scope is tensor.scope and not tensor.is_output:
        if readers[0].op not in _MOVING:
            return readers[0] if readers[0].op == "QuantizeLinear" else None
        tensor = readers[0].outputs[0]
    return None


def _last_dequantizer(tensor: Tensor) -> Node | None:
    while node := tensor.made_by(*_KEEPS_RANGE):
        tensor = node.inputs[0]
    return tensor.made_by("DequantizeLinear")


def _convert_input(port: Port, op: str, parameters: list[Tensor], dtype: np.dtype[np.generic]) -> None:
    readers = list(port.tensor.readers)
    edits.redirect(
        port.tensor, NodeBuilder(port.tensor.scope, port.tensor.name).op(op, port.tensor, *parameters), readers
    )
    _declare(port, dtype)


def _convert_output(port: Port, op: str, parameters: list[Tensor], dtype: np.dtype[np.generic]) -> None:
    tensor, producer = port.tensor, port.tensor.producer
    assert producer is not None
    inner = edits.new_tensor(tensor.scope, f"{tensor.name}_inner")
    edits.set_output(producer, producer.outputs.index(tensor), inner)
    edits.redirect(tensor, inner)
    edits.add_node(tensor.scope, op, [inner, *parameters], [tensor])
    _declare(port, dtype)


def _declare(port: Port, dtype: np.dtype[np.generic]) -> None:
    port.info.type.tensor_type.elem_type = dtypes.from_numpy(dtype)
    edits.set_value_info(port.tensor, None)


def _drop_round_trip(tensor: Tensor, node: Node) -> None:
    """Where `node` was next to an input or an output, it and the new node undo each other."""
    first, second = (node.inputs[0].producer, node) if tensor.is_input else (node, tensor.producer)
    if first and second and first.op == "DequantizeLinear" and second.inputs[0] is first.outputs[0]:
        edits.remove_node(second)
        edits.alias(second.outputs[0], first.inputs[0])
        remove_dead_nodes([first])
