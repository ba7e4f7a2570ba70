"""The rules of `Fuse`, which run together with those of `Simplify`."""

from __future__ import annotations

from collections import Counter

from onnx import defs

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis, Assumptions
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits, find_schema
from onnxchain.loaders.graph.passes.fusion.attention import replace_attention
from onnxchain.loaders.graph.passes.fusion.attention_matching import NearMissError, match_attention, softmax_before
from onnxchain.loaders.graph.passes.fusion.cached_attention import (
    GROUPED_ATTENTION,
    drop_reshapes_after_attention,
    fuse_cached_attention,
)
from onnxchain.loaders.graph.passes.fusion.residual_norms import fuse_residual_norms
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.opset_change import lost_kernel, raise_opset
from onnxchain.loaders.graph.passes.simplify import transformer_ops
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.passes.simplify.simplifier import simplify_model
from onnxchain.loaders.graph.rewriter import MatchResult
from onnxchain.loaders.graph.target import Target

_KINDS = {
    "attention": ("Attention", "MultiHeadAttention", "GroupQueryAttention"),
    "RMS norm": ("RMSNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "rotary embedding": ("RotaryEmbedding",),
    "GELU": ("Gelu", "FastGelu"),
    "layer norm": ("LayerNormalization", "SkipLayerNormalization"),
}


_LAYER_NORM_OPSET = 17


def fuse_layers(graph: Graph, target: Target, longest: int | None) -> None:
    """Fuse what a target has ops for, at the opset that they need. Add notes on what fused and what nearly did.

    With `longest`, a decoder's cache moves into its attention, which then takes so many tokens and no left padding.
    """
    opset = max([_LAYER_NORM_OPSET, *map(_first_opset, target.fused_ops)])
    if graph.opsets.get("", 0) >= opset:
        _fuse(graph, target, longest)
        return
    if loss := lost_kernel(graph, opset):
        graph.warn(f"only simplified the model, since the fused ops need opset {opset}, and {loss}")
        simplify_model(graph)
        return
    raised = graph.copy()
    raise_opset(raised, opset, "which the fused ops need")
    notes, raised.notes = raised.notes, []
    if _fuse(raised, target, longest):
        graph.adopt(raised.skeleton())
        graph.notes += notes
    else:
        simplify_model(graph)
    graph.notes[:] = dict.fromkeys([*graph.notes, *raised.notes])


def _fuse(graph: Graph, target: Target, longest: int | None) -> bool:
    """Return whether anything has fused."""
    ops = target.fused_ops
    for_runtime = "com.microsoft::MultiHeadAttention" in ops
    before = Counter(node.op_type for node in graph.nodes())
    misses: dict[str, str] = {}

    @rule(op("MatMul", "weights", "value"))
    def fuse_attention(ctx: RuleContext, match: MatchResult) -> bool:
        if (start := softmax_before(ctx, match["weights"])) is None:
            return False
        try:
            found = match_attention(ctx, *start)
        except NearMissError as error:
            misses[start[0].outputs[0].name] = str(error)
            return False
        return replace_attention(ctx, found, for_runtime)

    simplify_model(graph)  # so that shapes and scales are constants, whichever exporter made them
    _state_head_counts(graph)
    rules = {
        "Attention": fuse_attention,
        "com.microsoft::MultiHeadAttention": fuse_attention,
        "com.microsoft::Gelu": _gelu,
        "SimplifiedLayerNormalization": _rms_norm,
        "com.microsoft::RotaryEmbedding": _rotary_embedding,
    }
    simplify_model(graph, extra=[*dict.fromkeys(each for name, each in rules.items() if name in ops)])
    rotations = sum(node.op_type == "RotaryEmbedding" for node in graph.nodes())
    if longest and GROUPED_ATTENTION in ops and fuse_cached_attention(graph, longest):
        simplify_model(graph)
        drop_reshapes_after_attention(graph)
        fuse_residual_norms(graph, ops)
    after = Counter(node.op_type for node in graph.nodes())
    gained = (after | Counter(RotaryEmbedding=rotations)) - before
    counts = [f"{kind} {count}" for kind, ops in _KINDS.items() if (count := sum(gained[name] for name in ops))]
    graph.notes[:] = [*dict.fromkeys(graph.notes), f"fused {', '.join(counts)}" if counts else "found nothing to fuse"]
    by_reason: dict[str, list[str]] = {}
    if not (for_runtime or "Attention" in ops):
        graph.notes.append(f"left any attention as it is, since {target.name} takes no op for it")
        return bool(counts)
    for node in (node for node in graph.nodes() if node.op == "Softmax" and not node.outputs[0].is_output):
        reader = next(iter(node.outputs[0].readers), None)
        reason = misses.get(node.outputs[0].name, f"its weights go to {reader and reader.op_type}, and not to a MatMul")
        by_reason.setdefault(reason, []).append(node.name or node.outputs[0].name)
    for reason, names in list(by_reason.items())[:6]:
        graph.notes.append(f"did not fuse the attention at {listed(names, 2)}: {reason}")
    return bool(counts)


def _first_opset(op: str) -> int:
    """Return the opset that brought an op to the standard, or 0 for one of ONNX Runtime's."""
    return next((opset for opset in range(1, defs.onnx_opset_version() + 1) if find_schema(op, opset)), 0)


def _state_head_counts(graph: Graph) -> None:
    """Replace the -1 of a Reshape to four axes by its number, where the model's names of dimensions tell that.

    If inputs were fed that belie those names, the Reshape would fail. So this cannot give a wrong result in silence.
    """
    reshapes = [node for node in graph.nodes() if node.op == "Reshape"]
    analyses = [Analysis(graph.index, Assumptions(names_are_sizes=trusts)) for trusts in (False, True)]
    for node in reshapes:
        certain, named = (analysis[node.outputs[0]].shape or () for analysis in analyses)
        sizes = analyses[0][node.inputs[1]].elements or []
        if len(certain) == len(named) == 4 and -1 in sizes:
            axis = sizes.index(-1)
            if isinstance(size := named[axis], int) and size and certain[axis] != size:
                new = NodeBuilder(node.scope, node.outputs[0].name)
                before = new.op("Slice", node.inputs[1], starts=[0], ends=[axis])
                after = new.op("Slice", node.inputs[1], starts=[axis + 1], ends=[4])
                edits.set_input(node, 1, new.joined(before, size, after))


@rule(transformer_ops.GELUS)
def _gelu(ctx: RuleContext, match: MatchResult) -> bool:
    kind = transformer_ops.gelu_approximation(ctx, match)
    return bool(kind) and ctx.replace_with("com.microsoft::" + ("FastGelu" if kind == "tanh" else "Gelu"), match["x"])


@rule(transformer_ops.RMS_NORMS)
def _rms_norm(ctx: RuleContext, match: MatchResult) -> bool:
    epsilon = transformer_ops.rms_epsilon(ctx, match)
    return epsilon is not None and ctx.replace_with(
        "SimplifiedLayerNormalization", match["x"], match["scale"], axis=-1, epsilon=epsilon, stash_type=1
    )


@rule(transformer_ops.ROTARY)
def _rotary_embedding(ctx: RuleContext, match: MatchResult) -> bool:
    """ONNX Runtime's op looks its angles up by position, so each token gets a row of its own in the tables."""
    if (found := transformer_ops.rotation(ctx, match)) is None:
        return False
    sizes = ctx.emit("Slice", ctx.emit("Shape", found.cos), starts=[0], ends=[2])
    count = ctx.emit("ReduceProd", sizes, keepdims=0)
    positions = ctx.emit("Reshape", ctx.emit("Range", ctx.constant(0), count, ctx.constant(1)), sizes)
    tables = (ctx.emit("Flatten", table, axis=2) for table in (found.cos, found.sin))
    return ctx.replace_with("com.microsoft::RotaryEmbedding", found.x, positions, *tables)
