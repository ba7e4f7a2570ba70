"""Carrying out one check of a config, on models that are made."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from onnxchain.comparators.baseline import record
from onnxchain.comparators.build_check import check_builds
from onnxchain.comparators.compare import Criteria, Recorder, compare_sides
from onnxchain.comparators.goldens import check_golden
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.config.checks import Check, GoldenFile
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.runners.side import Side

_HINTS = ("dims", "shapes", "ranges")


def sides_of(check: Check, models: Sequence[LoadedModel]) -> list[Side]:
    """Each of a check's targets as a side, given the targets' models."""
    return [Side(str(target), model.graph, target.backend) for target, model in zip(check.targets, models, strict=True)]


def run_check(check: Check, sides: Sequence[Side], chain: Any, recorder: Recorder) -> CheckResult:
    """Carry out a check of any kind. `chain` is the candidate's, in which `locate` looks for the step at fault."""
    if check.reference is None:
        return check_builds(sides[0], check.criteria.inputs)
    if isinstance(check.reference, GoldenFile):
        return check_golden(check.reference.name, check.reference.path, sides[0], check.criteria, check.records)
    return check_and_locate(sides, check.criteria, chain, check.locate, recorder, check.max_memory)


def check_and_locate(
    sides: Sequence[Side],
    criteria: Criteria,
    chain: Any,
    locate: bool,
    recorder: Recorder = record,
    max_memory: int | None = None,
) -> CheckResult:
    result = compare_sides(sides[0], sides[1], criteria, recorder)
    if not locate or result.verdict is not Verdict.MISMATCH:
        return result
    from onnxchain.comparators.locate.locate import with_culprit  # a pass never pays for this import

    return with_culprit(sides[0], sides[1], criteria, result, chain, max_memory)


def hinted_names(one: Check) -> set[str]:
    """The inputs and dimensions that the config's `inputs` speak of, if the check goes by those."""
    return {name for key in _HINTS for name in getattr(one.criteria.inputs, key) if one.shares_inputs}


def without_hints(one: Check, foreign: Set[str]) -> Check:
    """The config's inputs serve all its models, so what they say of another model is left out."""
    inputs = one.criteria.inputs
    kept: dict[str, Any] = {
        key: {name: hint for name, hint in getattr(inputs, key).items() if name not in foreign} for key in _HINTS
    }
    return replace(one, criteria=replace(one.criteria, inputs=replace(inputs, **kept)))
