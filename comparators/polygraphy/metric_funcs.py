"""Polygraphy's compare functions that judge an output by one figure: L2 distance, cosine similarity, PSNR and SNR."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.polygraphy.compare_funcs import ByOutput, OutputCompareResult, option_for
from onnxchain.loaders.graph.dtypes import Array

_FindOutput = Callable[[str, int, Any], list[str] | None] | None


@dataclass(frozen=True)
class MetricCompareResult(OutputCompareResult):
    """Whether one output matched, with the figure of the function that compared it."""

    l2_norm: float | None = None
    cosine_similarity: float | None = None
    psnr: float | None = None
    snr: float | None = None


@dataclass(frozen=True)
class _ByFigure(ByOutput):
    """The base of these functions. The first field of each is its threshold: a number, or a mapping by output name."""

    _figure: ClassVar[str]
    """The field of `MetricCompareResult` that the function fills."""
    _default: ClassVar[float]
    _is_maximum: ClassVar[bool] = False

    def _compare(self, name: str, value: Any, reference: Any) -> OutputCompareResult:
        if not all(isinstance(v, np.ndarray | np.generic) and v.dtype.kind not in "OUSc" for v in (value, reference)):
            return MetricCompareResult(compare_values(reference, value, Tolerance(rel_l2=0)).reason)
        if getattr(self, "check_shapes", None) is False:
            value, reference = np.squeeze(value), np.squeeze(reference)
        if value.shape != reference.shape:
            return MetricCompareResult(f"its shape is {list(value.shape)}, not {list(reference.shape)}")
        first, second = value.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        with np.errstate(all="ignore"):
            found = self._measure(first, second) if np.isfinite([first, second]).all() else math.nan
        limit = option_for(name, next(iter(vars(self).values())), self._default)
        holds = found <= limit if self._is_maximum else found >= limit
        reason = f"its {self._figure} is {found:.6g}, {'above' if self._is_maximum else 'below'} {limit:g}"
        if math.isnan(found):
            reason = "it has NaN or infinity"
        figures: dict[str, Any] = {self._figure: found}
        return MetricCompareResult(None if holds else reason, **figures)

    def _measure(self, first: Array, second: Array) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class L2CompareFunc(_ByFigure):
    """Compares outputs by their Euclidean distance, which is not relative to their size."""

    _figure = "l2_norm"
    _default = 1e-5
    _is_maximum = True

    l2_threshold: Any = None
    """The greatest distance. The default is 1e-5."""
    check_shapes: bool | None = None
    fail_fast: bool | None = None
    find_output_func: _FindOutput = None

    def _measure(self, first: Array, second: Array) -> float:
        return float(np.linalg.norm(first - second))


@dataclass(frozen=True)
class CosineSimilarityCompareFunc(_ByFigure):
    """Compares outputs by the cosine of the angle between them, each taken as one vector."""

    _figure = "cosine_similarity"
    _default = 0.997

    cosine_similarity_threshold: Any = None
    """The least similarity. The default is 0.997."""
    check_shapes: bool | None = None
    fail_fast: bool | None = None
    find_output_func: _FindOutput = None

    def _measure(self, first: Array, second: Array) -> float:
        if np.array_equal(first, second):
            return 1.0
        lengths = np.linalg.norm(first) * np.linalg.norm(second)
        return float(np.clip(first @ second / lengths, -1, 1)) if lengths else 0.0


@dataclass(frozen=True)
class PsnrCompareFunc(_ByFigure):
    """Compares outputs by their peak signal-to-noise ratio. The peak is the first runner's greatest value."""

    _figure = "psnr"
    _default = 30.0

    psnr_threshold: Any = None
    """The least ratio, in decibels. The default is 30."""
    check_shapes: bool | None = None
    fail_fast: bool | None = None
    find_output_func: _FindOutput = None

    def _measure(self, first: Array, second: Array) -> float:
        peak = first.max(initial=0) or 1.0
        return _decibels(peak**2 * first.size, first - second)


@dataclass(frozen=True)
class SnrCompareFunc(_ByFigure):
    """Compares outputs by their signal-to-noise ratio. The signal is the first runner's."""

    _figure = "snr"
    _default = 20.0

    snr_threshold: Any = None
    """The least ratio, in decibels. The default is 20."""
    check_shapes: bool | None = None
    fail_fast: bool | None = None
    find_output_func: _FindOutput = None

    def _measure(self, first: Array, second: Array) -> float:
        return _decibels(float(first @ first), first - second)


def _decibels(energy: float, noise: Array) -> float:
    return float(10 * np.log10(energy / (noise @ noise))) if noise.any() else math.inf
