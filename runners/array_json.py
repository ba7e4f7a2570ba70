"""Encode feeds and outputs as JSON plus plain numpy arrays, to store them or send them to another process.

An isolated backend imports this module in an environment that may have numpy and nothing else.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxchain.errors import InputError


def pack(value: Any, arrays: dict[str, Any], hint: str = "") -> Any:
    """Return a JSON-serializable form of `value`, and add its numeric arrays to `arrays` in types that numpy can save.

    `hint` names the value in error messages and in the keys of `arrays`.
    """
    if isinstance(value, np.ndarray | np.generic):
        return _pack_array(np.asarray(value), arrays, hint)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping):
        return {"map": [[pack(key, arrays), pack(item, arrays, str(key))] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(item, arrays, hint) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if hasattr(value, "__array__"):
        return _pack_array(np.asarray(value), arrays, hint)
    raise InputError(f"{hint or 'a value'} is a {type(value).__name__}, not an array, list, mapping or scalar.")


def unpack(packed: Any, arrays: Mapping[str, Any]) -> Any:
    """Restore a value from the result of `pack` and the arrays that `pack` collected."""
    if isinstance(packed, list):
        return [unpack(item, arrays) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "map" in packed:
        return {unpack(key, arrays): unpack(item, arrays) for key, item in packed["map"]}
    if "tuple" in packed:
        return tuple(unpack(packed["tuple"], arrays))
    if "bytes" in packed:
        return bytes.fromhex(packed["bytes"])
    if "strings" in packed:
        return np.array(unpack(packed["strings"], arrays), object).reshape(packed["shape"])
    array = arrays[packed["array"]]
    if "type" not in packed:
        return array
    import ml_dtypes

    return array.view(getattr(ml_dtypes, packed["type"]))


def _pack_array(array: Any, arrays: dict[str, Any], hint: str) -> dict[str, Any]:
    if array.dtype.kind in "OUS":
        return {"strings": pack(array.ravel().tolist(), arrays, hint), "shape": list(array.shape)}
    key = f"{len(arrays)}_{''.join(c if c.isascii() and c.isalnum() else '_' for c in hint[:64])}"
    if array.dtype.isbuiltin == 2:  # a type that numpy lacks, such as bfloat16
        arrays[key] = array.view(f"u{array.itemsize}")
        return {"array": key, "type": array.dtype.name}
    arrays[key] = array
    return {"array": key}
