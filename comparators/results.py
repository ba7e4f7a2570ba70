"""The result of a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.culprit import Culprit, LayerCost
from onnxchain.comparators.generation import Generation, PositionError, TextDifference
from onnxchain.comparators.metrics.output_result import OutputResult, task_figures
from onnxchain.comparators.metrics.registry import label_of
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import listed
from onnxchain.notes import Tried, WarningNote
from onnxchain.runners.roles.role import Role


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
class WorstSample:
    """One of the samples with the largest error."""

    name: str
    """Its file, and for text its line."""
    feed: int
    error: float
    """The largest relative L2 error of an output."""
    missed: int = 0
    """How many detections have no partner."""
    picture: str | None = field(default=None, repr=False, metadata={"in_json": False})
    """For an image, what the model saw, as a JPEG in Base64. The reference's boxes are green, the candidate's red."""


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
    not_judged: tuple[str, ...] = ()
    """The outputs that none of the given limits fits."""
    cache: tuple[str, ...] = ()
    """The outputs that are a decoder's cache. `outputs` has one entry for all of them, under a pattern."""
    near_ties: int = 0
    """How many decisions differed because their scores were nearly tied."""
    generation: Generation | None = None
    """With `generate`, how the tokens that the two sides chose compare."""
    drift: tuple[float, ...] = ()
    """If state is fed back, the largest relative L2 error of any output in the first run, the second, and so on."""
    ranking: tuple[LayerCost, ...] = ()
    """With `rank`, the layers that cost the most accuracy, worst first."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """The roles of the inputs and outputs that the verdict rests on."""
    worst_samples: tuple[WorstSample, ...] = ()
    """Of the feeds that come from files, those with the largest error."""
    texts: tuple[TextDifference, ...] = ()
    """The first few texts that differ."""
    by_position: tuple[PositionError, ...] = ()
    """For a decoder on a long context, how the error changes along it."""

    candidate_bytes: int | None = field(default=None, compare=False)
    """The size of the candidate's model."""
    run_seconds: float | None = field(default=None, compare=False, metadata={"in_json": False})
    """The median time of the candidate's runs in the check. `latency` is the careful measurement."""

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS


def largest_error(result: CheckResult) -> float:
    """Return the largest relative L2 error among the outputs."""
    return max((output.rel_l2 or 0 for output in result.outputs.values()), default=0)


def tried_row(name: str, size: int | None, seconds: float | None, result: CheckResult | None, remark: str) -> Tried:
    """Return a row that shows the output which is nearest to its limit, in the terms of that limit."""
    if result is None or not result.outputs:
        return Tried(name, size, seconds, None, "", remark)
    worst = max(result.outputs.values(), key=lambda output: (output.verdict is not Verdict.PASS, output.usage or 0))
    worst = worst if worst.tolerance else next(iter(result.outputs.values()))
    limits = worst.tolerance.limits() if worst.tolerance else {}
    figures = [f"{label_of(key)} {value:.4g}" for key, value in task_figures(worst).items() if key in limits]
    figure = ", ".join(figures) or ("" if worst.rel_l2 is None else f"rel. L2 {worst.rel_l2:.2g}")
    return Tried(name, size, seconds, largest_error(result), figure, remark)


def check_title(candidate: object, reference: object) -> str:
    """Return the title of a check in reports. A check without a reference only builds the candidate."""
    return f"{candidate} against {reference}" if reference else f"building {candidate}"


def describe_figures(result: CheckResult) -> list[str]:
    """Return a line for each output that has task metrics, with what backs each figure."""
    lines: dict[str, list[str]] = {}
    for name, output in result.outputs.items():
        figures = [
            f"{label_of(key)} {value:.4g}" + (f" ({output.basis[key]})" if key in output.basis else "")
            for key, value in task_figures(output).items()
        ]
        if output.explained is not None and "rounding explains" not in (output.reason or ""):
            figures.append(f"error {output.rel_l2:.2g}, of which rounding explains {output.explained:.2g}")
        if figures:
            is_cache = result.cache and name == list(result.outputs)[-1]
            lines.setdefault(", ".join(figures), []).append("after the prompt" if is_cache else name)
    return [f"{', '.join(names)}: {figures}" for figures, names in lines.items()]


def describe_roles(roles: Mapping[str, Role]) -> list[str]:
    """Return a line for each role, with the names that have it and its evidence."""
    names: dict[str, list[str]] = {}
    for name, role in roles.items():
        names.setdefault(f"{role.kind if role.kind == 'cache' else role} ({role.evidence})", []).append(name)
    return [f"role of {listed(own, 3)}: {text}" for text, own in names.items()]


def unjudged_notes(result: CheckResult) -> list[WarningNote]:
    text = f"did not judge {listed(result.not_judged, 6)}, since no given limit fits"
    return [WarningNote(text)] if result.not_judged else []
