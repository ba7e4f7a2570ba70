"""Rules that remove sequences which are built only to be taken apart again."""

from __future__ import annotations

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult


@rule(op("SequenceAt", op("SequenceConstruct", name="items"), "=position"))
def pick_item(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a SequenceAt of a SequenceConstruct, at a constant position, with the tensor at that position."""
    return ctx.forward(match.get_op("items").inputs[ctx.scalar(match["position"])])


@rule(op("ConcatFromSequence", op("SequenceConstruct", name="items")))
def concat_items(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a ConcatFromSequence of a SequenceConstruct with a Concat."""
    items = match.get_op("items").inputs
    return not ctx.node.attribute("new_axis") and ctx.replace_with("Concat", *items, axis=ctx.node.attribute("axis"))


@rule(op("SplitToSequence", "x", "=length"))
def drop_unbind_length(ctx: RuleContext, match: MatchResult) -> bool:
    """Leave out the length of 1 in PyTorch's `unbind`. With it, backends drop the axis but ONNX's checker keeps it."""
    is_unbind = not ctx.node.attribute("keepdims", 1) and ctx.value(match["length"]).tolist() == 1
    return is_unbind and ctx.replace_with("SplitToSequence", match["x"], like=ctx.node)


@rule(op("SequenceAt", op("SplitToSequence", "x", "=lengths", name="items"), "=position"))
def split_items(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a SplitToSequence that is read only by SequenceAt nodes at constant positions with a Split."""
    items, x, given = match["items"], match["x"], ctx.value(match["lengths"])
    axis = match.get_op("items").attribute("axis", 0)
    lengths, size = given.tolist(), ctx.shape(x)[axis]
    if given.ndim == 0:
        if not isinstance(size, int) or lengths <= 0:
            return False
        lengths = [min(lengths, size - start) for start in range(0, size, lengths)]
    # Backends apply `keepdims` here, although the standard does not.
    keeps_axis = match.get_op("items").attribute("keepdims", 1)
    is_only_indexed = all(node.op == "SequenceAt" and node.scope is items.scope for node in items.readers)
    if ctx.opset < 13 or not keeps_axis or items.is_output or not is_only_indexed:
        return False
    taken = {range(len(lengths))[ctx.scalar(node.inputs[1])]: node.outputs[0] for node in items.readers}
    if len(taken) < len(items.readers):
        return False
    outputs = [taken.get(i) or edits.new_tensor(items.scope, f"{items.name}_{i}") for i in range(len(lengths))]
    return ctx.replace_with("Split", x, ctx.constant(lengths), outputs=outputs, axis=axis)
