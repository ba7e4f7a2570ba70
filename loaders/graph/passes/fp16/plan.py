"""Planning of mixed precision: which nodes are converted to float16, and why the others stay in float32."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import TensorProto
from onnx.defs import OpSchema

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.analysis import DATA_MOVEMENT_KERNELS, Analysis, TensorInfo
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, constant_node_value, op_traits
from onnxchain.loaders.graph.passes.exact_nodes import SIZE_INPUTS, exact_nodes
from onnxchain.loaders.graph.passes.fp16.norms import guarded_divisions, sums_of_squares
from onnxchain.loaders.graph.passes.fp16.value_ranges import Ranges

KEPT_BY_USER = "as asked"
_EXACT = "sizes, positions or integers are computed from it"
_OUT_OF_RANGE = "it works on values beyond the range of float16"
_SQUARES = "a norm's sum of squares may be beyond the range of float16"
_SMALL_DIVISOR = "some of its divisors are too small for float16"
_QUANTIZED = "backends fuse it with the quantization around it, which a Cast would prevent"
_NO_FP16 = "the op has no 16-bit form"
_FLOAT32_ONLY = op_traits.RANDOM | {"BitCast", "Constant", "MeanVarianceNormalization"}
"""Ops that stay in float32 although their schemas allow float16.

MeanVarianceNormalization is among them because it is defined by a function that contains float32 constants.
"""
_SETS_TYPE = {"Cast", "ConstantOfShape"}
"""Ops whose output type is set by an attribute, which the conversion rewrites."""


@dataclass
class Plan:
    """The nodes and tensors of a graph to convert to float16, and the reasons for keeping other nodes in float32."""

    analysis: Analysis
    ranges: Ranges
    half_inputs: dict[Node, set[int]] = field(default_factory=dict)
    """For each converted node, the positions of the inputs that become float16."""
    half: set[Tensor] = field(default_factory=set)
    """The tensors that are produced in float16: outputs of converted nodes, and inputs of their subgraphs."""
    dtype: int = TensorProto.FLOAT16
    """The 16-bit type: float16 or bfloat16."""
    kept: dict[Node, str] = field(default_factory=dict)
    """The nodes that stay in float32, and why."""
    rounds_weights: set[Node] = field(default_factory=set)
    """Nodes that the caller keeps in float32, but whose weights may still be stored in float16."""

    @property
    def is_narrow(self) -> bool:
        """Whether the 16-bit type has a smaller range than float32. That is not so for bfloat16."""
        return self.dtype == TensorProto.FLOAT16

    def is_float(self, tensor: Tensor) -> bool:
        return self.analysis[tensor].dtype == TensorProto.FLOAT

    def accepts_either_type(self, node: Node, position: int) -> bool:
        """Whether a node's input may be either float16 or float32, so that it needs no Cast."""
        return node.op in ("Cast", "Shape", "Size") or (node.op, position) == ("CastLike", 0)

    def needs_exact_weights(self, node: Node) -> bool:
        """Whether a float32 node needs its weights stored in float32.

        Rounded weights do not harm a node that is kept only for its value range or because its op lacks float16.
        """
        return node not in self.rounds_weights and self.kept.get(node) not in (_OUT_OF_RANGE, _SQUARES, _NO_FP16)


def plan_fp16(graph: Graph, keep: Collection[Node], dtype: int = TensorProto.FLOAT16) -> Plan:
    """Plan the conversion of a graph without local functions. The nodes in `keep` stay in float32."""
    analysis = Analysis(graph.index)
    plan = Plan(analysis, Ranges(analysis), dtype=dtype)
    order = [node for node in graph.index.main.running_order() if constant_node_value(node) is None]
    exact = exact_nodes(analysis, order)
    wide: dict[Node, str] = {}
    if plan.is_narrow:
        _propagate_ranges(plan, order)
        wide = dict.fromkeys(guarded_divisions(analysis, order), _OUT_OF_RANGE)
        wide |= dict.fromkeys(sums_of_squares(analysis, order), _SQUARES)
    for node in order:
        if not any(map(plan.is_float, node.inputs + node.outputs)):
            continue
        schema = node.schema
        reason = KEPT_BY_USER if node in keep else _EXACT if node in exact else _reason_to_keep(plan, node, schema)
        if (reason := reason or wide.get(node)) is None:
            reason = _convert_contrib(plan, node) if schema is None else _convert(plan, node, schema)
        if reason is not None and node.op not in ("Shape", "Size"):
            plan.kept[node] = reason
    _avoid_round_trips(plan, order)
    return plan


def _propagate_ranges(plan: Plan, order: list[Node]) -> None:
    # Repeat to a fixed point: each round carries a Loop's inputs and loop-carried values through one more body.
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


