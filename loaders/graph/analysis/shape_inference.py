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
from onnxchain.loaders.graph.analysis.constant_evaluation import NotComputedError, UnroundedHalves, compute
from onnxchain.loaders.graph.analysis.control_flow import infer_control_flow
from onnxchain.loaders.graph.analysis.large_constants import LargeConstants, literal, stored_value
from onnxchain.loaders.graph.analysis.numpy_kernels import GROWING, KERNELS
from onnxchain.loaders.graph.analysis.onnx_inference import BorrowedInference, Types
from onnxchain.loaders.graph.analysis.shape_rules import RULES
from onnxchain.loaders.graph.analysis.spatial_rules import CORRECTIONS
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, Call, Fact, NotKnownError
from onnxchain.loaders.graph.analysis.value_rules import with_value
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir.core import Node, Scope, Tensor
from onnxchain.loaders.graph.ir.schemas import QUANTIZING_OPS, RANDOM_OPS, schema_of
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes
from onnxchain.loaders.graph.passes.function_inlining import inline_functions

SMALL = 1024
"""Up to this many bytes, a constant is kept in memory and costs a file nothing to speak of."""

_MOST_UNROUNDED = 1 << 16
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

    def __init__(self, graph: Graph, assumptions: Assumptions | None = None) -> None:
        self.graph = graph
        self._assume = assumptions or Assumptions()
        self.symbols = Symbols(reserved=_dimension_names(graph, inner_too=self._assume.names_are_sizes))
        self.failures: dict[Node, str] = {}
        """The nodes with constant inputs that could not be computed, and why."""
        self._saw_stale_size = False
        self._opsets = graph.opsets
        self._facts: dict[Tensor, Fact] = {}
        self._borrowed = BorrowedInference(graph, self._assume.ask_runtime, self._analyse_call)
        self._unrounded = UnroundedHalves()
        self._large = LargeConstants(graph.weights, self._compute)
        main = graph.index.main
        self._walk(main, [Fact.from_type(port.info.type, self._input_size) for port in main.input_ports])

    def __getitem__(self, tensor: Tensor) -> Fact:
        fact = self._facts.get(tensor)
        if fact is None:
            fact = self._facts[tensor] = self._stored_fact(stored_value(tensor))
        return fact

    def value(self, tensor: Tensor) -> Array:
        """The value of a constant. Raises `NotComputedError` if it had been put off and now fails."""
        value = self[tensor].value
        return self.graph.weights.read(self._large.message(tensor)) if value is None else value

    def message(self, tensor: Tensor) -> TensorProto:
        """The value of a constant, as a new message that the graph can store."""
        if (stored := stored_value(tensor)) is not None:
            return protos.clone(stored)
        value = self[tensor].value
        return self._large.message(tensor) if value is None else self.graph.weights.make_tensor(value)

    def call(self, node: Node) -> Call:
        return Call(node, [self[tensor] for tensor in node.inputs], self._opsets.get(node.domain, 0), self.symbols)

    def types_if_fed(self, node: Node, inputs: list[Fact]) -> list[Fact]:
        """The types that a node's outputs would have with other inputs."""
        return self._types(replace(self.call(node), inputs=inputs), schema_of(node, self._opsets))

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
                self._saw_stale_size |= self._assume.declared_shapes and self._pins_an_input(tensor, fact)
                self._facts[tensor] = (
                    fact if fact.shape is not None and fact.dtype else self._with_declared(tensor, fact)
                )

    def _walk(self, scope: Scope, inputs: Sequence[Fact]) -> list[Fact]:
        for position, tensor in enumerate(scope.inputs):
            if tensor.is_fed:
                self._facts[tensor] = self._with_declared(
                    tensor, inputs[position] if position < len(inputs) else UNKNOWN
                )
        for node in sorted_nodes(scope):
            self.visit(node)
        return [self[tensor] for tensor in scope.outputs]

    def _analyse_call(self, model: ModelProto) -> Types:
        """ONNX would infer a function's shapes too, but without our rules and by stale declarations."""
        body = Graph(model, self.graph.weights)
        try:
            inline_functions(body)
        except StepError:
            return {}
        inner = Analysis(body, replace(self._assume, names_are_sizes=True))
        return {tensor.name: inner[tensor].to_type() for tensor in body.index.main.outputs}

    def _input_size(self, name: str) -> Dim:
        if _PLACEHOLDER_NAME.fullmatch(name):
            name = ""
        is_shared = name and self._assume.names_are_sizes
        return self.symbols.note_input(self.symbols.derived(name, name) if is_shared else self.symbols.fresh(name))

    def _stored_fact(self, stored: TensorProto | None) -> Fact:
        if stored is None or not dtypes.is_known(stored.data_type):
            return UNKNOWN
        fact = Fact(stored.data_type, tuple(stored.dims))
        if self.graph.weights.is_absent(stored):
            return fact
        value = self.graph.weights.read(stored) if (fact.nbytes or 0) <= SMALL else None
        return Fact(fact.dtype, fact.shape, value, constant=True)

    def _with_declared(self, tensor: Tensor, fact: Fact) -> Fact:
        """An element type does not go stale as a shape does, so the model's word for it is taken."""
        info = tensor.scope.declared(tensor)
        if info is None:
            return fact
        declared = Fact.from_type(info.type, self._input_size)
        if declared.container is not None:
            return fact if fact.is_typed else Fact(container=protos.without_shapes(declared.container))
        shape = declared.shape if fact.shape is None and self._assume.declared_shapes else fact.shape
        if shape and fact.shape is None and self._saw_stale_size:
            shape = tuple(self.symbols.fresh() for _ in shape)
        return replace(fact, dtype=fact.dtype or declared.dtype, shape=shape)

    def _pins_an_input(self, tensor: Tensor, fact: Fact) -> bool:
        """Whether `value_info` states a number for a size that the caller chooses. Then its others are no better."""
        info = tensor.scope.value_info.get(tensor)
        sizes = zip((info and protos.declared_shape(info)) or (), fact.shape or (), strict=False)
        return any(isinstance(stated, int) and self.symbols.is_input(found) for stated, found in sizes)

    def _outputs(self, node: Node) -> list[Fact]:
        if node.op == "Constant" and (stored := literal(node)) is not None:
            return [self._stored_fact(stored)]
        call = self.call(node)
        if node.subgraphs:
            try:
                return infer_control_flow(call, self._walk)
            except (*_RULE_GAVE_UP, KeyError, TypeError):  # a node that breaks its op's rules
                return []
        schema = None if self._borrowed.defines(node.proto) else schema_of(node, self._opsets)
        if schema is not None and self._is_constant(call):
            return self._constant_outputs(call, schema)
        facts = self._types(call, schema)
        if schema is not None and len(facts) == 1 and (self._assume.shape_values or node.op not in ("Shape", "Size")):
            facts = [with_value(call, facts[0])]
        return facts if self._assume.shapes else [f if f.value is not None else Fact(f.dtype) for f in facts]

    def _is_constant(self, call: Call) -> bool:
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

    def _types(self, call: Call, schema: OpSchema | None) -> list[Fact]:
        op = call.node.op
        if schema is not None and op in RULES and len(call.node.outputs) == 1:
            with suppress(*_RULE_GAVE_UP):
                return [RULES[op](call)]
        facts = self._borrowed.infer(call, schema)
        if schema is None and not self._assume.declared_shapes and not self._borrowed.defines(call.node.proto):
            # For the further outputs of its own ops, such as caches, ONNX Runtime states sizes that are only usual.
            return facts[:1] + [Fact(fact.dtype) for fact in facts[1:]]
        if schema is not None and op in CORRECTIONS and facts and (inferred := facts[0].shape) is not None:
            try:
                shape = CORRECTIONS[op](call, inferred)
            except _RULE_GAVE_UP:
                shape = tuple(self.symbols.fresh() for _ in inferred)
            return [Fact(fact.dtype, shape) for fact in facts]
        return facts

    def _constant_outputs(self, call: Call, schema: OpSchema) -> list[Fact]:
        node, facts = call.node, []
        is_cheap = node.op in KERNELS and node.op not in GROWING and all(f.value is not None for f in call.inputs)
        if not is_cheap:
            facts = self._types(call, schema)
            made = [fact for fact, tensor in zip(facts, node.outputs, strict=True) if tensor]
            if any(fact.container is not None for fact in made):
                return facts
            if max(self._most_bytes(call, fact) for fact in made + call.inputs) > self._assume.largest:
                return facts
            if all(fact.nbytes is not None for fact in made) and any((fact.nbytes or 0) > SMALL for fact in made):
                for tensor in filter(None, node.outputs):
                    self._large.postpone(tensor)
                return [replace(fact, constant=True) for fact in facts]
        try:
            values = iter(self._compute(node))
        except NotComputedError:
            return facts or self._types(call, schema)
        return [self._computed_fact(tensor, next(values)) if tensor else UNKNOWN for tensor in node.outputs]

    @staticmethod
    def _most_bytes(call: Call, fact: Fact) -> float:
        if fact.nbytes is None and fact.dtype and call.node.op == "Range":
            with suppress(*_RULE_GAVE_UP):
                start, limit, step = (call.value(position).item() for position in range(3))
                return float(8 * abs((limit - start) / step))
        return fact.nbytes or 0

    def _computed_fact(self, tensor: Tensor, value: Array) -> Fact:
        if value.nbytes <= SMALL:
            return Fact.of(value.copy())  # a view would keep a whole weight alive
        self._large.keep(tensor, value)
        return replace(Fact.of(value), value=None)

    def _compute(self, node: Node) -> list[Array]:
        call, schema = self.call(node), schema_of(node, self._opsets)
        assert schema is not None
        inputs = [Fact.of(self.value(t)) if f.constant else f for t, f in zip(node.inputs, call.inputs, strict=True)]
        try:
            if any(fact.dtype == TensorProto.FLOAT16 for fact in inputs) and node.op not in ("BitCast", "CastLike"):
                types = zip(node.outputs, self._types(call, schema), strict=True)
                if all(
                    fact.dtype == TensorProto.FLOAT16 and (fact.nbytes or 0) <= _MOST_UNROUNDED
                    for t, fact in types
                    if t
                ):
                    return self._unrounded.compute(replace(call, inputs=inputs), schema)
            return compute(replace(call, inputs=inputs), schema)
        except NotComputedError as error:
            self.failures[node] = str(error)
            raise


def _dimension_names(graph: Graph, inner_too: bool) -> set[str]:
    """A backend takes two sizes of one name for equal, so a new declaration must use none of these by chance."""
    scopes = list(graph.index.main.walk()) if inner_too else [graph.index.main]
    infos = [port.info for scope in scopes for port in scope.input_ports + scope.output_ports]
    infos += (info for scope in scopes if inner_too for info in scope.value_info.values())
    return {size for info in infos for size in protos.declared_shape(info) or () if isinstance(size, str)}
