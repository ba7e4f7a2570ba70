"""Looking up op schemas."""

from __future__ import annotations

import functools

from onnx import defs


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> defs.OpSchema | None:
    """Return the schema of an op at an opset version, or None if onnx has none."""
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
