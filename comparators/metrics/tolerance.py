"""Tolerances: the `Tolerance` class, its presets, and parsing."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from onnxchain.arguments import as_dataclass, as_list
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import FilePath

CLOSENESS_LIMITS = ("rel_l2", "atol", "rtol", "cosine", "worst_row", "worst_column")
"""The limits that hold on each feed."""
TEXT_LIMITS = ("same_text", "wer", "cer")
_SHARE = {"is_share": True}


class MetricLike(Protocol):
    """A `Metric`, for type hints in modules that `Metric` itself depends on."""

    def update(self, observation: Any) -> None: ...

    def result(self) -> Any: ...


@dataclass(frozen=True)
class MetricScript:
    """A user's `Metric`, as a config names it."""

    script: FilePath
    """The Python file that defines it."""
    name: str
    """The name of its class."""
    args: Mapping[str, Any] | None = None
    """The arguments for that class."""


@dataclass(frozen=True)
class Tolerance:
    """The allowed error of an output. Every limit that is set must hold."""

    rel_l2: float | None = None
    """The maximum relative L2 error, of the whole output and of its worst row."""
    atol: float | None = None
    """The absolute tolerance. Each element must be within `atol + rtol * |reference|` of the reference."""
    rtol: float | None = None
    """The relative tolerance that goes with `atol`."""
    cosine: float | None = field(default=None, metadata=_SHARE)
    """The minimum cosine similarity."""
    worst_row: float | None = None
    """The maximum relative L2 error of the worst row, if it should differ from `rel_l2`."""
    worst_column: float | None = None
    """The maximum relative L2 error of the worst column. The default is ten times `rel_l2`, and at most 0.9."""
    top1: float | None = field(default=None, metadata=_SHARE)
    """For class scores, the minimum share of rows with the same best class."""
    kl: float | None = None
    """For class scores, the maximum mean KL divergence of the candidate from the reference, in nats."""
    mean_cosine: float | None = field(default=None, metadata=_SHARE)
    """For embeddings, the minimum mean cosine similarity of the rows."""
    agree: float | None = field(default=None, metadata=_SHARE)
    """For labels, the minimum share of equal values."""
    psnr: float | None = None
    """For images and audio, the minimum peak signal-to-noise ratio, in decibels."""
    accuracy_drop: float | None = None
    """With `labels` among the inputs, the most that the accuracy may fall."""
    perplexity_ratio: float | None = None
    """For a language model, the maximum ratio of the candidate's perplexity on the input tokens to the reference's."""
    metrics: Sequence[MetricScript | Any] = ()
    """Your own `Metric` objects. In a config, each is `{script, name, args}`."""
    overlap: float | None = field(default=None, metadata=_SHARE)
    """For probabilities and masks, the minimum share of the probability that is in the same places."""
    matched: float | None = field(default=None, metadata=_SHARE)
    """For a detector's raw head, the minimum share of detections that find a partner."""
    same_text: float | None = field(default=None, metadata=_SHARE)
    """For a decoder or a CTC head, the minimum share of the samples for which both sides give the same text."""
    wer: float | None = None
    """The maximum word error rate of the candidate's texts against the reference's, without case and punctuation."""
    cer: float | None = None
    """The same for characters."""

    def __post_init__(self) -> None:
        metrics = [
            m if hasattr(m, "update") and not isinstance(m, Mapping) else _script(m) for m in as_list(self.metrics)
        ]
        object.__setattr__(self, "metrics", tuple(metrics))
        if not (self.limits() or self.metrics):
            raise InputError("a tolerance needs at least one limit, such as rel_l2, atol, cosine or top1.")
        for name, limit in self.limits().items():
            is_share = self.__dataclass_fields__[name].metadata == _SHARE
            if not 0 <= limit < math.inf or (is_share and not 0 < limit <= 1):
                span = "above 0 and at most 1" if is_share else "a finite number, not negative"
                raise InputError(f"{name} must be {span}, not {limit}.")
        if self.perplexity_ratio is not None and self.perplexity_ratio < 1:
            raise InputError(f"perplexity_ratio must be at least 1, such as 1.02, not {self.perplexity_ratio}.")

    def __str__(self) -> str:
        """Show the name of the equal preset, or the limits if there is none."""
        parts = [*(f"{name} {limit:g}" for name, limit in self.limits().items()), *map(metric_name, self.metrics)]
        return next((name for name, preset in PRESETS.items() if preset == self), ", ".join(parts))

    def limits(self) -> dict[str, float]:
        """Return the limits that are set, by name."""
        return {name: limit for name in (*CLOSENESS_LIMITS, *TASK_LIMITS) if (limit := getattr(self, name)) is not None}


