"""Compare the reference's and the candidate's values for one output in one run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.columns import worst_column
from onnxchain.comparators.metrics.distance import Distance, distance, error_histogram
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array

_Place = Callable[[int], list[int]]
"""Converts a flat index into the compared values to an index into the original tensor."""


def with_histogram(result: OutputResult, reference: Any, candidate: Any, keep: Array | None) -> OutputResult:
    """Return `result` with a histogram of its errors, if it compared two float tensors of the same shape."""
    pair = reference, candidate
    if result.tolerance is None or not all(isinstance(a, np.ndarray) and dtypes.is_float(a.dtype) for a in pair):
        return result
    a, b = (as_native(array if keep is None else array[keep]).ravel() for array in pair)
    return replace(result, histogram=error_histogram(a, b))


def compare_values(
    reference: Any,
    candidate: Any,
    tolerance: Tolerance,
    keep: Array | None = None,
    *,
    typical: float = 0.0,
    columns: bool = True,
) -> OutputResult:
    """Compare two tensors, sequences or maps.

    `keep` selects the positions to compare on a tensor's leading axes. `typical` is the size of the output's values on
    other feeds, for an output so small that it may be near zero by chance. Without `columns`, only rows are judged.
    """
    if (table := as_table(reference)) is not None and (other := as_table(candidate, list(reference[0]))) is not None:
        return _compare_arrays(table, other, tolerance, None, typical, columns=False)
    kind, other_kind = _container(reference), _container(candidate)
    if kind != other_kind:
        return _mismatch(f"it is {other_kind}, not {kind}")
    if reference is None:
        return OutputResult(verdict=Verdict.PASS)
    if isinstance(reference, Mapping):
        if unshared := set(reference).symmetric_difference(candidate):
            return _mismatch(f"only one side has the key {min(unshared)!r}")
        return _by_item(((key, reference[key], candidate[key]) for key in reference), tolerance)
    if isinstance(reference, list | tuple):
        if len(reference) != len(candidate):
            return _mismatch(f"it has {len(candidate)} items, not {len(reference)}")
        return _by_item(zip(range(len(reference)), reference, candidate, strict=True), tolerance)
    return _compare_arrays(np.asarray(reference), np.asarray(candidate), tolerance, keep, typical, columns)


def as_table(value: Any, keys: list[Any] | None = None) -> Array | None:
    """Return a sequence of maps from the same keys to floats, as ZipMap gives it, as a matrix. Otherwise None."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return None
    keys = keys or list(value[0])
    if not all(isinstance(row, dict) and row.keys() == set(keys) for row in value):
        return None
    table = np.array([[row[key] for key in keys] for row in value])
    return table if table.dtype.kind == "f" and table.ndim == 2 else None


def _mismatch(reason: str, tolerance: Tolerance | None = None) -> OutputResult:
    return OutputResult(verdict=Verdict.MISMATCH, reason=reason, tolerance=tolerance)


def _container(value: Any) -> str:
    if value is None:
        return "an empty optional"
    return "a map" if isinstance(value, Mapping) else "a sequence" if isinstance(value, list | tuple) else "a tensor"


def _by_item(items: Iterable[tuple[Any, Any, Any]], tolerance: Tolerance) -> OutputResult:
    results = ((key, compare_values(a, b, tolerance)) for key, a, b in items)
    return merge(replace(r, reason=f"item {key!r}: {r.reason}") if r.reason else r for key, r in results)


def kind_of(dtype: np.dtype[Any]) -> str:
    """Return `float`, `integer`, `bool`, `complex` or `string`."""
    if dtypes.is_float(dtype) or dtypes.is_integer(dtype):
        return "float" if dtypes.is_float(dtype) else "integer"
    return {"b": "bool", "c": "complex"}.get(dtype.kind, "string")


