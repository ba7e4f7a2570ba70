"""Sequences that are made only to be taken apart."""

from __future__ import annotations

from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import MatchResult


@rule(op("SequenceAt", op("SequenceConstruct", name="items"), "=position"))
def pick_item(g: RuleContext, match: MatchResult) -> bool:
    """An item of a sequence that was just built."""
    return g.forward(match.get_op("items").inputs[g.scalar(match["position"])])


@rule(op("ConcatFromSequence", op("SequenceConstruct", name="items")))
def concat_items(g: RuleContext, match: MatchResult) -> bool:
    """The items of a sequence that was just built are joined by a plain Concat."""
    items = match.get_op("items").inputs
    return not g.node.attribute("new_axis") and g.become("Concat", *items, axis=g.node.attribute("axis"))


@rule(op("SequenceAt", op("SplitToSequence", "x", "=lengths", name="items"), "=position"))
def split_items(g: RuleContext, match: MatchResult) -> bool:
    """A SplitToSequence whose parts are only read by position becomes a Split."""
    items, x, given = match["items"], match["x"], g.value(match["lengths"])
    axis = match.get_op("items").attribute("axis", 0)
    lengths, size = given.tolist(), g.shape(x)[axis]
    if given.ndim == 0:
        if not isinstance(size, int) or lengths <= 0:
            return False
        lengths = [min(lengths, size - start) for start in range(0, size, lengths)]
    if (
        g.opset < 13
        or not match.get_op("items").attribute("keepdims", 1)  # which backends heed, though the standard does not
        or items.is_output
        or any(n.op != "SequenceAt" or n.scope is not items.scope for n in items.readers)
    ):
        return False
    taken = {range(len(lengths))[g.scalar(node.inputs[1])]: node.outputs[0] for node in items.readers}
    if len(taken) < len(items.readers):
        return False
    outputs = [taken.get(i) or edits.new_tensor(items.scope, f"{items.name}_{i}") for i in range(len(lengths))]
    return g.become("Split", x, g.constant(lengths), outputs=outputs, axis=axis)
