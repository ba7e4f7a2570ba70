"""What kind of work each op does. A fact about ops that more than one module needs is stated here, and only here.

A set holds values of `Node.op`. A list that states what one algorithm can handle stays with that algorithm.
"""

from __future__ import annotations

import re


def _ops(*lines: str) -> frozenset[str]:
    return frozenset(name for line in lines for name in line.split())


UNARY = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid",
    "HardSwish Identity LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus",
    "Softsign Sqrt Swish Tan Tanh ThresholdedRelu",
)
"""Ops that map each value of their first input to one of the same type. Other inputs are only settings."""
POINTWISE = UNARY | _ops("Cast IsInf IsNaN")
"""The same, to a value of any type."""
ARITHMETIC = _ops("Add BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Pow Sub Sum")
ORDERINGS = _ops("Greater GreaterOrEqual Less LessOrEqual")
COMPARISONS = ORDERINGS | {"Equal"}
LOGICAL = _ops("And Or Xor")
BROADCASTING = ARITHMETIC | COMPARISONS | LOGICAL | {"Where"}
"""Ops that broadcast all their inputs against each other."""
ELEMENTWISE = POINTWISE | BROADCASTING | {"PRelu"}
"""Ops whose result at one position depends only on the inputs at that position."""
REDUCTIONS = _ops(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
RESHAPES = _ops("Flatten Reshape Squeeze Unsqueeze")
"""Ops that keep the values and their order, and change only the shape."""
SELECTIONS = RESHAPES | _ops("Expand Gather Identity Slice Split Tile Transpose")
"""Ops whose results hold only values of their first input."""
CHOICES = _ops("ArgMax ArgMin Hardmax NonMaxSuppression TopK")
DECISIONS = CHOICES | COMPARISONS
"""Ops that turn a small change in their scores into another result."""
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
"""Ops whose output is always random. Dropout is not listed, since it is random only in training mode."""
QUANTIZERS = _ops("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")

_QUANTIZED_WORDS = ("QLinear", "Integer", "Quantize", "QAttention", "QGemm", "QMoE", "NBits", "Bnb4")
_LAYERS = {
    **dict.fromkeys(["MatMul", "Gemm", "FullyConnected"], "matrix"),
    **dict.fromkeys(["Conv", "Convolution"], "conv"),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], "recurrent"),
    "Gather": "table",
    "Attention": "attention",
}
_LAYER_WORD = re.compile(f"({'|'.join(_LAYERS)})(?![a-z])")


def is_quantized(op_type: str) -> bool:
    """Return whether an op, of any domain, makes or reads quantized values."""
    return any(word in op_type for word in _QUANTIZED_WORDS)


def plain_layer(op_type: str) -> str | None:
    """Return the op with weights of which an op or a backend's kernel is a form: `Conv` for `QLinearConv`."""
    found = _LAYER_WORD.search(op_type)
    return found[0] if found else None


def layer_kind(op_type: str) -> str | None:
    """Return `matrix`, `conv`, `recurrent`, `table` or `attention` for any form of a layer, and otherwise None."""
    return _LAYERS.get(plain_layer(op_type) or "")
