"""What a check found."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.culprit import Culprit
from onnxchain.comparators.metrics.tolerance import Tolerance


class Verdict(enum.StrEnum):
    """From the best to the worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    MISMATCH = "mismatch"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "mismatch": 1, "error": 3, "inconclusive": 4}[self]


def verdict_of(exit_code: int) -> Verdict:
    """What an error with this exit code amounts to. That of a `Verify` is a mismatch or inconclusive."""
    return next((verdict for verdict in Verdict if verdict.exit_code == exit_code), Verdict.ERROR)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.PASS)


@dataclass(frozen=True, kw_only=True)
class OutputResult:
    """One output over all feeds. Each figure is the worst that any feed gave, and None where there is none."""

    verdict: Verdict
    rel_l2: float | None = None
    worst_row: float | None = None
    """The relative L2 error of the worst row."""
    max_abs: float | None = None
    cosine: float | None = None
    tolerance: Tolerance | None = None
    """None for an output that has to be exact."""
    reason: str | None = None
    """Why it did not pass."""
    feed: int | None = None
    """The number of the first feed on which it did not, from 0."""
    histogram: Mapping[str, int] = field(default_factory=dict)
    """How many float values are off by up to each power of ten, over all feeds. NaN for a number counts as `inf`."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Latency:
    """The candidate's time for all feeds, over the reference's."""

    ratio: float
    """The median over the rounds."""
    low: float
    """With `high`, the interval that holds the true median with a confidence of 99.8% or more."""
    high: float
    limit: float
    reference_seconds: float
    candidate_seconds: float
    rounds: int


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """One candidate against one reference. It is true only if it passed."""

    reference: str
    """Empty for a check that the candidate builds."""
    candidate: str
    verdict: Verdict
    outputs: Mapping[str, OutputResult] = field(default_factory=dict)
    reason: str | None = None
    """Why it did not pass."""
    seed: int | None = None
    feeds: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    """The shapes of each feed."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """The library that ran the `reference` and the `candidate`, with its version."""
    latency: Latency | None = None
    golden_updated: bool = False
    culprit: Culprit | None = None
    """Where the sides part, after locating."""
    warnings: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS


def largest_error(result: CheckResult) -> float:
    """The relative L2 error of the output that is furthest off."""
    return max((output.rel_l2 or 0 for output in result.outputs.values()), default=0)


def check_title(candidate: object, reference: object) -> str:
    return f"{candidate} against {reference}" if reference else f"building {candidate}"