def _reason_to_keep(plan: Plan, node: Node, schema: OpSchema | None) -> str | None:
    """Return the reason why a node must stay in float32, or None."""
    if (schema is None or node.domain) and node.domain != "com.microsoft":
        return "it is not a standard op"
    if node.op_type in op_traits.QUANTIZERS or node.op_type.startswith("QLinear"):
        return "it quantizes"
    infos = [plan.analysis[tensor] for tensor in node.inputs + node.outputs if tensor]
    if not all(info.is_typed for info in infos):
        return "the types of its inputs or outputs are not known"
    if _is_in_quantized_group(plan, node):
        return _QUANTIZED
    if node.op.startswith("Scatter") and node.attribute("reduction", "none") != "none":
        return "backends have no float16 form of its reduction"
    if node.op in _FLOAT32_ONLY or any(info.container is not None for info in infos):
        return _NO_FP16
    if not plan.is_narrow:
        return None
    if plan.ranges.constants.tiny_divisor(node):
        return _SMALL_DIVISOR
    if plan.ranges.has_out_of_range_input(node) or any(plan.ranges.out_of_range(tensor) for tensor in node.outputs):
        return _OUT_OF_RANGE
    return None


def _is_in_quantized_group(plan: Plan, node: Node) -> bool:
    """Whether a node reads a DequantizeLinear, or lies between a node that does and the next QuantizeLinear."""
    producers = [tensor.producer for tensor in node.inputs if tensor.producer]
    if any(producer.op_type == "DequantizeLinear" for producer in producers):
        return True
    grouped = [producer for producer in producers if plan.kept.get(producer) == _QUANTIZED]
    readers = [reader for tensor in node.outputs for reader in tensor.readers]
    readers += [last for first in readers if first.op in ("Clip", "Relu") for last in first.outputs[0].readers]
    is_quantized = any(reader.op_type == "QuantizeLinear" for reader in readers)
    return bool(grouped) and (is_quantized or any(p.op in ("Reshape", "Transpose") and _reads_dq(p) for p in grouped))


def _reads_dq(node: Node) -> bool:
    return node.inputs[0].producer is not None and node.inputs[0].producer.op_type == "DequantizeLinear"


def _convert(plan: Plan, node: Node, schema: OpSchema) -> str | None:
    """Add a node to the plan if its schema allows float16. Otherwise, return the reason why it stays in float32."""
    half_type = f"tensor({dtypes.name_of(plan.dtype)})"
    allowed = {c.type_param_str for c in schema.type_constraints if half_type in c.allowed_type_strs}

    def slots(tensors: list[Tensor], formals: list[OpSchema.FormalParameter]) -> dict[int, str]:
        floats = (position for position, tensor in enumerate(tensors) if plan.is_float(tensor))
        return {position: formals[min(position, len(formals) - 1)].type_str for position in floats}

    inputs, outputs = slots(node.inputs, list(schema.inputs)), slots(node.outputs, list(schema.outputs))
    changing = {kind for position, kind in inputs.items() if (node.op, position) not in SIZE_INPUTS} & allowed
    if node.op in _SETS_TYPE or node.subgraphs:
        changing |= allowed.intersection(outputs.values())
    elif not changing or not changing.issuperset(allowed.intersection(outputs.values())):
        return _NO_FP16  # in the second case the result's type is set by an attribute, or defaults to an input's
    plan.half_inputs[node] = {position for position, kind in inputs.items() if kind in changing}
    plan.half.update(node.outputs[position] for position, kind in outputs.items() if kind in changing)
    plan.half.update(tensor for scope in node.subgraphs for tensor in scope.inputs if plan.is_float(tensor))
    return None


def _convert_contrib(plan: Plan, node: Node) -> str | None:
    """Like `_convert`, for a contrib op. It has no ONNX schema, so test whether ONNX Runtime accepts float16."""
    floats = {position for position, tensor in enumerate(node.inputs) if plan.is_float(tensor)}
    infos = [plan.analysis[tensor] for tensor in node.inputs]
    fp16_infos = [TensorInfo(plan.dtype, info.shape) if i in floats else info for i, info in enumerate(infos)]
    results = dict(zip(node.outputs, plan.analysis.types_if_fed(node, fp16_infos), strict=True))
    if not floats or not all(info.is_typed for tensor, info in results.items() if tensor):
        return _NO_FP16
    plan.half_inputs[node] = floats
    plan.half.update(t for t, info in results.items() if plan.is_float(t) and info.dtype == plan.dtype)
    return None


def _avoid_round_trips(plan: Plan, order: list[Node]) -> None:
    """Keep in float32 the nodes whose results would be cast to float16 only to be cast back."""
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
            del plan.half_inputs[node]
            plan.half.difference_update(node.outputs)
