"""Finding every node of a model that a backend cannot run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxchain.errors import BackendError, OnnxchainError
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, DimEvaluator, NotKnownError, TensorInfo
from onnxchain.loaders.graph.ir import Node, stored_value
from onnxchain.loaders.graph.passes import inline_functions
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.generator import generate_feeds

_SIZE = 32


@dataclass(frozen=True)
class Unsupported:
    """Nodes of one op that a backend refuses for one reason. Without any nodes, it refuses the model as a whole."""

    op: str
    nodes: list[str]
    reason: str


def unsupported_nodes(graph: Graph, backend: Backend) -> list[Unsupported]:
    """Load a model on a backend. If that fails, load each kind of node by itself, in subgraphs and functions too."""
    if (whole := _refusal(graph, backend)) is None:
        return []
    if (basic := _refusal(_identity_model(graph), backend)) is not None:  # such as an opset that is too new
        return [Unsupported("", [], basic)]
    graph = graph.copy()
    inline_functions(graph)
    analysis, kinds = Analysis(graph.index, TRUST_DECLARATIONS), dict[Hashable, list[Node]]()
    for node in (node for node in graph.nodes() if not node.subgraphs and node.op != "Constant"):
        infos = [analysis[tensor] for tensor in node.inputs]
        if all(info.is_typed for info, tensor in zip(infos, node.inputs, strict=True) if tensor):
            forms = tuple((info.dtype, info.shape and len(info.shape), info.constant) for info in infos)
            kinds.setdefault((node.op, str(node.proto.attribute), forms, len(node.outputs)), []).append(node)
    found: dict[tuple[str, str], list[str]] = {}
    for nodes in kinds.values():
        infos = [analysis[tensor] for tensor in nodes[0].inputs]
        try:
            infos = _at_one_size(analysis, infos) if backend.builds_for_feeds else infos
        except NotKnownError:
            continue
        if (reason := _refusal(_single_node_model(graph, analysis, nodes[0], infos), backend)) is not None:
            found.setdefault((nodes[0].op, reason), []).extend(node.name or node.outputs[0].name for node in nodes)
    return [Unsupported(op, names, reason) for (op, reason), names in found.items()] or [Unsupported("", [], whole)]


def _at_one_size(analysis: Analysis, infos: list[TensorInfo]) -> list[TensorInfo]:
    """Give a node's inputs sizes that fit together. Raise `NotKnownError` if the graph does not tell any."""
    evaluate, sized = DimEvaluator(analysis.symbols, dict.fromkeys(analysis.free_sizes, _SIZE)), []
    for info in infos:
        if info.constant or not info.dtype:
            sized.append(info)
        elif info.elements is not None:
            values = np.array([evaluate(size) for size in info.elements], dtypes.to_numpy(info.dtype))
            sized.append(TensorInfo.of(values.reshape(info.static_shape or ())))
        elif info.shape is None or (info.dtype == TensorProto.INT64 and len(info.shape) < 2):
            raise NotKnownError  # it may be a shape, for which random values would not do
        else:
            sized.append(TensorInfo(info.dtype, tuple(int(evaluate(size)) for size in info.shape)))
    return sized


def _refusal(graph: Graph, backend: Backend) -> str | None:
    try:
        feeds = generate_feeds(graph)[:1] if backend.builds_for_feeds else []
    except OnnxchainError:
        feeds = []
    try:
        backend.check_build(graph, feeds)
    except BackendError as error:
        return str(error)
    return None


def _empty_model(graph: Graph) -> ModelProto:
    model = ModelProto(ir_version=max(graph.header.ir_version, 4), opset_import=graph.header.opset_import)
    model.graph.name = "node"
    return model


def _identity_model(graph: Graph) -> Graph:
    model = _empty_model(graph)
    if "" not in graph.opsets:
        model.opset_import.add(domain="", version=13)
    model.graph.node.add(op_type="Identity", input=["x"], output=["y"])
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1]))
    model.graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1]))
    return Graph(model, graph.weights)


def _single_node_model(graph: Graph, analysis: Analysis, node: Node, infos: list[TensorInfo]) -> Graph:
    model = _empty_model(graph)
    model.graph.node.append(node.proto)
    model.graph.node[0].ClearField("name")
    for tensor, info in {tensor: info for tensor, info in zip(node.inputs, infos, strict=True) if tensor}.items():
        if info.constant and (info.value is not None or stored_value(tensor) is not None):
            value = analysis.message(tensor) if info.value is None else graph.weights.make_tensor(info.value)
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = tensor.name
        else:
            model.graph.input.append(ValueInfoProto(name=tensor.name, type=info.to_type()))
    for tensor in filter(None, node.outputs):
        known = protos.without_shapes(analysis[tensor].to_type()) if analysis[tensor].is_typed else None
        model.graph.output.append(ValueInfoProto(name=tensor.name, type=known))
    return Graph(model, graph.weights)
