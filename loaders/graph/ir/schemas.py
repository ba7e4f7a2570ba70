"""What the standard says of an op."""

from __future__ import annotations

import functools

from onnx import defs

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
"""Ops that always draw noise. Dropout does so in training mode."""

QUANTIZING_OPS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
