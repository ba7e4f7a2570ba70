"""Finding every node of a model that a backend cannot run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxchain.errors import BackendError, OnnxchainError
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Node, stored_value
from onnxchain.loaders.graph.passes import inline_functions
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.generator import generate_feeds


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
        if (reason := _refusal(_single_node_model(graph, analysis, nodes[0]), backend)) is not None:
            found.setdefault((nodes[0].op, reason), []).extend(node.name or node.outputs[0].name for node in nodes)
    return [Unsupported(op, names, reason) for (op, reason), names in found.items()] or [Unsupported("", [], whole)]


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


def _single_node_model(graph: Graph, analysis: Analysis, node: Node) -> Graph:
    model = _empty_model(graph)
    model.graph.node.append(node.proto)
    model.graph.node[0].ClearField("name")
    for tensor in dict.fromkeys(filter(None, node.inputs)):
        info = analysis[tensor]
        if info.constant and (info.value is not None or stored_value(tensor) is not None):
            model.graph.initializer.append(analysis.message(tensor))
            model.graph.initializer[-1].name = tensor.name
        else:
            model.graph.input.append(ValueInfoProto(name=tensor.name, type=info.to_type()))
    for tensor in filter(None, node.outputs):
        known = protos.without_shapes(analysis[tensor].to_type()) if analysis[tensor].is_typed else None
        model.graph.output.append(ValueInfoProto(name=tensor.name, type=known))
    return Graph(model, graph.weights)
