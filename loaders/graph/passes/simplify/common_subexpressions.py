"""What is computed or stored twice."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import RANDOM_OPS, Scope, Tensor, edits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext, constant_key
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import COMMUTATIVE, MatchResult
from onnxchain.loaders.graph.weights import Span

SHARE_WEIGHTS = "share_weights"


@rule(op("*"))
def share_results(g: RuleContext, match: MatchResult) -> bool:
    """A node that does what an earlier one does. Random and custom ops may differ from call to call."""
    node = g.node
    if node.domain or node.subgraphs or node.op in RANDOM_OPS or node.op == "Dropout" or not g.result:
        return False
    if node.schema is None:
        return False
    # With more than two inputs the order changes the rounding, and Max and Min may care where a NaN is.
    swaps = node.op in COMMUTATIVE and len(node.inputs) == 2 and node.op not in ("Max", "Min") and g.opset >= 7
    attributes = frozenset(attribute.SerializeToString() for attribute in node.proto.attribute)
    key = (node.op, frozenset(node.inputs) if swaps else tuple(node.inputs), attributes, tuple(map(bool, node.outputs)))
    twin = g.earlier(key)
    if twin is not None and twin.producer is not None and twin.producer.outputs[0] is twin:
        return g.forward(*twin.producer.outputs)
    g.remember(key, g.result)
    return False


def share_small_weights(g: RuleContext, scope: Scope) -> int:
    """Make readers of equal small constants read one, so that equal nodes look equal. Returns how many go."""
    small = [t for t in scope.stored if g.info(t).value is not None and g.info(t).constant]
    return sum(_merge(tensor, g.share(tensor)) for tensor in small)


def share_large_weights(analysis: Analysis, scope: Scope) -> int:
    """The same for large ones. Only those that start alike are read whole."""
    alike: dict[Hashable, list[Tensor]] = {}
    for tensor in scope.stored:
        fact = analysis[tensor]
        if fact.constant and (fact.nbytes or 0) > SMALL_CONSTANT_BYTES and tensor.is_used:
            alike.setdefault((fact.dtype, fact.shape, _digest(analysis, tensor, SMALL_CONSTANT_BYTES)), []).append(
                tensor
            )
    count = 0
    for group in (group for group in alike.values() if len(group) > 1):
        first: dict[Hashable, Tensor] = {}
        count += sum(_merge(tensor, first.setdefault(_digest(analysis, tensor), tensor)) for tensor in group)
    return count


def _merge(tensor: Tensor, first: Tensor) -> bool:
    if first is tensor or tensor.is_output:
        return False
    edits.redirect(tensor, first)
    return True


def _digest(analysis: Analysis, tensor: Tensor, most: int | None = None) -> Hashable:
    assert tensor.initializer is not None
    weight = analysis.index.weights.find(tensor.initializer)
    if weight is None:
        return constant_key(analysis.value(tensor))
    span, digest = weight.span, hashlib.sha256()
    for chunk in Span(span.file, span.offset, min(span.length, most or span.length)).chunks():
        digest.update(chunk)
    return digest.digest()
