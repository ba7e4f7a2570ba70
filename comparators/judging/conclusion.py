"""The verdict of a check, from the results of its outputs and from how much they could have shown."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import QUANTIZED_SCORES
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult, largest_error
from onnxchain.comparators.verdict import Verdict, worst

UNREPEATABLE = "the reference differs from run to run"
_SUPPLY_FEEDS = "Supply real feeds (`--inputs`, or `files` under `inputs`)"
_QUANTIZED_WARNING_ERROR = 5e-3
"""Two quantized models that pass with a larger error get a warning, since their presets are loose."""


def conclude(result: CheckResult, baseline: Baseline, blank: Collection[str]) -> CheckResult:
    """Return the result with its verdict and reason. The `blank` outputs were empty or NaN on every feed.

    A check in which all outputs agree is still inconclusive if none of them could have shown a difference.
    """
    outputs = dict(result.outputs)
    verdict = worst(output.verdict for output in outputs.values())
    for name, output in outputs.items():
        if output.verdict is verdict is not Verdict.PASS:
            return replace(
                result, verdict=verdict, reason=f"output {name!r}: {output.reason}{_rest(output, result, baseline)}"
            )
    judged = [name for name in outputs if not (result.cache and name == list(outputs)[-1])]
    if not judged:
        return replace(
            result, verdict=Verdict.INCONCLUSIVE, reason="the candidate has no output that the reference computes."
        )
    doubts = {
        name: "the reference does not respond to the generated inputs"
        for name in judged
        if name in baseline.unresponsive
    }
    doubts |= {name: "the reference is empty or NaN on every feed" for name in judged if name in blank}
    if len(doubts) < len(judged):
        noted = {n: replace(outputs[n], warnings=(*outputs[n].warnings, doubt)) for n, doubt in doubts.items()}
        return replace(result, verdict=Verdict.PASS, outputs=outputs | noted)
    advice = f"{_SUPPLY_FEEDS}, or ranges for generated ones."
    reason = f"output {judged[0]!r}: {doubts[judged[0]]}, so the check shows nothing. {advice}"
    marked = {n: replace(outputs[n], verdict=Verdict.INCONCLUSIVE, reason=doubt) for n, doubt in doubts.items()}
    return replace(result, verdict=Verdict.INCONCLUSIVE, reason=reason, outputs=outputs | marked)


def _rest(output: OutputResult, result: CheckResult, baseline: Baseline) -> str:
    """Return the end of a check's reason: advice, or the run that the reason quotes."""
    if output.reason == UNREPEATABLE:
        return f". {_SUPPLY_FEEDS} that turn its randomness off, or compare a part of the model without random ops."
    is_later = output.feed is not None and output.worst_feed is not None
    feed = output.worst_feed if is_later and not output.step else output.feed
    where = f", on feed {feed}" if len(result.feeds) > 1 and feed is not None else ""
    if not output.step:
        return where
    when = f"at token {output.step} after the prompt" if baseline.is_cache else f"in iteration {output.step + 1}"
    return f"{' at worst, and it first fails' * is_later}{where}, {when}"


def tolerance_warnings(
    result: CheckResult, criteria: Criteria, reference: str, candidate: str, is_generated: bool
) -> list[str]:
    """Return warnings about tolerances that say little. `reference` and `candidate` are the presets of the sides."""
    warnings = [
        f"under a relative L2 error of {tolerance.rel_l2:g}, even an output of zeros passes"
        for tolerance in criteria.tolerances.values()
        if (tolerance.rel_l2 or 0) >= 1 and len(tolerance.limits()) == 1 and not tolerance.metrics
    ]
    if candidate in QUANTIZED_SCORES and candidate != reference and is_generated:
        warnings.append(
            "the candidate is quantized, and generated feeds cannot show its accuracy. "
            "It needs real feeds: give `--inputs`, `--text` or `--images`"
        )
    error = largest_error(result)
    if (
        result
        and reference == candidate in QUANTIZED_SCORES
        and not criteria.tolerances
        and error > _QUANTIZED_WARNING_ERROR
    ):
        warnings.append(
            f"both sides are quantized, yet they differ by a relative L2 error of {error:.2g}. "
            "If they should be the same model, give a tolerance"
        )
    return list(dict.fromkeys(warnings))
