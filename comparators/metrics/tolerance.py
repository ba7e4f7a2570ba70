"""How far apart two float outputs may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from onnxchain.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Tolerance:
    """Limits for a float output. Each one that is given must hold."""

    rel_l2: float | None = None
    """The most relative L2 error, on the whole output and on its worst row."""
    atol: float | None = None
    """With `rtol`: no element is further than `atol + rtol * |reference|` from the reference."""
    rtol: float | None = None
    cosine: float | None = None
    """The least cosine similarity."""
    worst_row: float | None = None
    """Another limit than `rel_l2` for the worst row."""

    def __post_init__(self) -> None:
        limits = self._limits()
        if not limits:
            raise InputError("a tolerance needs at least one of rel_l2, atol, rtol and cosine.")
        for name, limit in limits.items():
            if not 0 <= limit < math.inf or (name == "cosine" and not 0 < limit <= 1):
                span = "above 0 and at most 1" if name == "cosine" else "a finite number, not negative"
                raise InputError(f"{name} must be {span}, not {limit}.")

    def __str__(self) -> str:
        """The name of the preset, or else the limits."""
        spelt_out = ", ".join(f"{name} {limit:g}" for name, limit in self._limits().items())
        return next((name for name, preset in PRESETS.items() if preset == self), spelt_out)

    def _limits(self) -> dict[str, float]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}


PRESETS = {
    "fp32": Tolerance(rel_l2=1e-4),
    "fp16": Tolerance(rel_l2=5e-3),
    "bf16": Tolerance(rel_l2=5e-2),
    # Quantization hits tokens unevenly: MiniLM's worst is off by 0.24 on real text, and a broken one by 1 or more.
    "int8": Tolerance(rel_l2=0.2, cosine=0.98, worst_row=0.5),
}
"""From the highest precision to the lowest."""

_LIMITS = ("rel_l2", "atol", "rtol", "cosine", "worst_row")
_One: TypeAlias = Tolerance | str | float | Mapping[str, float]
ToleranceLike: TypeAlias = _One | Mapping[str, _One] | None
"""A preset's name, a relative L2 error, a `Tolerance` or its fields. Or a mapping with one of these for each
output, where the key `""` stands for the others."""


def parse_tolerances(given: ToleranceLike) -> dict[str, Tolerance]:
    """The tolerances by output, with `""` for all that are not named."""
    if given is None:
        return {}
    if isinstance(given, Mapping) and given and not any(key in _LIMITS for key in given):
        return {name: _parse(one) for name, one in given.items()}
    return {"": _parse(given)}


def require_known_outputs(tolerances: Mapping[str, Tolerance], outputs: Iterable[str]) -> None:
    names = list(outputs)
    for name in tolerances:
        if name and name not in names:
            raise InputError(
                f"the tolerance names {name!r}, which is no output.{did_you_mean(name, [*names, *_LIMITS])}"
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
