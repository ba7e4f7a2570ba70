"""Applying a mixed precision plan: change types, convert weights, and insert a Cast where the precisions meet."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, ValueInfoProto, numpy_helper

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, reconcile_declarations
from onnxchain.loaders.graph.ir import Node, Port, Scope, Tensor, edits, stored_value
from onnxchain.loaders.graph.passes.fp16.plan import Plan
from onnxchain.loaders.graph.passes.fp16.weight_conversion import MagnitudeRange, to_fp16

_FP32 = int(TensorProto.FLOAT)
_Use = tuple[Node, int] | Port


def apply_plan(plan: Plan, keep_io_types: bool) -> None:
    """Convert the graph to float16 as the plan says.

    A tensor keeps its name in the type that its producer gives it, and a cast copy gets a suffix. The exception is that
    graph inputs and outputs always keep their names.
    """
    main = plan.analysis.index.main
    _unshadow_weights(main)
    reconcile_declarations(plan.analysis)  # with the new Casts, stale shapes would misguide buffer reuse
    fp16_uses: dict[Tensor, list[_Use]] = {}
    fp32_uses: dict[Tensor, list[_Use]] = {}
    for scope in main.walk():
        for node in scope.nodes:
            for position, tensor in enumerate(node.inputs):
                if plan.is_float(tensor) and not plan.accepts_either_type(node, position):
                    uses = fp16_uses if position in plan.half_inputs.get(node, ()) else fp32_uses
                    uses.setdefault(tensor, []).append((node, position))
                elif plan.is_float(tensor) and stored_value(tensor) is not None and _needs_full_precision(plan, node):
                    fp32_uses.setdefault(tensor, []).append((node, position))
        for port in scope.output_ports:
            if plan.is_float(port.tensor):
                is_half = scope.owner in plan.half_inputs if scope.owner else not keep_io_types
                is_half = is_half and (scope.owner is not None or not plan.ranges.out_of_range(port.tensor))
                (fp16_uses if is_half else fp32_uses).setdefault(port.tensor, []).append(port)
    half = plan.half | {t for t in main.inputs if not keep_io_types and plan.is_float(t) and not t.is_stored}
    tensors = [t for scope in main.walk() for t in scope.tensors.values() if t.is_defined and plan.is_float(t)]

    if not (keep_io_types or main.index.opset("")):  # for the Casts in a model that has only ai.onnx.ml ops
        main.index.model.opset_import.add(domain="", version=13)
    for node in plan.half_inputs:
        _set_result_type(plan, node)
    for tensor in tensors:
        as_fp16, as_fp32 = fp16_uses.get(tensor, []), fp32_uses.get(tensor, [])
        if stored_value(tensor) is not None:
            _convert_constant(plan, tensor, as_fp16, as_fp32)
        elif tensor in half:
            _declare(tensor, plan.dtype)
            _insert_cast(tensor, _FP32, as_fp32)
        else:
            _insert_cast(tensor, plan.dtype, _bypass_widening(plan, tensor, as_fp16))


def _bypass_widening(plan: Plan, tensor: Tensor, uses: list[_Use]) -> list[_Use]:
    """If `tensor` is a Cast from float16, connect the consumers to that Cast's input. Returns the remaining uses.

    ONNX Runtime would remove a pair of Casts to float32 and back, and then fail to find the tensor in a subgraph.
    """
    if not (producer := tensor.made_by("Cast")) or plan.analysis[producer.inputs[0]].dtype != plan.dtype:
        return uses
    _connect(producer.inputs[0], plan.dtype, [use for use in uses if not isinstance(use, Port)])
    return [use for use in uses if isinstance(use, Port)]


def _needs_full_precision(plan: Plan, node: Node) -> bool:
    """Whether a node that accepts either type would give a different result if its constant input were rounded."""
    return node.op not in ("Shape", "Size") and node.outputs[0] not in plan.half


def _set_result_type(plan: Plan, node: Node) -> None:
    if node.outputs[0] not in plan.half:
        return
    if node.op == "Cast" and node.inputs[0] in plan.half and stored_value(node.inputs[0]) is None:
        # ONNX Runtime would remove a Cast that changes nothing, and then fail to find its result in a subgraph.
        node.op_type = "Identity"
        node.attrs.clear()
    elif node.op == "Cast":
        edits.set_attribute(node, "to", plan.dtype)
    elif node.op == "ConstantOfShape":
        fill = node.attribute("value", numpy_helper.from_array(np.zeros(1, np.float32)))
        edits.set_attribute(node, "value", to_fp16(plan.analysis.index.weights, fill, plan.dtype))


def _convert_constant(plan: Plan, tensor: Tensor, fp16_uses: list[_Use], fp32_uses: list[_Use]) -> None:
    """Give each use of a constant the type that it needs, by converting it, copying it or adding a Cast."""
    stored = stored_value(tensor)
    magnitudes = plan.ranges.constants.range_of(tensor) if plan.is_narrow else MagnitudeRange(1)
    assert stored is not None
    assert magnitudes is not None
    is_weight = (plan.analysis[tensor].nbytes or 0) >= SMALL_CONSTANT_BYTES
    fits = not (magnitudes.is_huge or magnitudes.is_tiny) or magnitudes.fill is not None
    may_round = all(not isinstance(use, Port) and not plan.needs_exact_weights(use[0]) for use in fp32_uses)
    if not (is_weight and fits and may_round and (fp32_uses or magnitudes.fill is None)):
        if fp32_uses and fp16_uses and not _is_used_as_graph_output(tensor, fp16_uses):
            copy = to_fp16(plan.analysis.index.weights, stored, plan.dtype)
            _connect(edits.add_constant(tensor.scope, f"{tensor.name}_fp16", copy), plan.dtype, fp16_uses)
            return
        if fp32_uses or not fp16_uses:
            _insert_cast(tensor, plan.dtype, fp16_uses)
            return
    edits.set_constant(tensor, to_fp16(plan.analysis.index.weights, stored, plan.dtype))
    _declare(tensor, plan.dtype)
    widened = _insert_cast(tensor, _FP32, fp32_uses)
    if widened is not None and magnitudes.fill is not None:
        # In float16 a mask's huge fill value becomes an infinity. A Max or Min restores it after the Cast.
        scope, fill = tensor.scope, numpy_helper.from_array(np.array(magnitudes.fill, np.float32))
        restored = edits.new_tensor(scope, f"{tensor.name}_restored")
        op = "Max" if magnitudes.fill < 0 else "Min"
        edits.add_node(scope, op, [widened, edits.add_constant(scope, f"{tensor.name}_fill", fill)], [restored])
        _connect(restored, _FP32, fp32_uses)


def _is_used_as_graph_output(tensor: Tensor, uses: list[_Use]) -> bool:
    return tensor.scope.owner is None and any(use in uses for use in tensor.scope.output_ports)


def _insert_cast(tensor: Tensor, dtype: int, uses: list[_Use]) -> Tensor | None:
    """Connect `uses` to a new Cast of the tensor to `dtype`. Returns the Cast's output, or None without any uses."""
    if not uses:
        return None
    scope = tensor.scope
    own, other = ("fp16", "fp32") if dtype == _FP32 else ("fp32", "fp16")
    copy = edits.new_tensor(scope, f"{tensor.name}_{other}")
    if _is_used_as_graph_output(tensor, uses):
        name = tensor.name
        edits.rename(tensor, scope.index.fresh_name(f"{name}_{own}"))
        edits.rename(copy, name)
    edits.add_node(scope, "Cast", [tensor], [copy], {"to": dtype})
    _connect(copy, dtype, uses)
    return copy


def _connect(tensor: Tensor, dtype: int, uses: list[_Use]) -> None:
    for use in uses:
        if isinstance(use, Port):
            edits.set_port(use, tensor)
            _retype(use.info, dtype)
        else:
            edits.set_input(*use, tensor)


def _declare(tensor: Tensor, dtype: int) -> None:
    scopes: list[Scope] = [tensor.scope, *{reader.scope for reader in tensor.readers}]
    for scope in scopes:
        _retype(scope.value_info.get(tensor), dtype)
    if tensor.is_input or tensor.is_output:
        for port in tensor.scope.input_ports + tensor.scope.output_ports:
            if port.tensor is tensor:
                _retype(port.info, dtype)


def _retype(info: ValueInfoProto | None, dtype: int) -> None:
    if info is not None and info.type.HasField("tensor_type"):
        info.type.tensor_type.elem_type = dtype


def _unshadow_weights(main: Scope) -> None:
    """Rename the initializers of subgraphs that hide an outer tensor. ONNX's checker wants the two to have one type."""
    for scope in main.walk():
        for tensor in list(scope.stored) if scope.parent else ():
            if scope.parent and scope.parent.find(tensor.name) and not tensor.is_input:
                edits.rename(tensor, scope.index.fresh_name(tensor.name))
