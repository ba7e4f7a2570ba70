"""Which nodes change to float16, and why the others stay."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import TensorProto
from onnx.defs import OpSchema

from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, Analysis, TensorInfo
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import QUANTIZING_OPS, RANDOM_OPS, Node, Tensor, constant_node_value
from onnxchain.loaders.graph.passes.fp16.exact_nodes import SIZE_INPUTS, exact_nodes
from onnxchain.loaders.graph.passes.fp16.value_ranges import Ranges

KEPT_BY_USER = "as asked"
_EXACT = "sizes, positions or integers follow from it"
_OUT_OF_RANGE = "it works on values beyond the range of float16"
_SMALL_DIVISOR = "some of its divisors are too small for float16"
_NO_HALF = "the op has no float16 form"
_FLOAT32_ONLY = RANDOM_OPS | {"BitCast", "Constant", "MeanVarianceNormalization"}
"""Though their schemas allow float16. The last is defined by a function with float32 constants in it."""
_SETS_TYPE = {"Cast", "ConstantOfShape"}
"""Ops with an attribute for their result's type that the conversion rewrites."""


@dataclass
class Plan:
    analysis: Analysis
    ranges: Ranges
    half_inputs: dict[Node, set[int]] = field(default_factory=dict)
    """For each node that changes, the positions of the inputs that do."""
    half: set[Tensor] = field(default_factory=set)
    """The tensors that are made in float16: outputs of such nodes, and inputs of their subgraphs."""
    kept: dict[Node, str] = field(default_factory=dict)
    """The nodes that stay in float32, and why."""
    rounds_weights: set[Node] = field(default_factory=set)
    """Those of them that were asked for, and may all the same have their weights stored in float16."""

    def is_float(self, tensor: Tensor) -> bool:
        return self.analysis[tensor].dtype == TensorProto.FLOAT

    def takes_either(self, node: Node, position: int) -> bool:
        return node.op in ("Cast", "Shape", "Size") or (node.op, position) == ("CastLike", 0)

    def needs_exact_weights(self, node: Node) -> bool:
        """False for a node that stays for want of range or of a float16 form, which rounded weights do not harm."""
        return node not in self.rounds_weights and self.kept.get(node) not in (_OUT_OF_RANGE, _NO_HALF)


def plan_fp16(graph: Graph, keep: Collection[Node] = ()) -> Plan:
    """The plan for a graph without local functions, in which the given nodes stay in float32."""
    analysis = Analysis(graph.index)
    plan = Plan(analysis, Ranges(analysis))
    order = [node for node in graph.index.main.running_order() if constant_node_value(node) is None]
    exact = exact_nodes(analysis, order)
    _follow_ranges(plan, order)
    for node in order:
        if not any(map(plan.is_float, _crossing(node))):
            continue
        schema = node.schema
        reason = KEPT_BY_USER if node in keep else _EXACT if node in exact else _obstacle(plan, node, schema)
        if reason is None:
            reason = _convert_contrib(plan, node) if schema is None else _convert(plan, node, schema)
        if reason is not None and node.op not in ("Shape", "Size"):
            plan.kept[node] = reason
    _spare_round_trips(plan, order)
    return plan


def _crossing(node: Node) -> list[Tensor]:
    return node.inputs + node.outputs


def _follow_ranges(plan: Plan, order: list[Node]) -> None:
    # Each further round takes what goes into a Loop, or around it, through one more body.
    has_bodies = any(node.subgraphs for node in order)
    while True:
        known = len(plan.ranges)
        for node in order:
            if not node.subgraphs:
                plan.ranges.visit(node)
            for scope in node.subgraphs:
                for tensor in filter(plan.is_float, scope.inputs + node.outputs):
                    plan.ranges.inherit(tensor, node.inputs + scope.outputs)
        if not has_bodies or len(plan.ranges) == known:
            return


