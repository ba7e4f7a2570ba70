"""The verdict on a decoder's cache, whose values each side may lay out in its own way."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxchain.comparators.judging.output_judge import OutputJudge
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import listed


def cache_result(judges: Mapping[str, OutputJudge], lost: Sequence[str]) -> OutputResult:
    """Judge a decoder's cache by the outputs of the runs that read it. `lost` is what the candidate lacks."""
    if lost:
        return OutputResult(verdict=Verdict.MISMATCH, reason=f"the candidate lacks {listed(lost, 4)}")
    errors = [error for judge in judges.values() for step, error in judge.closeness.errors_by_step.items() if step]
    results = [OutputResult(verdict=Verdict.PASS, rel_l2=max(errors, default=None))]
    for name, judge in judges.items():
        later = judge.later_result()
        if later.verdict is Verdict.MISMATCH:
            reason = f"in {name!r} for the tokens after the prompt, {later.reason}"
            later = replace(later, reason=reason, worst_feed=judge.closeness.worst_feed)
        elif any(judge.failed_steps):
            only = "also" if 0 in judge.failed_steps else "only"
            reason = f"{name!r} differs {only} in the runs that read the cache"
            later = replace(later, verdict=Verdict.MISMATCH, reason=reason)
        results.append(later)
    return merge(results)


def pattern_of(names: list[str]) -> str:
    """Return a pattern for some names: their common start without a trailing index, and a star."""
    start = "".join(
        letters[0] for letters in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*names, strict=False))
    )
    return re.sub(r"\d.*", "", start) + "*"
