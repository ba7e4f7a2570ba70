"""Single-node type and shape inference by ONNX, or by ONNX Runtime for ops that only it knows."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError
from onnx.defs import OpSchema

from onnxchain.loaders.graph import ort, protos
from onnxchain.loaders.graph.analysis.constant_evaluation import with_positional_names
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, TensorInfo
from onnxchain.loaders.graph.ir import Index

_MAX_ELEMENTS = 1024
_RUNTIME_DOMAINS = ("", "com.microsoft", "ai.onnx.ml")
Types = dict[str, TypeProto]


class OnnxInference:
    """Infers the outputs of one node at a time, with a cache keyed by op, attributes and input types."""

    def __init__(self, index: Index, ask_runtime: bool, analyse_call: Callable[[ModelProto], Types]) -> None:
        """`analyse_call` infers the output types of a model whose only node calls a local function."""
        self._analyse_call = analyse_call
        self._runtime_domains = _RUNTIME_DOMAINS if ask_runtime else ()
        self._opsets = protos.opsets(index.model)
        self._functions = {(f.domain, f.name, f.overload): f for f in index.model.functions}
        self._cache: dict[Hashable, Types] = {}

    def defines(self, node: NodeProto) -> bool:
        """Whether the node calls one of the model's local functions."""
        return (node.domain, node.op_type, node.overload) in self._functions

    def infer(self, ctx: NodeContext, schema: OpSchema | None) -> list[TensorInfo]:
        """Return the tensor info of the node's outputs, with `UNKNOWN` for those that cannot be inferred."""
        if not all(info.is_typed for position, info in enumerate(ctx.inputs) if ctx.has(position)):
            return [UNKNOWN] * len(ctx.node.outputs)
        # Symbolic dimensions are renamed in order of appearance, so that similar layers get a cache hit.
        names: dict[Dim, str] = {}
        model = protos.single_node_model(with_positional_names(ctx), self._opsets)
        for name, info in zip(model.graph.node[0].input, ctx.inputs, strict=True):
            if info.constant and info.value is not None and info.value.size <= _MAX_ELEMENTS and info.value.ndim <= 1:
                model.graph.initializer.append(numpy_helper.from_array(info.value, name))
            if name:
                type_proto = info.to_type(lambda dim: names.setdefault(dim, f"size#{len(names)}"))
                model.graph.input.append(helper.make_value_info(name, type_proto))
        key = model.SerializeToString()
        if key not in self._cache:
            self._cache[key] = self._infer_uncached(model, schema)
        types, sizes = self._cache[key], {name: dim for dim, name in names.items()}

        def symbol(name: str) -> Dim:
            return sizes[name] if name in sizes else ctx.symbols.fresh()

        outputs = model.graph.node[0].output
        return [TensorInfo.from_type(types[name], symbol) if name in types else UNKNOWN for name in outputs]

    def _infer_uncached(self, model: ModelProto, schema: OpSchema | None) -> Types:
        node, graph = model.graph.node[0], model.graph
        if self.defines(node):
            model.functions.extend(self._called_by(node))
            return self._analyse_call(_without_defaults(model))
        infers = schema is not None and schema.has_type_and_shape_inference_function
        try:
            if schema and not infers and not node.domain:
                inferred = shape_inference.infer_shapes(model, data_prop=True).graph
                return {i.name: i.type for i in (*inferred.value_info, *inferred.output) if i.HasField("type")}
            if schema and infers:
                types = {info.name: info.type for info in graph.input}
                data = {tensor.name: tensor for tensor in graph.initializer}
                return shape_inference.infer_node_outputs(schema, node, types, data, None, list(model.opset_import))
        except (shape_inference.InferenceError, ValidationError, IndexError, RuntimeError, ValueError):
            return {}
        return _infer_with_onnxruntime(model) if node.domain in self._runtime_domains else {}

    def _called_by(self, node: NodeProto) -> list[FunctionProto]:
        """Return the local functions that a node calls, directly or indirectly."""
        found: dict[Hashable, FunctionProto] = {}
        pending = [node]
        while pending:
            caller = pending.pop()
            key = (caller.domain, caller.op_type, caller.overload)
            if key in self._functions and key not in found:
                found[key] = self._functions[key]
                pending += protos.walk_nodes(found[key].node)
        return list(found.values())


def _without_defaults(model: ModelProto) -> ModelProto:
    """Remove the initializers from the graph inputs, in place, so that they count as constants."""
    stored = {tensor.name for tensor in model.graph.initializer}
    fed = [info for info in model.graph.input if info.name not in stored]
    model.graph.ClearField("input")
    model.graph.input.extend(fed)
    return model


def _infer_with_onnxruntime(model: ModelProto) -> Types:
    """Infer output types by creating an ONNX Runtime session, the only place where it exposes its inference."""
    if model.graph.node[0].domain:
        for opset in model.opset_import:
            opset.version = opset.version if opset.domain else min(opset.version, 21)
    try:
        outputs = ort.plain_session(_without_defaults(model).SerializeToString()).get_outputs()
    except Exception:  # ONNX Runtime has no such op, or no kernel for these types
        return {}
    # ONNX Runtime reports an empty shape both for a scalar and for an unknown rank.
    return {o.name: helper.make_tensor_type_proto(ort.element_type(o.type), o.shape or None) for o in outputs}
