"""The result of a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.culprit import Culprit, LayerCost
from onnxchain.comparators.generation import Generation
from onnxchain.comparators.metrics.output_result import OutputResult, task_figures
from onnxchain.comparators.verdict import Verdict

FIGURE_NAMES = {
    "top1": "top-1 agreement",
    "kl": "KL",
    "mean_cosine": "mean cosine",
    "psnr": "PSNR",
    "accuracy_drop": "accuracy drop",
    "perplexity_ratio": "perplexity ratio",
}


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

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS


def largest_error(result: CheckResult) -> float:
    """Return the largest relative L2 error among the outputs."""
    return max((output.rel_l2 or 0 for output in result.outputs.values()), default=0)


def check_title(candidate: object, reference: object) -> str:
    """Return the title of a check in reports. A check without a reference only builds the candidate."""
    return f"{candidate} against {reference}" if reference else f"building {candidate}"


def describe_figures(result: CheckResult) -> list[str]:
    """Return a line for each output that has task metrics, with what backs each figure."""
    lines: dict[str, list[str]] = {}
    for name, output in result.outputs.items():
        figures = [
            f"{FIGURE_NAMES.get(key, key)} {value:.4g}{' dB' * (key == 'psnr')}"
            + (f" ({output.basis[key]})" if key in output.basis else "")
            for key, value in task_figures(output).items()
        ]
        if figures:
            is_cache = result.cache and name == list(result.outputs)[-1]
            lines.setdefault(", ".join(figures), []).append("after the prompt" if is_cache else name)
    return [f"{', '.join(names)}: {figures}" for figures, names in lines.items()]