_KEYS = tuple(each.name for each in dataclasses.fields(Tolerance))
TASK_LIMITS = tuple(key for key in _KEYS if key not in (*CLOSENESS_LIMITS, "metrics"))
"""The limits that hold over all feeds together."""


def _script(given: Any) -> MetricScript | None:
    return as_dataclass(MetricScript, given, "a metric")


def metric_name(metric: object) -> str:
    return metric.name if isinstance(metric, MetricScript) else getattr(metric, "limits_text", type(metric).__name__)


PRESETS = {
    "fp32": Tolerance(rel_l2=1e-4),
    "fp16": Tolerance(rel_l2=5e-3),
    "bf16": Tolerance(rel_l2=5e-2),
    # Quantization error varies by token: on real text, MiniLM's worst row has 0.24, and a broken model's 1 or more.
    "int8": Tolerance(rel_l2=0.2, cosine=0.98, worst_row=0.5),
    "int4": Tolerance(rel_l2=0.5, cosine=0.88, worst_row=1.4),
}
"""The named tolerances, ordered from the highest precision to the lowest."""


_SingleTolerance: TypeAlias = Tolerance | str | float | Mapping[str, Any]
ToleranceLike: TypeAlias = _SingleTolerance | MetricLike | None
"""A preset's name, a relative L2 error, a `Metric`, a `Tolerance` or a mapping of its fields. Also a mapping from
output names or patterns to any of these, in which the key `""` covers all other outputs."""


def parse_tolerances(given: ToleranceLike) -> dict[str, Tolerance]:
    """Convert a user's tolerance to a mapping by output name. The key `""` covers all other outputs."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not given:
        return {"": _parse(given)}
    limits = {key: value for key, value in given.items() if _is_limit(key, value)}
    named = {name: _parse(tolerance) for name, tolerance in given.items() if name not in limits}
    if limits and "" in named:
        raise InputError(f'a tolerance has both {next(iter(limits))!r} and "" for the outputs that are not named.')
    return named | ({"": _parse(limits)} if limits else {})


def _is_limit(key: object, value: object) -> bool:
    """Return whether an entry of a mapping is a limit, as opposed to the tolerance of an output with that name."""
    if key == "metrics":
        return isinstance(value, list | tuple) or (isinstance(value, Mapping) and "script" in value)
    is_tolerance = isinstance(value, Mapping | Tolerance) or (isinstance(value, str) and value in PRESETS)
    return key in _KEYS and not is_tolerance


def _parse(given: Any) -> Tolerance:
    if isinstance(given, Tolerance):
        return given
    if isinstance(given, Mapping):
        for key in given:
            if key not in _KEYS:
                raise InputError(f"unknown limit {key!r} in a tolerance.{did_you_mean(key, _KEYS)}")
        limits = {key: _number(key, limit) for key, limit in given.items() if limit is not None and key != "metrics"}
        return Tolerance(**limits, metrics=given.get("metrics") or ())
    if hasattr(given, "update") and hasattr(given, "result"):
        return Tolerance(metrics=[given])
    if isinstance(given, str) and given[:1].isalpha():
        if given not in PRESETS:
            raise InputError(f"unknown tolerance {given!r}. Choose from {', '.join(PRESETS)}, or give a number.")
        return PRESETS[given]
    return Tolerance(rel_l2=_number("a tolerance", given))


def _number(name: str, given: Any) -> float:
    try:
        return float(str(given))
    except ValueError:
        raise InputError(f"{name} must be a number, not {given!r}.") from None
