"""What a check found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.culprit import Culprit
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.verdict import Verdict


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