def _compare_arrays(
    reference: Array, candidate: Array, tolerance: Tolerance, keep: Array | None, typical: float, columns: bool
) -> OutputResult:
    kind, shape = kind_of(reference.dtype), reference.shape
    if kind != kind_of(candidate.dtype):
        return _mismatch(f"its type is {candidate.dtype.name}, not {reference.dtype.name}")
    if shape != candidate.shape:
        return _mismatch(f"its shape is {list(candidate.shape)}, not {list(shape)}")
    differs_in_type = kind != "string" and reference.dtype != candidate.dtype
    warnings = (f"its type is {candidate.dtype.name}, not {reference.dtype.name}",) if differs_in_type else ()

    def place(flat: int) -> list[int]:
        if keep is not None:
            block = math.prod(shape[keep.ndim :])
            flat = int(np.flatnonzero(keep)[flat // block]) * block + flat % block
        return [int(index) for index in np.unravel_index(flat, shape)]

    width = shape[-1] if shape and (keep is None or keep.ndim < len(shape)) else None
    a, b = (as_native(array if keep is None else array[keep]).ravel() for array in (reference, candidate))
    if not a.size:
        result = OutputResult(verdict=Verdict.PASS)
    elif kind == "float":
        result = _compare_floats(a, b, width or a.size, tolerance, place, typical)
        if columns and result.rel_l2:
            kept = shape if keep is None else (-1, shape[-1] if width else 1)
            result = merge([result, compare_columns(a.reshape(kept), b.reshape(kept), tolerance)])
    elif kind == "complex":
        a, b = (array.astype(np.complex128).view(np.float64) for array in (a, b))
        result = _compare_floats(a, b, 2 * width if width else a.size, tolerance, lambda flat: place(flat // 2))
    else:
        result = _compare_exactly(a, b, place)
    return replace(result, warnings=warnings + result.warnings)


def as_native(array: Array) -> Array:
    """Convert an array to a type that NumPy can compare and compute with directly."""
    if kind_of(array.dtype) == "string":
        texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in array.flat]
        return np.array(texts, object)
    if dtypes.is_float(array.dtype) and array.dtype.itemsize < 4:
        return array.astype(np.float32)
    return array.astype(np.int8) if array.dtype.isbuiltin == 2 else array


def _compare_exactly(a: Array, b: Array, place: _Place) -> OutputResult:
    wrong = np.flatnonzero(a != b)
    is_number = a.dtype.kind in "iu"
    if not wrong.size:
        return OutputResult(verdict=Verdict.PASS, max_abs=0.0 if is_number else None, differing=0.0)
    gap = float(max(np.abs(a[wrong].astype(np.float64) - b[wrong]).max(), 1)) if is_number else None
    return replace(
        _mismatch(_describe_wrong_values(wrong, a, b, place, "differ")), max_abs=gap, differing=wrong.size / a.size
    )


def _describe_wrong_values(wrong: Array, a: Array, b: Array, place: _Place, fault: str) -> str:
    """Describe how many values are wrong, and show the first of them."""
    first = int(wrong[0])
    got, wanted = (f"{value!r}" if isinstance(value, str) else f"{value!s}" for value in (b[first], a[first]))
    return f"{wrong.size:,} of {a.size:,} values {fault}, first at {place(first)}: {got} for {wanted}"


def _compare_floats(
    a: Array, b: Array, width: int, tolerance: Tolerance, place: _Place, typical: float = 0.0
) -> OutputResult:
    warnings: tuple[str, ...] = ()
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        both_nan = np.isnan(a) & np.isnan(b)
        if (wrong := np.flatnonzero(~(finite | both_nan | (a == b)))).size:
            return _mismatch(_describe_wrong_values(wrong, a, b, place, "differ in NaN or infinity"), tolerance)
        warnings = ("both sides have NaN, in the same places",) if both_nan.any() else ()
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    metrics = distance(a.reshape(-1, width), b.reshape(-1, width), typical)
    reason = _broken_limit(metrics, tolerance, place(metrics.row * width)[:-1]) or _outliers(a, b, tolerance, place)
    return OutputResult(
        verdict=Verdict.MISMATCH if reason else Verdict.PASS,
        rel_l2=metrics.rel_l2,
        worst_row=metrics.worst_row,
        max_abs=metrics.max_abs,
        cosine=metrics.cosine,
        tolerance=tolerance,
        reason=reason,
        warnings=warnings,
    )


def compare_columns(reference: Array, candidate: Array, tolerance: Tolerance) -> OutputResult:
    """Judge two float arrays of one shape by their worst column alone."""
    whole = tolerance.rel_l2 if tolerance.rel_l2 and tolerance.rel_l2 < 1 else None
    limit = tolerance.worst_column if tolerance.worst_column is not None else whole and min(10 * whole, 0.9)
    if limit is None:
        return OutputResult(verdict=Verdict.PASS)
    if not (finite := np.isfinite(reference) & np.isfinite(candidate)).all():
        reference, candidate = np.where(finite, reference, 0), np.where(finite, candidate, 0)
    error, where = worst_column(reference, candidate, whole or limit / 10) or (None, "")
    if error is None or error <= limit:
        return OutputResult(verdict=Verdict.PASS, worst_column=error)
    return replace(_mismatch(f"{where} has the relative L2 error {error:.2g}, above {limit:g}"), worst_column=error)


def _broken_limit(metrics: Distance, tolerance: Tolerance, row: list[int]) -> str | None:
    """Describe the first L2 or cosine limit that is violated, or return None if all hold."""
    if tolerance.rel_l2 is not None and metrics.rel_l2 > tolerance.rel_l2:
        return f"the relative L2 error {metrics.rel_l2:.2g} is above {tolerance.rel_l2:g}"
    row_limit = tolerance.rel_l2 if tolerance.worst_row is None else tolerance.worst_row
    if row_limit is not None and metrics.worst_row > row_limit:
        return f"row {row} has the relative L2 error {metrics.worst_row:.2g}, above {row_limit:g}"
    if tolerance.cosine is not None and metrics.cosine < tolerance.cosine:
        return f"the cosine {metrics.cosine:.6g} is below {tolerance.cosine:g}"
    return None


def _outliers(a: Array, b: Array, tolerance: Tolerance, place: _Place) -> str | None:
    """Describe the values that are outside `atol` and `rtol`, or return None if there are none."""
    if tolerance.atol is None and tolerance.rtol is None:
        return None
    wanted = a.astype(np.float64)
    with np.errstate(over="ignore"):
        wrong = np.flatnonzero(np.abs(b - wanted) > (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(wanted))
    return _describe_wrong_values(wrong, a, b, place, "are outside atol and rtol") if wrong.size else None


def is_blank(value: Any) -> bool:
    """Return whether a value is empty, or holds only NaN."""
    if value is None or isinstance(value, Mapping | list | tuple):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value or ()))
    array = np.asarray(value)
    return not array.size or (dtypes.is_float(array.dtype) and bool(np.isnan(array.flat[0]) and np.isnan(array).all()))


def element_kind(value: Any) -> str:
    """Return `kind_of` the elements of a tensor, sequence or map. Complex or no elements count as `float`."""
    while isinstance(value, Mapping | list | tuple):
        value = next(iter(value.values() if isinstance(value, Mapping) else value), None)
    return "float" if value is None else kind_of(np.asarray(value).dtype).replace("complex", "float")
