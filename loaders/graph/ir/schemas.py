"""What the standard says of an op."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from onnx import defs

from onnxchain.loaders.graph.ir.core import Node

RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
"""Ops that always draw noise. Dropout does so in training mode."""

QUANTIZING_OPS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})


def schema_of(node: Node, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    """The definition that the model's opset gives a node, or None for a custom op."""
    return find_schema(node.op_type, opsets.get(node.domain, 0), node.domain)


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
