"""Common subexpression elimination, and deduplication of initializers."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, Analysis
from onnxchain.loaders.graph.ir import Scope, Tensor, edits, op_traits
from onnxchain.loaders.graph.passes.simplify.context import RuleContext, constant_key
from onnxchain.loaders.graph.passes.simplify.rule import op, rule
from onnxchain.loaders.graph.rewriter import COMMUTATIVE, MatchResult

SHARE_WEIGHTS = "share_weights"


@rule(op("*"))
def share_results(ctx: RuleContext, match: MatchResult) -> bool:
    """Replace a node with an identical earlier node (common subexpression elimination).

    Random and custom ops are skipped, since their results may differ from call to call.
    """
    node = ctx.node
    if node.domain or node.subgraphs or node.op in op_traits.RANDOM or node.op == "Dropout" or not ctx.result:
        return False
    if node.schema is None:
        return False
    # With more than two inputs the order changes the rounding, and in Max and Min it may matter for a NaN.
    may_swap = node.op in COMMUTATIVE and node.op not in ("Max", "Min") and len(node.inputs) == 2 and ctx.opset >= 7
    inputs = frozenset(node.inputs) if may_swap else tuple(node.inputs)
    attributes = frozenset(attribute.SerializeToString() for attribute in node.proto.attribute)
    key = (node.op, inputs, attributes, tuple(map(bool, node.outputs)))
    earlier = ctx.earlier(key)
    if earlier is not None and earlier.producer is not None and earlier.producer.outputs[0] is earlier:
        return ctx.forward(*earlier.producer.outputs)
    ctx.remember(key, ctx.result)
    return False


def share_small_weights(ctx: RuleContext, scope: Scope) -> int:
    """Deduplicate a scope's small initializers, so that equal nodes have equal inputs. Returns how many were merged."""
    small = [t for t in scope.stored if ctx.info(t).value is not None and ctx.info(t).constant]
    return sum(_merge(tensor, ctx.share(tensor)) for tensor in small)


def share_large_weights(analysis: Analysis, scope: Scope) -> int:
    """Deduplicate a scope's large initializers, and return how many were merged.

    An initializer is read in full only if another one has the same type, shape and first bytes.
    """
    by_prefix: dict[Hashable, list[Tensor]] = {}
    for tensor in scope.stored:
        info = analysis[tensor]
        if info.constant and (info.nbytes or 0) > SMALL_CONSTANT_BYTES and tensor.is_used:
            key = (info.dtype, info.shape, _digest(analysis, tensor, SMALL_CONSTANT_BYTES))
            by_prefix.setdefault(key, []).append(tensor)
    count = 0
    for group in (group for group in by_prefix.values() if len(group) > 1):
        first: dict[Hashable, Tensor] = {}
        count += sum(_merge(tensor, first.setdefault(_digest(analysis, tensor), tensor)) for tensor in group)
    return count


def _merge(tensor: Tensor, first: Tensor) -> bool:
    if first is tensor or tensor.is_output:
        return False
    edits.redirect(tensor, first)
    return True


def _digest(analysis: Analysis, tensor: Tensor, max_bytes: int | None = None) -> Hashable:
    assert tensor.initializer is not None
    weight = analysis.index.weights.find(tensor.initializer)
    if weight is None:
        return constant_key(analysis.value(tensor))
    span, digest = weight.span, hashlib.sha256()
    for chunk in span.slice(0, min(span.length, max_bytes or span.length)).chunks():
        digest.update(chunk)
    return digest.digest()
