"""Looking up op schemas, and the sets of random and quantization ops."""

from __future__ import annotations

import functools

from onnx import defs

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
"""Ops whose output is always random. Dropout is not listed, since it is random only in training mode."""

QUANTIZING_OPS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
_QUANTIZED_WORDS = ("QLinear", "Integer", "Quantize", "QAttention", "QGemm", "QMoE", "NBits", "Bnb4")


def is_quantized_op(op_type: str) -> bool:
    """Return whether an op, of any domain, makes or reads quantized values."""
    return any(word in op_type for word in _QUANTIZED_WORDS)


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> defs.OpSchema | None:
    """Return the schema of an op at an opset version, or None if onnx has none."""
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
