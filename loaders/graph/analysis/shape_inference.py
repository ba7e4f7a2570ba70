"""One pass over a graph that finds types, symbolic shapes and constants together, since each feeds the others."""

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
from onnxchain.loaders.graph.analysis.large_constants import LargeConstants
from onnxchain.loaders.graph.analysis.numpy_kernels import EXPANDING_OPS, KERNELS
from onnxchain.loaders.graph.analysis.onnx_inference import OnnxInference, Types
from onnxchain.loaders.graph.analysis.shape_rules import RULES
from onnxchain.loaders.graph.analysis.spatial_rules import CORRECTIONS
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols, contradicts
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, NotKnownError, TensorInfo
from onnxchain.loaders.graph.analysis.value_rules import with_value
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import (
    QUANTIZING_OPS,
    RANDOM_OPS,
    Index,
    Node,
    Scope,
    Tensor,
    build_index,
    constant_node_value,
    inline_calls,
    stored_value,
)

SMALL_CONSTANT_BYTES = 1024
"""Up to this many bytes, a constant is kept in memory and costs a file nothing to speak of."""

_MAX_UNROUNDED = 1 << 16
_RULE_GAVE_UP = (NotKnownError, ArithmeticError, IndexError, ValueError)
_PLACEHOLDER_NAME = re.compile(r"\W*|none|unk|unknown|-?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Assumptions:
    """How far an analysis goes. Under the defaults, what it finds is safe to build into the model."""

    names_are_sizes: bool = False
    """Input axes of one name have one size. The standard says so, but backends do not hold models to it."""
    declared_shapes: bool = False
    """Believe `value_info` where nothing can be inferred, though it may be stale."""
    shapes: bool = True
    """Infer the shapes of computed tensors."""
    shape_values: bool = True
    """Let a known shape make a `Shape` node known."""
    ask_runtime: bool = True
    """Ask ONNX Runtime about ops that ONNX does not know."""
    largest: float = 1 << 16
    """Do not compute anything from or into a tensor of more bytes than this."""


class Analysis:
    """What is known of each tensor of a graph."""

    def __init__(self, index: Index, assumptions: Assumptions | None = None) -> None:
        self.index = index
        self.assumptions = assumptions or Assumptions()
        self.symbols = Symbols(reserved=_dimension_names(index, inner_too=self.assumptions.names_are_sizes))
        self.failures: dict[Node, str] = {}
        """The nodes with constant inputs that could not be computed, and why."""
        self._saw_stale_size = False
        self._opsets = protos.opsets(index.model)
        self._facts: dict[Tensor, TensorInfo] = {}
        self._onnx_inference = OnnxInference(index, self.assumptions.ask_runtime, self._analyse_call)
        self._unrounded = Fp16Evaluator()
        self._large = LargeConstants(index.weights, self._compute)
        main = index.main
        inputs = [TensorInfo.from_type(port.info.type, self._input_size) for port in main.input_ports]
        fed = (info for info, tensor in zip(inputs, main.inputs, strict=True) if tensor.is_fed)
        self.free_sizes: set[Dim] = {size for info in fed for size in info.shape or () if not isinstance(size, int)}
        """The dynamic sizes of the inputs, which the caller chooses."""
        self._walk(main, inputs)

    def __getitem__(self, tensor: Tensor) -> TensorInfo:
        fact = self._facts.get(tensor)
        if fact is None:
            fact = self._facts[tensor] = self._stored_fact(stored_value(tensor))
        return fact

    def value(self, tensor: Tensor) -> Array:
        """The value of a constant. Raises `NotComputedError` if it had been put off and now fails."""
        value = self[tensor].value
        return self.index.weights.read(self._large.message(tensor)) if value is None else value

    def message(self, tensor: Tensor) -> TensorProto:
        """The value of a constant, as a new message that the graph can store."""
        if (stored := stored_value(tensor)) is not None:
            return protos.clone(stored)
        value = self[tensor].value
        return self._large.message(tensor) if value is None else self.index.weights.make_tensor(value)

    def call(self, node: Node) -> NodeContext:
        return NodeContext(
            node, [self[tensor] for tensor in node.inputs], self._opsets.get(node.domain, 0), self.symbols
        )

    def types_if_fed(self, node: Node, inputs: list[TensorInfo]) -> list[TensorInfo]:
        """The types that a node's outputs would have with other inputs."""
        return self._types(replace(self.call(node), inputs=inputs), node.schema)

    def visit(self, node: Node) -> None:
        """Work out a node's outputs from what is known of its inputs."""
        for tensor in node.outputs:
            self._large.forget(tensor)
            self._unrounded.forget(tensor)
        self.failures.pop(node, None)
        facts = self._outputs(node)
        for position, tensor in enumerate(node.outputs):
            if tensor:
                fact = facts[position] if position < len(facts) else UNKNOWN
                self._saw_stale_size |= self.assumptions.declared_shapes and self._pins_an_input(tensor, fact)
                self._facts[tensor] = (
                    fact if fact.shape is not None and fact.dtype else self._with_declared(tensor, fact)
                )

    def forget(self, tensor: Tensor) -> None:
        """Drop what is known of a stored tensor whose value has changed."""
        self._facts.pop(tensor, None)

    def _walk(self, scope: Scope, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        for position, tensor in enumerate(scope.inputs):
            if tensor.is_fed:
                self._facts[tensor] = self._with_declared(
                    tensor, inputs[position] if position < len(inputs) else UNKNOWN
                )
        for node in scope.sorted_nodes():
            self.visit(node)
        return [self[tensor] for tensor in scope.outputs]

    def _analyse_call(self, model: ModelProto) -> Types:
        """ONNX would infer a function's shapes too, but without our rules and by stale declarations."""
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

    def _stored_fact(self, stored: TensorProto | None) -> TensorInfo:
        if stored is None or not dtypes.is_known(stored.data_type):
            return UNKNOWN
        fact = TensorInfo(stored.data_type, tuple(stored.dims))
        if self.index.weights.is_absent(stored):
            return fact
        value = self.index.weights.read(stored) if (fact.nbytes or 0) <= SMALL_CONSTANT_BYTES else None
        return TensorInfo(fact.dtype, fact.shape, value, constant=True)

    def _with_declared(self, tensor: Tensor, fact: TensorInfo) -> TensorInfo:
        """An element type does not go stale as a shape does, so the model's word for it is taken."""
        info = tensor.scope.declared(tensor)
        if info is None:
            return fact
        declared = TensorInfo.from_type(info.type, self._input_size)
        if declared.container is not None:
            return fact if fact.is_typed else TensorInfo(container=protos.without_shapes(declared.container))
        shape = declared.shape if fact.shape is None and self.assumptions.declared_shapes else fact.shape
        if shape and fact.shape is None and self._saw_stale_size:
            shape = tuple(self.symbols.fresh() for _ in shape)
        return replace(fact, dtype=fact.dtype or declared.dtype, shape=shape)

    def _pins_an_input(self, tensor: Tensor, fact: TensorInfo) -> bool:
        """Whether `value_info` states a number for a size that the caller chooses. Then its others are no better."""
        info = tensor.scope.value_info.get(tensor)
        sizes = zip((info and protos.declared_shape(info)) or (), fact.shape or (), strict=False)
        return any(contradicts(stated, found, self.free_sizes) for stated, found in sizes if not isinstance(found, int))

    def _outputs(self, node: Node) -> list[TensorInfo]:
        if node.op == "Constant" and (stored := constant_node_value(node)) is not None:
            return [self._stored_fact(stored)]
        call = self.call(node)
        if node.subgraphs:
            try:
                return infer_control_flow(call, self._walk)
            except (*_RULE_GAVE_UP, KeyError, TypeError):  # a node that breaks its op's rules
                return []
        schema = None if self._onnx_inference.defines(node.proto) else node.schema
        if schema is not None and self._is_constant(call):
            return self._constant_outputs(call, schema)
        facts = self._types(call, schema)
        if (
            schema is not None
            and len(facts) == 1
            and (self.assumptions.shape_values or node.op not in ("Shape", "Size"))
        ):
            facts = [with_value(call, facts[0])]
        return facts if self.assumptions.shapes else [f if f.value is not None else TensorInfo(f.dtype) for f in facts]

    def _is_constant(self, call: NodeContext) -> bool:
        op = call.node.op
        if op in RANDOM_OPS or op in QUANTIZING_OPS or op == "Constant" or not call.inputs:
            return False
        if op == "CastLike":
            return call.inputs[0].constant and call.inputs[1].dtype != 0
        if not all(fact.constant for position, fact in enumerate(call.inputs) if call.has(position)):
            return False
        if op == "Dropout":
            training = call.has(2) and (call.inputs[2].value is None or call.inputs[2].value.any())
            return call.opset >= 7 and not training
        return op not in ("Shape", "Size")

    def _types(self, call: NodeContext, schema: OpSchema | None) -> list[TensorInfo]:
        op = call.node.op
        if schema is not None and op in RULES and len(call.node.outputs) == 1:
            with suppress(*_RULE_GAVE_UP):
                return [RULES[op](call)]
        facts = self._onnx_inference.infer(call, schema)
        if (
            schema is None
            and not self.assumptions.declared_shapes
            and not self._onnx_inference.defines(call.node.proto)
        ):
            # For the further outputs of its own ops, such as caches, ONNX Runtime states sizes that are only usual.
            return facts[:1] + [TensorInfo(fact.dtype) for fact in facts[1:]]
        if schema is not None and op in CORRECTIONS and facts and (inferred := facts[0].shape) is not None:
            try:
                shape = CORRECTIONS[op](call, inferred)
            except _RULE_GAVE_UP:
                shape = tuple(self.symbols.fresh() for _ in inferred)
            return [TensorInfo(fact.dtype, shape) for fact in facts]
        return facts

    def _constant_outputs(self, call: NodeContext, schema: OpSchema) -> list[TensorInfo]:
        node, facts = call.node, []
        is_cheap = node.op in KERNELS and node.op not in EXPANDING_OPS and all(f.value is not None for f in call.inputs)
        if not is_cheap:
            facts = self._types(call, schema)
            made = [fact for fact, tensor in zip(facts, node.outputs, strict=True) if tensor]
            if any(fact.container is not None for fact in made):
                return facts
            if max(self._most_bytes(call, fact) for fact in made + call.inputs) > self.assumptions.largest:
                return facts
            if all(fact.nbytes is not None for fact in made) and any(
                (fact.nbytes or 0) > SMALL_CONSTANT_BYTES for fact in made
            ):
                for tensor in filter(None, node.outputs):
                    self._large.postpone(tensor)
                return [replace(fact, constant=True) for fact in facts]
        try:
            values = iter(self._compute(node))
        except NotComputedError:
            return facts or self._types(call, schema)
        return [self._computed_fact(tensor, next(values)) if tensor else UNKNOWN for tensor in node.outputs]

    @staticmethod
    def _most_bytes(call: NodeContext, fact: TensorInfo) -> float:
        if fact.nbytes is None and fact.dtype and call.node.op == "Range":
            with suppress(*_RULE_GAVE_UP):
                start, limit, step = (call.value(position).item() for position in range(3))
                return float(8 * abs((limit - start) / step))
        return fact.nbytes or 0

    def _computed_fact(self, tensor: Tensor, value: Array) -> TensorInfo:
        if value.nbytes <= SMALL_CONSTANT_BYTES:
            return TensorInfo.of(value.copy())  # a view would keep a whole weight alive
        self._large.keep(tensor, value)
        return replace(TensorInfo.of(value), value=None)

    def _compute(self, node: Node) -> list[Array]:
        call, schema = self.call(node), node.schema
        assert schema is not None
        inputs = [
            TensorInfo.of(self.value(t)) if f.constant else f for t, f in zip(node.inputs, call.inputs, strict=True)
        ]
        try:
            if any(fact.dtype == TensorProto.FLOAT16 for fact in inputs) and node.op not in ("BitCast", "CastLike"):
                types = zip(node.outputs, self._types(call, schema), strict=True)
                if all(
                    fact.dtype == TensorProto.FLOAT16 and (fact.nbytes or 0) <= _MAX_UNROUNDED for t, fact in types if t
                ):
                    return self._unrounded.compute(replace(call, inputs=inputs), schema)
            return evaluate_node(replace(call, inputs=inputs), schema)
        except NotComputedError as error:
            self.failures[node] = str(error)
            raise


def _dimension_names(index: Index, inner_too: bool) -> set[str]:
    """A backend takes two sizes of one name for equal, so a new declaration must use none of these by chance."""
    scopes = list(index.main.walk()) if inner_too else [index.main]
    infos = [port.info for scope in scopes for port in scope.input_ports + scope.output_ports]
    infos += (info for scope in scopes if inner_too for info in scope.value_info.values())
    return {size for info in infos for size in protos.declared_shape(info) or () if isinstance(size, str)}