def _obstacle(plan: Plan, node: Node, schema: OpSchema | None) -> str | None:
    if (schema is None or node.domain) and node.domain != "com.microsoft":
        return "it is not a standard op"
    if node.op_type in QUANTIZING_OPS or node.op_type.startswith("QLinear"):
        return "it quantizes"
    facts = [plan.analysis[tensor] for tensor in _crossing(node) if tensor]
    if not all(fact.is_typed for fact in facts):
        return "the types around it are not known"
    if node.op in _FLOAT32_ONLY or any(fact.container is not None for fact in facts):
        return _NO_HALF
    if plan.ranges.constants.least_divisor(node):
        return _SMALL_DIVISOR
    if plan.ranges.offender(node) or any(plan.ranges.outlier(tensor) for tensor in node.outputs):
        return _OUT_OF_RANGE
    return None


def _convert(plan: Plan, node: Node, schema: OpSchema) -> str | None:
    """Enter a node as changed, if its schema allows that."""
    allowed = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}

    def slots(tensors: list[Tensor], formals: list[OpSchema.FormalParameter]) -> dict[int, str]:
        floats = (position for position, tensor in enumerate(tensors) if plan.is_float(tensor))
        return {position: formals[min(position, len(formals) - 1)].type_str for position in floats}

    inputs, outputs = slots(node.inputs, list(schema.inputs)), slots(node.outputs, list(schema.outputs))
    changing = {kind for position, kind in inputs.items() if (node.op, position) not in SIZE_INPUTS} & allowed
    if node.op in _SETS_TYPE or node.subgraphs:
        changing |= allowed.intersection(outputs.values())
    elif not changing or not changing.issuperset(allowed.intersection(outputs.values())):
        return _NO_HALF  # in the second case the result's type is set by an attribute, or defaults to an input's
    plan.half_inputs[node] = {position for position, kind in inputs.items() if kind in changing}
    plan.half.update(node.outputs[position] for position, kind in outputs.items() if kind in changing)
    plan.half.update(tensor for scope in node.subgraphs for tensor in scope.inputs if plan.is_float(tensor))
    return None


def _convert_contrib(plan: Plan, node: Node) -> str | None:
    """The like for one of ONNX Runtime's own ops, whose schema shows only in what it accepts."""
    floats = {position for position, tensor in enumerate(node.inputs) if plan.is_float(tensor)}
    facts = [plan.analysis[tensor] for tensor in node.inputs]
    halves = [TensorInfo(TensorProto.FLOAT16, fact.shape) if i in floats else fact for i, fact in enumerate(facts)]
    results = dict(zip(node.outputs, plan.analysis.types_if_fed(node, halves), strict=True))
    if not floats or not all(fact.is_typed for tensor, fact in results.items() if tensor):
        return _NO_HALF
    plan.half_inputs[node] = floats
    plan.half.update(t for t, fact in results.items() if plan.is_float(t) and fact.dtype == TensorProto.FLOAT16)
    return None


def _spare_round_trips(plan: Plan, order: list[Node]) -> None:
    """Leave in float32 what would be rounded only to be widened again."""

    def revert(node: Node) -> None:
        del plan.half_inputs[node]
        plan.half.difference_update(node.outputs)

    for node in reversed(order):
        if node not in plan.half_inputs or node.subgraphs or not plan.half.intersection(node.outputs):
            continue
        uses = [(r, i) for t in node.outputs if t for r in t.readers for i, read in enumerate(r.inputs) if read is t]
        wanted_half = any(position in plan.half_inputs.get(reader, ()) for reader, position in uses)
        if wanted_half or not (uses or node.op in _SETS_TYPE):
            continue
        if any(tensor.is_output and tensor.scope.owner for tensor in node.outputs):
            continue
        sources = [node.inputs[position] for position in plan.half_inputs[node]]
        moves_floats = node.op in DATA_MOVEMENT_KERNELS and all(t.producer in plan.kept or t.is_fed for t in sources)
        if node.op in _SETS_TYPE or (moves_floats and plan.half.isdisjoint(sources)):
            revert(node)
