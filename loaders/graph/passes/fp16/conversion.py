"""Carrying out a plan: new types, new weights, and a Cast wherever the two precisions meet."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, ValueInfoProto, numpy_helper

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, reconcile_declarations
from onnxchain.loaders.graph.ir import Node, Port, Scope, Tensor, edits, stored_value
from onnxchain.loaders.graph.passes.fp16.plan import Plan
from onnxchain.loaders.graph.passes.fp16.weight_conversion import to_fp16

_HALF, _FULL = int(TensorProto.FLOAT16), int(TensorProto.FLOAT)
_Use = tuple[Node, int] | Port


def apply_plan(plan: Plan, keep_io_types: bool) -> None:
    """A tensor keeps its name in the type that it is made in, except that a graph's ports keep theirs."""
    main = plan.analysis.index.main
    reconcile_declarations(plan.analysis)  # among the new Casts a backend would reuse buffers by them
    half_uses: dict[Tensor, list[_Use]] = {}
    full_uses: dict[Tensor, list[_Use]] = {}
    for scope in main.walk():
        for node in scope.nodes:
            for position, tensor in enumerate(node.inputs):
                if plan.is_float(tensor) and not plan.takes_either(node, position):
                    uses = half_uses if position in plan.half_inputs.get(node, ()) else full_uses
                    uses.setdefault(tensor, []).append((node, position))
                elif plan.is_float(tensor) and stored_value(tensor) is not None and _needs_digits(plan, node):
                    full_uses.setdefault(tensor, []).append((node, position))
        for port in scope.output_ports:
            if plan.is_float(port.tensor):
                is_half = scope.owner in plan.half_inputs if scope.owner else not keep_io_types
                is_half = is_half and (scope.owner is not None or not plan.ranges.outlier(port.tensor))
                (half_uses if is_half else full_uses).setdefault(port.tensor, []).append(port)
    half = plan.half | {t for t in main.inputs if not keep_io_types and plan.is_float(t) and not t.is_stored}
    tensors = [t for scope in main.walk() for t in scope.tensors.values() if t.is_defined and plan.is_float(t)]

    for node in plan.half_inputs:
        _set_result_type(plan, node)
    for tensor in tensors:
        wants_half, wants_full = half_uses.get(tensor, []), full_uses.get(tensor, [])
        if stored_value(tensor) is not None:
            _convert_constant(plan, tensor, wants_half, wants_full)
        elif tensor in half:
            _declare(tensor, _HALF)
            _serve(tensor, _FULL, wants_full)
        else:
            _serve(tensor, _HALF, _bypass_widening(plan, tensor, wants_half))


def _bypass_widening(plan: Plan, tensor: Tensor, uses: list[_Use]) -> list[_Use]:
    """Give nodes the float16 tensor that a Cast has widened. Returns the other uses.

    ONNX Runtime would drop a Cast there and back, and then miss the tensor in a subgraph.
    """
    maker = tensor.producer
    if maker is None or maker.op != "Cast" or plan.analysis[maker.inputs[0]].dtype != _HALF:
        return uses
    _connect(maker.inputs[0], _HALF, [use for use in uses if not isinstance(use, Port)])
    return [use for use in uses if isinstance(use, Port)]


def _needs_digits(plan: Plan, node: Node) -> bool:
    """Whether a node that takes either type would give another result for a rounded constant."""
    return node.op not in ("Shape", "Size") and node.outputs[0] not in plan.half


def _set_result_type(plan: Plan, node: Node) -> None:
    if node.outputs[0] not in plan.half:
        return
    if node.op == "Cast":
        edits.set_attribute(node, "to", _HALF)
    elif node.op == "ConstantOfShape":
        fill = node.attribute("value", numpy_helper.from_array(np.zeros(1, np.float32)))
        edits.set_attribute(node, "value", to_fp16(plan.analysis.index.weights, fill))


def _convert_constant(plan: Plan, tensor: Tensor, wants_half: list[_Use], wants_full: list[_Use]) -> None:
    stored, extent = stored_value(tensor), plan.ranges.constants.extent(tensor)
    assert stored is not None
    assert extent is not None
    is_weight = (plan.analysis[tensor].nbytes or 0) >= SMALL_CONSTANT_BYTES
    fits = not (extent.is_huge or extent.is_tiny) or extent.fill is not None
    may_round = all(not isinstance(use, Port) and not plan.needs_exact_weights(use[0]) for use in wants_full)
    if not (is_weight and fits and may_round and (wants_full or extent.fill is None)):
        if wants_full and wants_half and not _names_an_output(tensor, wants_half):
            copy = to_fp16(plan.analysis.index.weights, stored)
            _connect(edits.add_constant(tensor.scope, f"{tensor.name}_fp16", copy), _HALF, wants_half)
            return
        if wants_full or not wants_half:
            _serve(tensor, _HALF, wants_half)
            return
    edits.set_constant(tensor, to_fp16(plan.analysis.index.weights, stored))
    _declare(tensor, _HALF)
    widened = _serve(tensor, _FULL, wants_full)
    if widened is not None and extent.fill is not None:
        # A mask is stored with an infinity in place of its huge value, and gets the value back.
        scope, fill = tensor.scope, numpy_helper.from_array(np.array(extent.fill, np.float32))
        restored = edits.new_tensor(scope, f"{tensor.name}_restored")
        op = "Max" if extent.fill < 0 else "Min"
        edits.add_node(scope, op, [widened, edits.add_constant(scope, f"{tensor.name}_fill", fill)], [restored])
        _connect(restored, _FULL, wants_full)


def _names_an_output(tensor: Tensor, uses: list[_Use]) -> bool:
    return tensor.scope.owner is None and any(use in uses for use in tensor.scope.output_ports)


def _serve(tensor: Tensor, dtype: int, uses: list[_Use]) -> Tensor | None:
    """Give some uses of a tensor a copy in the other type."""
    if not uses:
        return None
    scope, suffix = tensor.scope, {_HALF: "fp16", _FULL: "fp32"}
    copy = edits.new_tensor(scope, f"{tensor.name}_{suffix[dtype]}")
    if _names_an_output(tensor, uses):
        name = tensor.name
        edits.rename(tensor, scope.index.fresh_name(f"{name}_{suffix[_HALF + _FULL - dtype]}"))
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
