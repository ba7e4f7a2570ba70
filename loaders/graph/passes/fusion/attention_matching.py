"""Recognizing attention by what it computes: `Softmax(scale * Q K' + masks) V`, in any order and spelling."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis, NotKnownError, Shape
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes.simplify.context import RuleContext
from onnxchain.loaders.graph.passes.simplify.layout import permutation
from onnxchain.loaders.graph.passes.simplify.noops import uniform_value

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_ABSORBING: dict[int, float] = {TensorProto.FLOAT: -1e9, TensorProto.FLOAT16: -6e4}
"""Adding a score to a fill value at or below this gives the fill value, so a Where can become an Add."""


class NearMissError(Exception):
    """Something that looks like attention cannot be fused. The message says why."""


@dataclass(frozen=True)
class Mask:
    """A term of the scores: `tensor` itself, or `fill` wherever the boolean `tensor` equals `hides`."""

    tensor: Tensor
    factor: float = 1.0
    fill: float | None = None
    hides: bool = False


@dataclass
class Attention:
    """The operands of one attention. With heads, they have the shape [batch, heads, length, width]."""

    query: Tensor
    transposed_key: Tensor
    value: Tensor
    scale: float = 1.0
    masks: list[Mask] = field(default_factory=list)
    floor: float | None = None
    """A lower bound on the masked scores, which some models apply so that two masks do not add up to infinity."""
    zeroes_nan: bool = False
    """Whether a row in which everything is masked gives zeros."""


def softmax_before(ctx: RuleContext, weights: Tensor) -> tuple[Node, list[Tensor], bool] | None:
    """Return the Softmax that makes some weights, the tensors on the way, and whether NaN is replaced by zero."""
    path = [weights]
    zeroes_nan = False
    while (node := path[-1].producer) is not None and node.op != "Softmax":
        test = node.inputs[0].made_by("IsNaN") if node.op == "Where" else None
        if test and test.inputs[0] is node.inputs[2] and uniform_value(ctx.analysis, node.inputs[1]) == 0:
            path.append(node.inputs[2])
            zeroes_nan = True
        elif node.op == "Cast" and ctx.info(node.inputs[0]).dtype in _FLOATS:
            path.append(node.inputs[0])
        else:
            return None
    return None if node is None else (node, path, zeroes_nan)


def match_attention(ctx: RuleContext, softmax: Node, path: list[Tensor], zeroes_nan: bool) -> Attention:
    """Return the attention that ends in the root, a MatMul, or raise `NearMissError`."""
    if any(t.is_output or len([r for r in t.readers if r.op != "IsNaN"]) > 1 for t in path):
        raise NearMissError("its attention weights are used elsewhere too")
    if ctx.info(ctx.result).dtype not in _FLOATS:
        raise NearMissError("it is neither float32 nor float16")
    try:
        rank = len(ctx.shape(softmax.inputs[0]))
        if softmax.attribute("axis", -1 if ctx.opset >= 13 else 1) not in (-1, rank - 1):
            raise NearMissError("its Softmax does not run over the last axis")
        start = Attention(ctx.result, ctx.result, ctx.node.inputs[1], zeroes_nan=zeroes_nan)
        found = _scores(ctx, softmax.inputs[0], start)
        _require_plain_shapes(ctx, found)
    except NotKnownError:
        raise NearMissError("the shapes of its operands are not known") from None
    return found


def _scores(ctx: RuleContext, scores: Tensor, found: Attention) -> Attention:
    """Follow the scores back to the product of query and key, and collect the scale and the masks on the way."""
    while (node := scores.producer) is not None:
        if len([reader for reader in scores.readers if reader.op != "Shape"]) > 1 or scores.is_output:
            raise NearMissError("its scores are used elsewhere too")
        if node.op == "MatMul":
            (found.query, a), (found.transposed_key, b) = (unscaled(ctx, tensor) for tensor in node.inputs)
            found.scale *= a * b
            return found
        position = max(range(len(node.inputs)), key=lambda i: _leads_to_product(node.inputs[i], node))
        scores = node.inputs[position]
        other = node.inputs[-1 if position < len(node.inputs) - 1 else -2 if position else 0]
        if (factor := _factor(ctx, node, scores)) is not None:
            found.scale *= factor
        elif node.op == "Add":
            found.masks.append(Mask(other, found.scale))
        elif node.op == "Where" and position:
            found.masks.append(Mask(node.inputs[0], found.scale, _fill(ctx, node, other), hides=position == 2))
        elif node.op == "Max" and not found.masks and found.scale == 1:
            found.floor = _fill(ctx, node, other)
        elif node.op != "Cast":
            raise NearMissError(f"its scores go through a {node.op_type}")
    raise NearMissError("its scores are no product of a query and a key")


def _leads_to_product(tensor: Tensor, reader: Node, depth: int = 8) -> int:
    """Return 0 if no MatMul lies a few nodes before a tensor, and otherwise more the nearer one is."""
    node = tensor.producer
    if node is None or not depth or node.op in ("Shape", "Unsqueeze", "Expand") or node.scope is not reader.scope:
        return 0
    if node.op == "MatMul":
        return depth
    return max((_leads_to_product(source, node, depth - 1) for source in node.inputs), default=0)


def _fill(ctx: RuleContext, node: Node, tensor: Tensor) -> float:
    fill = uniform_value(ctx.analysis, tensor)
    if fill is None or not float(fill) <= _ABSORBING.get(ctx.info(tensor).dtype, -1e9):  # type: ignore[arg-type]
        what = "a tensor" if fill is None else fill
        raise NearMissError(f"a {node.op_type} masks with {what}, which is not low enough to be added")
    return float(fill)  # type: ignore[arg-type]


def _factor(ctx: RuleContext, node: Node, operand: Tensor) -> float | None:
    """Return the positive constant by which a node scales one of its inputs, or None."""
    if node.op != "Mul" and (node.op != "Div" or operand is not node.inputs[0]):
        return None
    other = node.inputs[1 if operand is node.inputs[0] else 0]
    if (value := ctx.info(other).scalar) is None or len(ctx.shape(other)) > len(ctx.shape(operand)):
        return None
    number = float(value)
    return (number if node.op == "Mul" else 1 / number) if number > 0 else None


def unscaled(ctx: RuleContext, tensor: Tensor) -> tuple[Tensor, float]:
    """Return the tensor that another is a constant multiple of, and the factor."""
    for operand in tensor.producer.inputs if tensor.producer else ():
        if tensor.producer and (factor := _factor(ctx, tensor.producer, operand)) is not None:
            source, earlier = unscaled(ctx, operand)
            return source, factor * earlier
    return tensor, 1.0


def _require_plain_shapes(ctx: RuleContext, found: Attention) -> None:
    operands = found.query, found.transposed_key, found.value
    q, k, v = map(ctx.shape, operands)
    if any(ctx.info(tensor).constant for tensor in operands):
        raise NearMissError("one of its operands is a constant")
    if not len(q) == len(k) == len(v) in (3, 4) or any(len(ctx.shape(mask.tensor)) > len(q) for mask in found.masks):
        raise NearMissError("its operands do not all have 3 axes, or all 4")
    if len({ctx.info(tensor).dtype for tensor in operands}) > 1:
        raise NearMissError("its operands differ in type")
    if not all(isinstance(size, int) for size in (*q[1:-2], q[-1], v[-1], *k[1:-2], *v[1:-2])):
        raise NearMissError("its number of heads or their width is not fixed")
    has_heads = k[1:-2] == v[1:-2] and k[1:-2] in (q[1:-2], (1,))
    if not has_heads or len({q[0] == 1, k[0] == 1, v[0] == 1}) > 1:
        raise NearMissError("its operands are broadcast against each other")
    scores: Shape = (*q[:-1], k[-1])
    for mask in found.masks:
        sizes = zip(scores[::-1], ctx.shape(mask.tensor)[::-1], strict=False)
        if any(own == 1 and isinstance(n, int) and n > 1 for own, n in sizes):
            raise NearMissError("its mask is larger than its scores")


def untransposed(ctx: RuleContext, tensor: Tensor) -> Tensor | None:
    """Return the tensor whose last two axes were swapped to give this one, if the graph has it."""
    shape = ctx.shape(tensor)
    rank = len(shape)
    if (node := tensor.made_by("Transpose")) and permutation(ctx, node) == [*range(rank - 2), rank - 1, rank - 2]:
        return node.inputs[0]
    # PyTorch's dynamo exporter joins batch and heads, transposes, and parts them again.
    last = tensor.made_by("Reshape")
    middle = last and last.inputs[0].made_by("Transpose")
    first = middle and middle.inputs[0].made_by("Reshape")
    if first is None or middle is None or permutation(ctx, middle) != [0, 2, 1]:
        return None
    before = ctx.shape(first.inputs[0])
    is_swap = before == (*shape[:-2], shape[-1], shape[-2]) and ctx.shape(first.outputs[0])[1:] == before[-2:]
    return first.inputs[0] if is_swap else None


def ungrouped(analysis: Analysis, tensor: Tensor) -> Tensor:
    """Return the keys or values from before their heads were repeated for grouped queries."""
    chain = [tensor]
    for op in "Reshape", "Expand", "Unsqueeze":
        if (node := chain[-1].made_by(op)) is None:
            return tensor
        chain.append(node.inputs[0])
    result, expanded, unsqueezed, source = (analysis[each].shape or () for each in chain)
    if (len(result), len(expanded), len(source)) != (4, 5, 4) or unsqueezed != (*source[:2], 1, *source[2:]):
        return tensor
    is_repeat = (expanded[1] * expanded[2], expanded[4]) == (result[1], result[3]) and expanded[1] == source[1]
    keeps_sizes = all((a == 1) == (b == 1) for a, b in zip(source, expanded[:2] + expanded[3:], strict=True))
    is_aligned = any(size in (source[i], expanded[j]) for size, i, j in ((result[0], 0, 0), (result[2], 2, 3)))
    return chain[-1] if is_repeat and keeps_sizes and is_aligned else tensor
