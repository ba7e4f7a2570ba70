"""Comparison and merging of partly unknown shapes.

A shape of None has an unknown rank. A dimension is unknown if it is None, a negative number or a name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from onnxchain.errors import InputError

_Dim: TypeAlias = int | str | None


def merge_shapes(shape1: Sequence[_Dim] | None, shape2: Sequence[_Dim] | None) -> list[_Dim] | None:
    """Merge two shapes of the same tensor. For each axis, prefer a number to a name, and a name to None.

    Raises `InputError` if the shapes contradict each other.
    """
    if shape1 is None or shape2 is None:
        known = shape2 if shape1 is None else shape1
        return None if known is None else list(known)
    if not are_shapes_compatible(shape1, shape2):
        raise InputError(f"the shapes {list(shape1)} and {list(shape2)} contradict each other.")
    return [max(pair, key=_specificity) for pair in zip(shape1, shape2, strict=True)]


def are_shapes_compatible(src: Sequence[_Dim] | None, dest: Sequence[_Dim] | None) -> bool:
    """Whether one tensor could have both shapes."""
    if src is None or dest is None:
        return True
    sizes = ((a, b) for a, b in zip(src, dest, strict=True) if _is_size(a) and _is_size(b))
    return len(src) == len(dest) and all(a == b for a, b in sizes)


def are_shapes_equal(src: Sequence[_Dim] | None, dest: Sequence[_Dim] | None) -> bool:
    """Whether two shapes are identical. None and -1 count as equal, and a name equals only itself."""
    if src is None or dest is None:
        return src is dest
    return [dim if _specificity(dim) else None for dim in src] == [dim if _specificity(dim) else None for dim in dest]


def _is_size(dim: _Dim) -> bool:
    return dim is not None and not isinstance(dim, str) and dim >= 0


def _specificity(dim: _Dim) -> int:
    return 2 if _is_size(dim) else int(isinstance(dim, str) and dim != "")
