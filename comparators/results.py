"""The result of a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.culprit import Culprit
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class Latency:
    """How long the candidate takes on all feeds, relative to the reference."""

    ratio: float
    """The candidate's time divided by the reference's, as the median over the rounds."""
    low: float
    """`low` and `high` bound the true median ratio with a confidence of at least 99.8%."""
    high: float
    limit: float
    reference_seconds: float
    candidate_seconds: float
    rounds: int


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The result of comparing one candidate with one reference. It is truthy only if the check passed."""

    reference: str
    """The reference's name. Empty for a check that only builds the candidate."""
    candidate: str
    verdict: Verdict
    outputs: Mapping[str, OutputResult] = field(default_factory=dict)
    reason: str | None = None
    """Why the check did not pass."""
    seed: int | None = None
    feeds: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    """The input shapes of each feed."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """The name and version of the library that ran each side, under the keys `reference` and `candidate`."""
    latency: Latency | None = None
    golden_updated: bool = False
    culprit: Culprit | None = None
    """The node where the two sides diverge, if the mismatch was located."""
    warnings: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS


def largest_error(result: CheckResult) -> float:
    """Return the largest relative L2 error among the outputs."""
    return max((output.rel_l2 or 0 for output in result.outputs.values()), default=0)


def check_title(candidate: object, reference: object) -> str:
    """Return the title of a check in reports. A check without a reference only builds the candidate."""
    return f"{candidate} against {reference}" if reference else f"building {candidate}"
