"""Type inference, symbolic shape inference and constant propagation in one pass, since each needs the others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onnx import ModelProto, TensorProto
from onnx.defs import OpSchema

from onnxchain.errors import StepError
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis.constant_evaluation import Fp16Evaluator, NotComputedError, evaluate_node
from onnxchain.loaders.graph.analysis.control_flow import infer_control_flow
from onnxchain.loaders.graph.analysis.inference_cache import InferenceCache
from onnxchain.loaders.graph.analysis.large_constants import LargeConstants
from onnxchain.loaders.graph.analysis.numpy_kernels import EXPANDING_OPS, KERNELS
from onnxchain.loaders.graph.analysis.onnx_inference import OnnxInference, Types
from onnxchain.loaders.graph.analysis.shape_rules import OPEN_END, RULES, RUNTIME_RULES
from onnxchain.loaders.graph.analysis.spatial_rules import CORRECTIONS
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Shape, Symbols, contradicts
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, NotKnownError, TensorInfo
from onnxchain.loaders.graph.analysis.value_rules import with_value
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import (
    Index,
    Node,
    Scope,
    Tensor,
    build_index,
    constant_node_value,
    inline_calls,
    op_traits,
    stored_value,
)

SMALL_CONSTANT_BYTES = 1024
"""A constant of up to this many bytes is kept in memory, and its effect on the file size is negligible."""

_MAX_UNROUNDED_BYTES = 1 << 16
_RULE_ERRORS = (NotKnownError, ArithmeticError, IndexError, ValueError)
_PLACEHOLDER_NAME = re.compile(r"\W*|none|unk|unknown|-?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Assumptions:
    """The options of an analysis. With the defaults, its results are safe to fold into the model."""

    names_are_sizes: bool = False
    """Assume that input axes of the same name have the same size. ONNX says so, but backends do not enforce it."""
    declared_shapes: bool = False
    """Trust `value_info` where no shape can be inferred, even though it may be stale."""
    shapes: bool = True
    """Infer the shapes of computed tensors."""
    shape_values: bool = True
    """Derive the values of `Shape` and `Size` nodes from inferred shapes."""
    ask_runtime: bool = True
    """Ask ONNX Runtime about ops that ONNX does not know."""
    largest: float = 1 << 16
    """Do not evaluate a node that has an input or output of more than this many bytes."""


class Analysis:
    """Runs shape inference and constant propagation on a graph. `analysis[tensor]` gives a tensor's `TensorInfo`."""

    def __init__(self, index: Index, assumptions: Assumptions | None = None) -> None:
        self.index = index
        self.assumptions = assumptions or Assumptions()
        self.symbols = Symbols(reserved=_dimension_names(index, inner_too=self.assumptions.names_are_sizes))
        self.failures: dict[Node, str] = {}
        """The nodes with constant inputs that could not be computed, and why."""
        self._saw_stale_size = False
        self._opsets = protos.opsets(index.model)
        self._infos: dict[Tensor, TensorInfo] = {}
        self._onnx_inference = OnnxInference(index, self.assumptions.ask_runtime, self._analyse_call)
        self._cache = InferenceCache(self.symbols)
        self._fp16_evaluator = Fp16Evaluator()
        self._large = LargeConstants(index.weights, self._compute)
        main = index.main
        inputs = [TensorInfo.from_type(port.info.type, self._input_size) for port in main.input_ports]
        fed = (info for info, tensor in zip(inputs, main.inputs, strict=True) if tensor.is_fed)
        self.free_sizes: set[Dim] = {size for info in fed for size in info.shape or () if not isinstance(size, int)}
        """The dynamic dimensions of the graph inputs, which whoever runs the model is free to choose."""
        self._walk(main, inputs)

    def __getitem__(self, tensor: Tensor) -> TensorInfo:
        info = self._infos.get(tensor)
        if info is None:
            info = self._infos[tensor] = self._stored_info(stored_value(tensor))
        return info

    def shape(self, tensor: Tensor) -> Shape:
        """Return a tensor's shape. Raises `NotKnownError` if not even its rank is known."""
        if (shape := self[tensor].shape) is None:
            raise NotKnownError
        return shape

    def value(self, tensor: Tensor) -> Array:
        """Return the value of a constant. Raises `NotComputedError` if its postponed computation fails."""
        value = self[tensor].value
        return self.index.weights.read(self._large.message(tensor)) if value is None else value

    def message(self, tensor: Tensor) -> TensorProto:
        """Return the value of a constant as a new `TensorProto` that the graph can store."""
        if (stored := stored_value(tensor)) is not None:
            return protos.clone(stored)
        value = self[tensor].value
        return self._large.message(tensor) if value is None else self.index.weights.make_tensor(value)

    def node_context(self, node: Node) -> NodeContext:
        """Return the node together with the tensor info of its inputs."""
        inputs = [self[tensor] for tensor in node.inputs]
        return NodeContext(node, inputs, self._opsets.get(node.domain, 0), self.symbols)

    def types_if_fed(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        """Return the types and shapes that a node's outputs would have if it had these inputs instead."""
        return self._types(replace(self.node_context(node), inputs=inputs), node.schema)

    def visit(self, node: Node) -> None:
        """Infer and record the info of a node's outputs from the info of its inputs."""
        for tensor in node.outputs:
            self._large.forget(tensor)
            self._fp16_evaluator.forget(tensor)
        self.failures.pop(node, None)
        infos = self._outputs(node)
        for position, tensor in enumerate(node.outputs):
            if tensor.name:
                info = infos[position] if position < len(infos) else UNKNOWN
                self._saw_stale_size |= self.assumptions.declared_shapes and self._has_stale_size(tensor, info)
                is_complete = info.shape is not None and info.dtype
                self._infos[tensor] = info if is_complete else self._with_declared(tensor, info)

    def forget(self, tensor: Tensor) -> None:
        """Drop the cached info of a stored tensor whose value has changed."""
        self._infos.pop(tensor, None)

    def _walk(self, scope: Scope, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        for position, tensor in enumerate(scope.inputs):
            if tensor.is_fed:
                given = inputs[position] if position < len(inputs) else UNKNOWN
                self._infos[tensor] = self._with_declared(tensor, given)
        for node in scope.sorted_nodes():
            self.visit(node)
        return [self[tensor] for tensor in scope.outputs]

    def _analyse_call(self, model: ModelProto) -> Types:
        """Infer the output types of a call to a local function by inlining it.

        ONNX could infer them too, but it lacks our shape rules and trusts stale declarations.
        """
        try:
            body = build_index(inline_calls(model), self.index.weights)
        except StepError:
            return {}
        inner = Analysis(body, replace(self.assumptions, names_are_sizes=True))
        return {tensor.name: inner[tensor].to_type() for tensor in body.main.outputs}

    def _input_size(self, name: str) -> Dim:
        if _PLACEHOLDER_NAME.fullmatch(name):
            name = ""
        is_shared = name and self.assumptions.names_are_sizes
        return self.symbols.note_input(self.symbols.derived(name, name) if is_shared else self.symbols.fresh(name))

    def _stored_info(self, stored: TensorProto | None) -> TensorInfo:
        if stored is None or not dtypes.is_known(stored.data_type):
            return UNKNOWN
        info = TensorInfo(stored.data_type, tuple(stored.dims))
        if self.index.weights.is_absent(stored):
            return info
        value = self.index.weights.read(stored) if (info.nbytes or 0) <= SMALL_CONSTANT_BYTES else None
        return TensorInfo(info.dtype, info.shape, value, constant=True)

    def _with_declared(self, tensor: Tensor, inferred: TensorInfo) -> TensorInfo:
        """Fill gaps in inferred info from the tensor's declaration.

        A declared element type is always trusted, because it does not go stale as a shape does.
        """
        value_info = tensor.scope.declared(tensor)
        if value_info is None:
            return inferred
        declared = TensorInfo.from_type(value_info.type, self._input_size)
        if declared.container is not None:
            return inferred if inferred.is_typed else TensorInfo(container=protos.without_shapes(declared.container))
        shape = declared.shape if inferred.shape is None and self.assumptions.declared_shapes else inferred.shape
        if shape and inferred.shape is None and self._saw_stale_size:
            shape = tuple(self.symbols.fresh() for _ in shape)
        return replace(inferred, dtype=inferred.dtype or declared.dtype, shape=shape)

    def _has_stale_size(self, tensor: Tensor, info: TensorInfo) -> bool:
        """Whether `value_info` declares a fixed size for a dimension that depends on a dynamic input dimension.

        If so, the other sizes that the model declares cannot be trusted either.
        """
        value_info = tensor.scope.value_info.get(tensor)
        sizes = zip((value_info and protos.declared_shape(value_info)) or (), info.shape or (), strict=False)
        return any(contradicts(stated, size, self.free_sizes) for stated, size in sizes if not isinstance(size, int))

    def _outputs(self, node: Node) -> list[TensorInfo]:
        if node.op == "Constant" and (stored := constant_node_value(node)) is not None:
            return [self._stored_info(stored)]
        ctx = self.node_context(node)
        if node.subgraphs:
            try:
                return infer_control_flow(ctx, self._walk)
            except (*_RULE_ERRORS, KeyError, TypeError):  # the node is invalid for its op
                return []
        schema = None if self.index.model.functions and self._onnx_inference.defines(node.proto) else node.schema
        if schema is None:
            return self._variable_outputs(ctx, None)
        if self._is_constant(ctx):
            return self._constant_outputs(ctx, schema)
        return self._cache.infer(ctx, lambda ctx: self._variable_outputs(ctx, schema))

    def _variable_outputs(self, ctx: NodeContext, schema: OpSchema | None) -> list[TensorInfo]:
        infos = self._types(ctx, schema)
        derives_value = self.assumptions.shape_values or ctx.node.op not in ("Shape", "Size")
        if schema is not None and len(infos) == 1 and derives_value:
            infos = [with_value(ctx, infos[0])]
        if self.assumptions.shapes:
            return infos
        return [info if info.value is not None else TensorInfo(info.dtype) for info in infos]

    def _is_constant(self, ctx: NodeContext) -> bool:
        op = ctx.node.op
        if op in op_traits.RANDOM or op in op_traits.QUANTIZERS or op == "Constant" or not ctx.inputs:
            return False
        if op == "CastLike":
            return ctx.inputs[0].constant and ctx.inputs[1].dtype != 0
        for info, tensor in zip(ctx.inputs, ctx.node.inputs, strict=True):
            if not info.constant and tensor.name:
                return False
        if op == "Dropout":
            training = ctx.has(2) and (ctx.inputs[2].value is None or ctx.inputs[2].value.any())
            return ctx.opset >= 7 and not training
        if op == "Slice" and ctx.has(4):  # backends and the standard disagree on stepping back towards an open end
            bounds = zip(ctx.inputs[2].elements or (), ctx.inputs[4].elements or (), strict=False)
            return not any(end >= OPEN_END and step < 0 for end, step in bounds)  # type: ignore[operator]
        return op not in ("Shape", "Size")

    def _types(self, ctx: NodeContext, schema: OpSchema | None) -> list[TensorInfo]:
        op = ctx.node.op
        rules = RUNTIME_RULES.get(op, ()) if schema is None else [RULES[op]] if op in RULES else ()
        if 0 < len(ctx.node.outputs) <= len(rules) and (schema or not self._onnx_inference.defines(ctx.node.proto)):
            with suppress(*_RULE_ERRORS):
                return [rule(ctx) for rule in rules[: len(ctx.node.outputs)]]
        infos = self._onnx_inference.infer(ctx, schema)
        if schema is None and not self.assumptions.declared_shapes and not self._onnx_inference.defines(ctx.node.proto):
            # For a contrib op's extra outputs, such as caches, ONNX Runtime reports shapes that do not always hold.
            return infos[:1] + [TensorInfo(info.dtype) for info in infos[1:]]
        if op == "SplitToSequence" and ctx.has(1) and not ctx.node.attribute("keepdims", 1):
            # PyTorch exports `unbind` like this. Backends drop the axis, although the standard says to keep it.
            return [info.type_alone() for info in infos]
        if schema is not None and op in CORRECTIONS and infos and (inferred := infos[0].shape) is not None:
            try:
                shape = CORRECTIONS[op](ctx, inferred)
            except _RULE_ERRORS:
                shape = tuple(self.symbols.fresh() for _ in inferred)
            return [TensorInfo(info.dtype, shape) for info in infos]
        return infos

    def _constant_outputs(self, ctx: NodeContext, schema: OpSchema) -> list[TensorInfo]:
        node = ctx.node
        infos = []
        if node.op not in KERNELS or node.op in EXPANDING_OPS or any(info.value is None for info in ctx.inputs):
            # The node may be costly, so see how large its results are before computing them.
            infos = self._types(ctx, schema)
            produced = [info for info, tensor in zip(infos, node.outputs, strict=True) if tensor]
            if any(info.container is not None for info in produced):
                return infos
            if max(self._estimated_bytes(ctx, info) for info in produced + ctx.inputs) > self.assumptions.largest:
                return infos
            sizes = [info.nbytes for info in produced]
            if None not in sizes and any((size or 0) > SMALL_CONSTANT_BYTES for size in sizes):
                for tensor in filter(None, node.outputs):
                    self._large.postpone(tensor)
                return [replace(info, constant=True) for info in infos]
        try:
            values = iter(self._compute(node))
        except NotComputedError:
            return infos or self._types(ctx, schema)
        return [self._computed_info(tensor, next(values)) if tensor else UNKNOWN for tensor in node.outputs]

    @staticmethod
    def _estimated_bytes(ctx: NodeContext, info: TensorInfo) -> float:
        """Return a tensor's size in bytes, or 0 if it is unknown. For a Range, estimate it from the inputs."""
        if info.nbytes is None and info.dtype and ctx.node.op == "Range":
            with suppress(*_RULE_ERRORS):
                start, limit, step = (ctx.value(position).item() for position in range(3))
                return float(8 * abs((limit - start) / step))
        return info.nbytes or 0

    def _computed_info(self, tensor: Tensor, value: Array) -> TensorInfo:
        if value.nbytes <= SMALL_CONSTANT_BYTES:
            return TensorInfo.of(value.copy())  # a view would keep a whole weight alive
        self._large.keep(tensor, value)
        return replace(TensorInfo.of(value), value=None)

    def _compute(self, node: Node) -> list[Array]:
        ctx, schema = self.node_context(node), node.schema
        assert schema is not None
        pairs = zip(node.inputs, ctx.inputs, strict=True)
        inputs = [TensorInfo.of(self.value(tensor)) if info.constant else info for tensor, info in pairs]
        try:
            if any(info.dtype == TensorProto.FLOAT16 for info in inputs) and node.op not in ("BitCast", "CastLike"):
                results = [info for t, info in zip(node.outputs, self._types(ctx, schema), strict=True) if t]
                if all(r.dtype == TensorProto.FLOAT16 and (r.nbytes or 0) <= _MAX_UNROUNDED_BYTES for r in results):
                    return self._fp16_evaluator.compute(replace(ctx, inputs=inputs), schema)
            return evaluate_node(replace(ctx, inputs=inputs), schema)
        except NotComputedError as error:
            self.failures[node] = str(error)
            raise


def _dimension_names(index: Index, inner_too: bool) -> set[str]:
    """Return the dimension names that the main graph's inputs and outputs use, or with `inner_too` the whole model.

    Backends assume that dimensions of the same name are equal, so a new symbol must not reuse one by accident.
    """
    scopes = list(index.main.walk()) if inner_too else [index.main]
    infos = [port.info for scope in scopes for port in scope.input_ports + scope.output_ports]
    infos += (info for scope in scopes if inner_too for info in scope.value_info.values())
    return {size for info in infos for size in protos.declared_shape(info) or () if isinstance(size, str)}
