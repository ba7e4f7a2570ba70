"""The verdict of a check, from the results of its outputs and from how much they could have shown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict, worst
from onnxchain.runners.precision import Precision

UNREPEATABLE = "the reference differs from run to run"
_SUPPLY_FEEDS = "Supply real feeds (`--inputs`, or `files` under `inputs`)"


def conclude(result: CheckResult, baseline: Baseline, doubts: Mapping[str, str]) -> CheckResult:
    """Return the result with its verdict and reason. `doubts` says why some outputs may show nothing.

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
    dull = dict.fromkeys(baseline.unresponsive, "the reference does not respond to the generated inputs")
    doubts = {name: doubt for name in judged if (doubt := doubts.get(name) or dull.get(name))}
    if baseline.unreached:
        reason = f"no feed took {baseline.unreached[0]}, which is most of the model. {_SUPPLY_FEEDS} that do."
        return replace(result, verdict=Verdict.INCONCLUSIVE, reason=reason)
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
    return f" at worst, and it first fails{where}, {when}" if is_later else f"{where}, {when}"


def tolerance_warnings(
    result: CheckResult, criteria: Criteria, reference: Precision, candidate: Precision, is_generated: bool
) -> list[str]:
    """Return warnings about tolerances that say little. `reference` and `candidate` are the presets of the sides."""
    warnings = [
        f"under a relative L2 error of {tolerance.rel_l2:g}, even an output of zeros passes"
        for tolerance in criteria.tolerances.values()
        if (tolerance.rel_l2 or 0) >= 1 and len(tolerance.limits()) == 1 and not tolerance.metrics
    ]
    for key in criteria.tolerances[""].limits().keys() & result.outputs.keys() if "" in criteria.tolerances else ():
        warnings.append(f"{key!r} is read as the limit. For the output of that name, write {{{key}: {{rel_l2: …}}}}")
    if candidate.is_quantized and candidate != reference and is_generated:
        warnings.append(
            "the candidate is quantized, and generated feeds cannot show its accuracy. "
            "It needs real feeds: give `--inputs`, `--text` or `--images`"
        )
    return list(dict.fromkeys(warnings))
