"""What is known inside and behind If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TensorProto, helper

from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Symbols
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, TensorInfo, normal_axis
from onnxchain.loaders.graph.ir import Scope

Walk = Callable[[Scope, Sequence[TensorInfo]], list[TensorInfo]]
"""Analyses a subgraph, given what is known of its inputs, and returns what is known of its outputs."""

_DEEPEST_RETRY = 3  # each level of nested loops multiplies the work


def infer_control_flow(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    op = ctx.node.op
    if op == "If":
        return _if(ctx, walk)
    if op == "Loop":
        return _loop(ctx, walk)
    if op == "Scan" and ctx.opset >= 9:
        return _scan(ctx, walk)
    results = [walk(scope, [UNKNOWN] * len(scope.input_ports)) for scope in ctx.node.subgraphs]
    if op == "Scan":
        return [fact.type_alone() for fact in results[0]]
    if op == "SequenceMap" and all(fact.dtype for fact in results[0]):
        return [
            TensorInfo(container=helper.make_sequence_type_proto(fact.type_alone().to_type())) for fact in results[0]
        ]
    return [UNKNOWN] * len(ctx.node.outputs)


def taken_branch(condition: TensorInfo) -> str | None:
    """The attribute that holds the branch which an If is sure to take."""
    if not condition.constant or condition.value is None or condition.value.size != 1:
        return None
    return "then_branch" if condition.value.item() else "else_branch"


def _if(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    results = {scope.attribute: walk(scope, []) for scope in ctx.node.subgraphs}
    if branch := taken_branch(ctx.inputs[0]):
        return [fact.without_value() if fact.value is None else fact for fact in results[branch]]
    first, second = results.values()
    return [_either(ctx.symbols, a, b) for a, b in zip(first, second, strict=True)]


def _either(symbols: Symbols, a: TensorInfo, b: TensorInfo) -> TensorInfo:
    """What holds for a tensor that is one of two."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return (a if a.is_typed else b).type_alone()
    return TensorInfo(
        a.dtype or b.dtype, tuple(m if m == n else symbols.fresh() for m, n in zip(a.shape, b.shape, strict=True))
    )


def _iterate(
    ctx: NodeContext,
    walk: Walk,
    body: Scope,
    before: list[TensorInfo],
    state: list[TensorInfo],
    after: list[TensorInfo],
) -> list[TensorInfo]:
    """The body's outputs, under assumptions about the state that hold in every iteration. It updates `state`.

    The first guess is that the state keeps its shape. What the body then changes is given up.
    """
    skip = 1 if before else 0  # a Loop's body returns the condition first
    state[:] = [fact.without_value() if fact.container is None else fact.type_alone() for fact in state]
    loose: set[Dim] = set()
    for _ in range(3 if _depth(body) <= _DEEPEST_RETRY else 0):
        results = walk(body, before + state + after)
        settled = True
        for position, (old, new) in enumerate(zip(list(state), results[skip:], strict=False)):
            if old.shape is None:
                continue
            if new.shape is None or len(new.shape) != len(old.shape):
                state[position], settled = old.type_alone(), False
            elif any(m != n and m not in loose for m, n in zip(old.shape, new.shape, strict=True)):
                state[position], settled = _either(ctx.symbols, old, new), False
                loose |= set(state[position].shape or ()) - set(old.shape)
        if settled:
            return results
    state[:] = map(TensorInfo.type_alone, state)
    return walk(body, before + state + after)


def _depth(scope: Scope) -> int:
    return 0 if scope.parent is None else 1 + _depth(scope.parent)


def _loop(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    body, state = ctx.node.subgraphs[0], ctx.inputs[2:]
    # ONNX Runtime makes the counter a list of one where the body declares it so.
    is_scalar = not body.input_ports[0].info.type.tensor_type.shape.dim
    before = [TensorInfo(TensorProto.INT64, () if is_scalar else None), TensorInfo(TensorProto.BOOL)]
    results = _iterate(ctx, walk, body, before, state, [])
    count = ctx.symbols.fresh()
    return _final(ctx, state) + [_stacked(fact, 0, count) for fact in results[1 + len(state) :]]


def _final(ctx: NodeContext, state: list[TensorInfo]) -> list[TensorInfo]:
    """The state after the last iteration, where a size that changed on the way equals no size of the body."""
    first = 2 if ctx.node.op == "Loop" else 0
    return [_either(ctx.symbols, inside, initial) for inside, initial in zip(state, ctx.inputs[first:], strict=False)]


def _scan(ctx: NodeContext, walk: Walk) -> list[TensorInfo]:
    node, scanned = ctx.node, ctx.node.attribute("num_scan_inputs")
    state, rows = ctx.inputs[:-scanned], []
    count: Dim = ctx.symbols.fresh()
    for fact, axis in zip(ctx.inputs[-scanned:], node.attribute("scan_input_axes", [0] * scanned), strict=True):
        sizes = None if fact.shape is None else list(fact.shape)
        if sizes is not None:
            count = sizes.pop(axis)
        rows.append(TensorInfo(fact.dtype, None if sizes is None else tuple(sizes)))
    results = _iterate(ctx, walk, node.subgraphs[0], [], state, rows)[len(state) :]
    axes = node.attribute("scan_output_axes", [0] * len(results))
    return _final(ctx, state) + [_stacked(fact, axis, count) for fact, axis in zip(results, axes, strict=True)]


def _stacked(fact: TensorInfo, axis: int, count: Dim) -> TensorInfo:
    if fact.shape is None:
        return TensorInfo(fact.dtype)
    axis = normal_axis(axis, len(fact.shape) + 1)
    return TensorInfo(fact.dtype, (*fact.shape[:axis], count, *fact.shape[axis:]))
