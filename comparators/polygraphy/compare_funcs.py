"""Polygraphy's compare and postprocess functions."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.polygraphy.results import IterationResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array

_STATISTICS = ("elemwise", "max", "mean", "median", "quantile")
_ANY_NUMBERS = Tolerance(atol=np.finfo(np.float64).max)


@dataclass(frozen=True)
class OutputCompareResult:
    """Whether one output matched, with its error statistics. It is truthy only if the output matched."""

    reason: str | None = None
    """Why the output did not match."""
    max_absdiff: float | None = None
    max_reldiff: float | None = None
    mean_absdiff: float | None = None
    mean_reldiff: float | None = None
    median_absdiff: float | None = None
    median_reldiff: float | None = None
    quantile_absdiff: float | None = None
    quantile_reldiff: float | None = None

    def __bool__(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class ByOutput:
    """The base of compare functions that compare two iterations one output at a time."""

    def __call__(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> OrderedDict[str, OutputCompareResult]:
        results: OrderedDict[str, OutputCompareResult] = OrderedDict()
        for name, other in self._pairs(first, second):
            if name in first and other in second:
                result = self._compare(name, first[name], second[other])
            else:
                result = OutputCompareResult("only one of the runners has this output")
            if results.get(name, True):
                results[name] = result
            if getattr(self, "fail_fast", None) and not result:
                break
        return results

    def _pairs(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if find := getattr(self, "find_output_func", None):
            yield from ((name, other) for i, name in enumerate(first) for other in find(name, i, second) or ())
        else:
            yield from ((name, name) for name in {**first, **second})

    def _compare(self, name: str, value: Any, reference: Any) -> OutputCompareResult:
        raise NotImplementedError


@dataclass(frozen=True)
class SimpleCompareFunc(ByOutput):
    """Compares outputs by absolute and relative error.

    Each tolerance or statistic may be a single value, or a mapping from output names to values.
    """

    check_shapes: bool | None = None
    """If False, shapes may differ in axes of size 1."""
    rtol: Any = None
    """The tolerance relative to the second runner's values. The default is 1e-5."""
    atol: Any = None
    """The absolute tolerance. The default is 1e-5."""
    fail_fast: bool | None = None
    find_output_func: Callable[[str, int, Any], list[str] | None] | None = None
    """Returns the names of the outputs to compare an output with. It is called with the output's name, its index in the
    first result, and the second result."""
    check_error_stat: Any = None
    """`elemwise` (the default), `max`, `mean`, `median` or `quantile`."""
    infinities_compare_equal: bool | None = None
    error_quantile: Any = None
    """The quantile that the `quantile` statistic uses. The default is 0.99."""

    def _compare(self, name: str, value: Any, reference: Any) -> OutputCompareResult:
        statistic = option_for(name, self.check_error_stat, "elemwise")
        if statistic not in _STATISTICS:
            raise InputError(f"unknown check_error_stat {statistic!r}.{did_you_mean(statistic, _STATISTICS)}")
        atol, rtol = option_for(name, self.atol, 1e-5), option_for(name, self.rtol, 1e-5)
        if not all(isinstance(v, np.ndarray | np.generic) and dtypes.is_float(v.dtype) for v in (value, reference)):
            found = compare_values(reference, value, Tolerance(atol=atol, rtol=rtol))
            return OutputCompareResult(found.reason, found.max_abs)
        if self.check_shapes is False:
            value, reference = np.squeeze(value), np.squeeze(reference)
        if (found := compare_values(reference, value, _ANY_NUMBERS)).verdict is not Verdict.PASS or not value.size:
            return OutputCompareResult(found.reason)
        a, b = value.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        if np.isnan(b).any() or (np.isinf(b).any() and not self.infinities_compare_equal):
            return OutputCompareResult("both runners give NaN or infinity")
        with np.errstate(all="ignore"):
            absolute = np.where(a == b, 0, np.abs(a - b))
            relative = absolute / np.maximum(np.abs(b), np.finfo(np.float64).eps)
        quantile = functools.partial(np.quantile, q=option_for(name, self.error_quantile, 0.99))
        reducers: dict[str, Any] = {"max": np.max, "mean": np.mean, "median": np.median, "quantile": quantile}
        kinds = {"abs": absolute, "rel": relative}
        figures = {f"{stat}_{kind}diff": float(reducers[stat](kinds[kind])) for stat in reducers for kind in kinds}
        if statistic == "elemwise":
            wrong = np.count_nonzero((absolute > atol) & (relative > rtol))
            reason = f"{wrong:,} of {a.size:,} values are outside atol and rtol" if wrong else None
        else:
            errors = figures[f"{statistic}_absdiff"], figures[f"{statistic}_reldiff"]
            is_within = errors[0] <= atol or errors[1] <= rtol
            reason = None if is_within else f"the {statistic} error is {errors[0]:.3g}, or {errors[1]:.3g} relative"
        return OutputCompareResult(reason, **figures)


@dataclass(frozen=True)
class IndicesCompareFunc(ByOutput):
    """Compares rankings along the last axis, such as those of `top_k`."""

    index_tolerance: Any = None
    """How many positions a value may have moved. The same number of trailing positions is not compared."""
    fail_fast: bool | None = None

    def _compare(self, name: str, value: Any, reference: Any) -> OutputCompareResult:
        a, b, slack = np.atleast_1d(value), np.atleast_1d(reference), option_for(name, self.index_tolerance, 0)
        if a.shape != b.shape:
            return OutputCompareResult(f"its shape is {list(a.shape)}, not {list(b.shape)}")
        if a.size and slack >= a.shape[-1]:
            return OutputCompareResult(f"index_tolerance {slack} leaves none of its {a.shape[-1]} places to compare")
        for place in range(a.shape[-1] - slack):
            if not (b[..., max(place - slack, 0) : place + slack + 1] == a[..., place, None]).any(axis=-1).all():
                return OutputCompareResult(f"a value in place {place} has moved by more than {slack}")
        return OutputCompareResult()


@dataclass(frozen=True)
class TopKPostprocessFunc:
    """Replaces outputs by the indices of their largest values."""

    k: Any = None
    """The number of indices to keep (10 by default), or `(k, axis)`. A mapping from output names to either form changes
    only those outputs."""

    def __call__(self, iter_result: IterationResult) -> IterationResult:
        for name, value in iter_result.items():
            if (wanted := option_for(name, 10 if self.k is None else self.k, None)) is not None:
                iter_result[name] = _top(np.asarray(value), *(wanted if isinstance(wanted, tuple | list) else [wanted]))
        return iter_result


def _top(array: Array, count: int, axis: int = -1) -> Array:
    # Negating would wrap an unsigned type. The flips keep equal values in their order.
    order = array.shape[axis] - 1 - np.flip(np.argsort(np.flip(array, axis), axis, kind="stable"), axis)
    return np.take(order, np.arange(min(count, array.shape[axis])), axis)


class CompareFunc:
    """The compare functions under their older names."""

    simple = SimpleCompareFunc
    indices = IndicesCompareFunc


class PostprocessFunc:
    """The postprocess function under its older name."""

    top_k = TopKPostprocessFunc


def option_for(name: str, option: Any, default: Any) -> Any:
    """Return an option's value for one tensor. In a mapping by name, the key `""` covers all other tensors."""
    value = option.get(name, option.get("")) if isinstance(option, Mapping) else option
    return default if value is None else value
