"""Tolerances for float outputs: the `Tolerance` class, its presets, and parsing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from onnxchain.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Tolerance:
    """The allowed error of a float output. Every limit that is set must hold."""

    rel_l2: float | None = None
    """The maximum relative L2 error, of the whole output and of its worst row."""
    atol: float | None = None
    """The absolute tolerance. Each element must be within `atol + rtol * |reference|` of the reference."""
    rtol: float | None = None
    cosine: float | None = None
    """The minimum cosine similarity."""
    worst_row: float | None = None
    """The maximum relative L2 error of the worst row, if it should differ from `rel_l2`."""

    def __post_init__(self) -> None:
        limits = self._limits()
        if not limits:
            raise InputError("a tolerance needs at least one of rel_l2, atol, rtol and cosine.")
        for name, limit in limits.items():
            if not 0 <= limit < math.inf or (name == "cosine" and not 0 < limit <= 1):
                span = "above 0 and at most 1" if name == "cosine" else "a finite number, not negative"
                raise InputError(f"{name} must be {span}, not {limit}.")

    def __str__(self) -> str:
        """Show the name of the equal preset, or the limits if there is none."""
        limits = ", ".join(f"{name} {limit:g}" for name, limit in self._limits().items())
        return next((name for name, preset in PRESETS.items() if preset == self), limits)

    def _limits(self) -> dict[str, float]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}


PRESETS = {
    "fp32": Tolerance(rel_l2=1e-4),
    "fp16": Tolerance(rel_l2=5e-3),
    "bf16": Tolerance(rel_l2=5e-2),
    # Quantization error varies by token: on real text, MiniLM's worst row has 0.24, and a broken model's 1 or more.
    "int8": Tolerance(rel_l2=0.2, cosine=0.98, worst_row=0.5),
}
"""The named tolerances, ordered from the highest precision to the lowest."""

_LIMITS = ("rel_l2", "atol", "rtol", "cosine", "worst_row")
_SingleTolerance: TypeAlias = Tolerance | str | float | Mapping[str, float]
ToleranceLike: TypeAlias = _SingleTolerance | Mapping[str, _SingleTolerance] | None
"""A preset's name, a relative L2 error, a `Tolerance` or a mapping of its fields. Also a mapping from output names to
any of these, in which the key `""` covers all other outputs."""


def parse_tolerances(given: ToleranceLike) -> dict[str, Tolerance]:
    """Convert a user's tolerance to a mapping by output name. The key `""` covers all other outputs."""
    if given is None:
        return {}
    if isinstance(given, Mapping) and given and not any(key in _LIMITS for key in given):
        return {name: _parse(tolerance) for name, tolerance in given.items()}
    return {"": _parse(given)}


def require_known_outputs(tolerances: Mapping[str, Tolerance], outputs: Iterable[str]) -> None:
    """Raise `InputError` if a tolerance is given for a name that is not among `outputs`."""
    names = list(outputs)
    for name in tolerances:
        if name and name not in names:
            raise InputError(
                f"the tolerance names {name!r}, which is not an output.{did_you_mean(name, [*names, *_LIMITS])}"
            )


def _parse(given: Any) -> Tolerance:
    if isinstance(given, Tolerance):
        return given
    if isinstance(given, Mapping):
        for key in given:
            if key not in _LIMITS:
                raise InputError(f"unknown limit {key!r} in a tolerance.{did_you_mean(key, _LIMITS)}")
        return Tolerance(**{key: _number(key, limit) for key, limit in given.items() if limit is not None})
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
