"""Shape inference for the subgraphs and outputs of If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TensorProto, helper

from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, TensorInfo, normal_axis
from onnxchain.loaders.graph.ir import Scope

Walk = Callable[[Scope, Sequence[TensorInfo]], list[TensorInfo]]
"""Analyses a subgraph: takes the tensor info of its inputs, and returns that of its outputs."""

_MAX_RETRY_DEPTH = 3  # each level of nested loops multiplies the work


def infer_control_flow(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    """Analyse a node's subgraphs with `walk`, and return the tensor info of the node's outputs."""
    op = ctx.node.op
    if op == "If":
        return _if(ctx, walk)
    if op == "Loop":
        return _loop(ctx, walk)
    if op == "Scan" and ctx.opset >= 9:
        return _scan(ctx, walk)
    results = [walk(scope, [UNKNOWN] * len(scope.input_ports)) for scope in ctx.node.subgraphs]
    if op == "Scan":
        return [info.type_alone() for info in results[0]]
    if op == "SequenceMap" and all(info.dtype for info in results[0]):
        items = (info.type_alone().to_type() for info in results[0])
        return [TensorInfo(container=helper.make_sequence_type_proto(item)) for item in items]
    return [UNKNOWN] * len(ctx.node.outputs)


def taken_branch(condition: TensorInfo) -> str | None:
    """Return "then_branch" or "else_branch" for a constant If condition, and None if the condition is not known."""
    if condition.scalar is None:
        return None
    return "then_branch" if condition.scalar else "else_branch"


def _if(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    results = {scope.attribute: walk(scope, []) for scope in ctx.node.subgraphs}
    if branch := taken_branch(ctx.inputs[0]):
        return [info.without_value() if info.value is None else info for info in results[branch]]
    first, second = results.values()
    return [_merge_alternatives(ctx.symbols, a, b) for a, b in zip(first, second, strict=True)]


def _merge_alternatives(symbols: Symbols, a: TensorInfo, b: TensorInfo) -> TensorInfo:
    """Return the tensor info that holds for a tensor which may be either `a` or `b`."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return (a if a.is_typed else b).type_alone()
    shape = tuple(m if m == n else symbols.fresh() for m, n in zip(a.shape, b.shape, strict=True))
    return TensorInfo(a.dtype or b.dtype, shape)


def _infer_body(
    ctx: NodeContext, walk: Walk, before: list[TensorInfo], state: list[TensorInfo], after: list[TensorInfo]
) -> list[TensorInfo]:
    """Find shapes of the loop-carried `state` that hold in every iteration, and return the info of the body's outputs.

    The first guess is that the state keeps its shape. Each dimension that the body changes then becomes a new symbol.
    `state` is updated in place. `before` and `after` are the body's inputs that precede and follow the state.
    """
    body = ctx.node.subgraphs[0]
    skip = 1 if before else 0  # a Loop's body returns the condition first
    state[:] = [info.without_value() if info.container is None else info.type_alone() for info in state]
    varying: set[Dim] = set()
    for _ in range(3 if len(body.enclosing()) <= _MAX_RETRY_DEPTH else 0):
        results = walk(body, before + state + after)
        converged = True
        for position, (old, new) in enumerate(zip(list(state), results[skip:], strict=False)):
            if old.shape is None:
                continue
            if new.shape is None or len(new.shape) != len(old.shape):
                state[position], converged = old.type_alone(), False
            elif any(m != n and m not in varying for m, n in zip(old.shape, new.shape, strict=True)):
                state[position], converged = _merge_alternatives(ctx.symbols, old, new), False
                varying |= set(state[position].shape or ()) - set(old.shape)
        if converged:
            return results
    state[:] = map(TensorInfo.type_alone, state)
    return walk(body, before + state + after)


def _loop(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    body, state = ctx.node.subgraphs[0], ctx.inputs[2:]
    # ONNX Runtime passes the iteration counter with shape [1] if the body declares it that way.
    is_scalar = not body.input_ports[0].info.type.tensor_type.shape.dim
    before = [TensorInfo(TensorProto.INT64, () if is_scalar else None), TensorInfo(TensorProto.BOOL)]
    results = _infer_body(ctx, walk, before, state, [])
    count = ctx.symbols.fresh()
    return _final_state(ctx, state) + [_stacked(info, 0, count) for info in results[1 + len(state) :]]


def _final_state(ctx: NodeContext, state: list[TensorInfo]) -> list[TensorInfo]:
    """Return the state after the last iteration. A dimension that varies gets a new symbol, not used in the body."""
    initial = ctx.inputs[2:] if ctx.node.op == "Loop" else ctx.inputs
    return [_merge_alternatives(ctx.symbols, *pair) for pair in zip(state, initial, strict=False)]


def _scan(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    node, scanned = ctx.node, ctx.node.attribute("num_scan_inputs")
    state = ctx.inputs[:-scanned]
    rows = []
    count: Dim = ctx.symbols.fresh()
    for info, axis in zip(ctx.inputs[-scanned:], node.attribute("scan_input_axes", [0] * scanned), strict=True):
        sizes = None if info.shape is None else list(info.shape)
        if sizes is not None:
            count = sizes.pop(axis)
        rows.append(TensorInfo(info.dtype, None if sizes is None else tuple(sizes)))
    results = _infer_body(ctx, walk, [], state, rows)[len(state) :]
    axes = node.attribute("scan_output_axes", [0] * len(results))
    return _final_state(ctx, state) + [_stacked(info, axis, count) for info, axis in zip(results, axes, strict=True)]


def _stacked(info: TensorInfo, axis: int, count: Dim) -> TensorInfo:
    """Return the info of a scan output, which stacks `count` per-iteration results along a new axis."""
    if info.shape is None:
        return TensorInfo(info.dtype)
    axis = normal_axis(axis, len(info.shape) + 1)
    return TensorInfo(info.dtype, (*info.shape[:axis], count, *info.shape[axis:]))
