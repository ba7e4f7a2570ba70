"""Editing the body of a local function as if it were a model, so that any pass works on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import FunctionProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis, TensorInfo
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, sort_topologically

_HIDDEN = "onnxchain.by_reference:"
"""Starts the domain of a node that takes an attribute from the caller, so that no pass believes it knows the node."""
_Key = tuple[str, str, str]


def function_bodies(graph: Graph) -> Iterator[Graph]:
    """Yield the body of each local function, callers first, and store it back once the loop has edited it.

    A body's inputs have the types and sizes that all calls agree on.
    """
    functions = {_key(function): function for function in graph.header.functions}
    calls: dict[_Key, list[list[TensorInfo]]] = {key: [] for key in functions}

    def note_calls(caller: Graph) -> None:
        if nodes := [node for node in caller.nodes() if _called(node.proto) in functions]:
            analysis = Analysis(caller.index)
            for node in nodes:
                calls[_called(node.proto)].append([analysis[tensor] for tensor in node.inputs])

    def callees(key: _Key) -> Iterator[_Key]:
        return (called for node in protos.walk_nodes(functions[key].node) if (called := _called(node)) in functions)

    if functions:
        note_calls(graph)
    for key in reversed(sort_topologically(functions, callees)):
        function = functions[key]
        model = _as_model(graph, function, calls[key])
        body = Graph(model, graph.weights)
        yield body
        note_calls(body)
        graph.notes += (type(note)(f"{note}, in the function {function.name!r}") for note in body.notes)
        if body.snapshot() is not model:
            _store(body.skeleton(), function, graph)


def _as_model(graph: Graph, function: FunctionProto, calls: Sequence[Sequence[TensorInfo]]) -> ModelProto:
    """Return the body of one function as a model. `calls` has the inputs of each call."""
    model = ModelProto(ir_version=max(graph.header.ir_version, 8), opset_import=function.opset_import)
    model.functions.extend(other for other in graph.header.functions if other is not function)
    model.graph.name = function.name
    model.graph.node.extend(function.node)
    model.graph.output.extend(ValueInfoProto(name=name) for name in function.output)
    for position, name in enumerate(function.input):
        model.graph.input.append(_common_type(name, [call[position] for call in calls if position < len(call)]))
    for node in protos.walk_nodes(model.graph.node):
        if any(attribute.ref_attr_name for attribute in node.attribute):
            node.domain = _HIDDEN + node.domain
    return model


def takes_attributes(node: Node) -> bool:
    """Whether a node of a body gets an attribute from the caller. No pass may change such a node."""
    return node.domain.startswith(_HIDDEN)


def _store(model: ModelProto, function: FunctionProto, graph: Graph) -> None:
    for node in protos.walk_nodes(model.graph.node):
        if node.domain.startswith(_HIDDEN):
            node.domain = node.domain.removeprefix(_HIDDEN)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
    defined = {name for node in model.graph.node for name in node.output}.union(function.input)
    infos = [protos.clone(info) for info in function.value_info if info.name in defined]
    for field in ("node", "opset_import", "value_info"):
        function.ClearField(field)
    function.node.extend([*constants, *model.graph.node])
    function.opset_import.extend(model.opset_import)
    function.value_info.extend(infos)
    if constants and "" not in protos.opsets(model):
        function.opset_import.add(domain="", version=graph.opsets.get("", 13))
    graph.header.opset_import.extend(entry for entry in function.opset_import if entry.domain not in graph.opsets)


def _common_type(name: str, infos: list[TensorInfo]) -> ValueInfoProto:
    if len({info.dtype for info in infos}) != 1 or not infos[0].dtype:
        return ValueInfoProto(name=name)
    shapes = [info.shape for info in infos if info.shape is not None]
    shape = None
    if len(shapes) == len(infos) and len(set(map(len, shapes))) == 1:
        shape = [n[0] if isinstance(n[0], int) and len(set(n)) == 1 else None for n in zip(*shapes, strict=True)]
    return helper.make_tensor_value_info(name, infos[0].dtype, shape)


def _key(function: FunctionProto) -> _Key:
    return function.domain, function.name, function.overload


def _called(node: NodeProto) -> _Key:
    return node.domain.removeprefix(_HIDDEN), node.op_type, node.overload
