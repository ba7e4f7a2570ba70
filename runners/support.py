"""Finding every node of a model that a backend cannot run."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from onnxchain.errors import BackendError, OnnxchainError
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, DimEvaluator, NotKnownError, TensorInfo
from onnxchain.loaders.graph.ir import Node, stored_value
from onnxchain.loaders.graph.passes import inline_functions
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.generated.generator import generate_feeds
from onnxchain.runners.isolation.isolated import build, make_runner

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
    backend = backend.for_submodels()
    if (basic := _refusal(_identity_model(graph, graph.opsets, graph.header.ir_version), backend)) is not None:
        build(backend, _identity_model(graph, {}, 7), [])  # raises for a runner that loads nothing here
        return [Unsupported("", [], basic)]
    graph = graph.copy()
    inline_functions(graph)
    analysis = Analysis(graph.index, TRUST_DECLARATIONS)
    kinds: dict[Hashable, list[Node]] = {}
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


def fallbacks(graph: Graph, backend: Backend) -> list[str]:
    """Describe the nodes of a model that a backend for another device leaves to the CPU."""
    if backend.target().device == "cpu" or backend.builds_for_feeds:
        return []
    with make_runner(backend, graph, []) as runner:
        return runner.placement_warnings()


def _at_one_size(analysis: Analysis, infos: list[TensorInfo]) -> list[TensorInfo]:
    """Give a node's inputs sizes that fit together. Raise `NotKnownError` if the graph does not tell any."""
    evaluate = DimEvaluator(analysis.symbols, dict.fromkeys(analysis.free_sizes, _SIZE))
    sized = []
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
        build(backend, graph, feeds)
    except BackendError as error:
        return str(error)
    return None


def _identity_model(graph: Graph, opsets: dict[str, int], ir_version: int) -> Graph:
    node = helper.make_node("Identity", ["x"], ["y"])
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    model = protos.single_node_model(node, {"": 13} | opsets, [given], ir_version)
    model.graph.output[0].type.CopyFrom(given.type)
    return Graph(model, graph.weights)


def _single_node_model(graph: Graph, analysis: Analysis, node: Node, infos: list[TensorInfo]) -> Graph:
    model = protos.single_node_model(node.proto, graph.opsets, ir_version=graph.header.ir_version)
    model.graph.node[0].ClearField("name")
    for tensor, info in {tensor: info for tensor, info in zip(node.inputs, infos, strict=True) if tensor}.items():
        if info.constant and (info.value is not None or stored_value(tensor) is not None):
            value = analysis.message(tensor) if info.value is None else graph.weights.make_tensor(info.value)
            model.graph.initializer.append(value)
            model.graph.initializer[-1].name = tensor.name
        else:
            model.graph.input.add(name=tensor.name, type=info.to_type())
    for tensor, output in zip(filter(None, node.outputs), model.graph.output, strict=True):
        if analysis[tensor].is_typed:
            output.type.CopyFrom(protos.without_shapes(analysis[tensor].to_type()))
    return Graph(model, graph.weights)
