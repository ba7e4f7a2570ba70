"""Running one check of a config on models that are already built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxchain.comparators.build_check import check_builds
from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.goldens import check_golden
from onnxchain.comparators.reference.recording import Recorder, record
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline import crashes
from onnxchain.pipeline.config.checks import Check, GoldenFile, ModuleReference
from onnxchain.pipeline.loaded_model import LoadedModel
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.side import ModelSide, Side


def sides_of(check: Check, models: Sequence[LoadedModel]) -> list[ModelSide]:
    """Return a `ModelSide` for each side of a check, given the model that was built for each."""
    return [ModelSide(str(side), model.graph, side.backend) for side, model in zip(check.sides, models, strict=True)]


def run_check(check: Check, sides: Sequence[ModelSide], chain: Any, recorder: Recorder) -> CheckResult:
    """Run a check of any kind. `chain` is the candidate's chain, which is searched for the step behind a mismatch."""
    if check.reference is None:
        return check_builds(sides[0], check.criteria.inputs)
    if isinstance(check.reference, GoldenFile):
        return check_golden(check.reference.name, check.reference.path, sides[0], check.criteria, check.records)
    both: Sequence[Side] = sides
    if isinstance(check.reference, ModuleReference):
        both = TorchSide.open(check.reference.module, sides[0].graph, check.reference.name), sides[0]
    return check_and_locate(both, check.criteria, chain, check.locate, recorder, check.max_memory, check.rank)


def check_and_locate(
    sides: Sequence[Side],
    criteria: Criteria,
    chain: Any,
    locate: bool,
    recorder: Recorder = record,
    max_memory: int | None = None,
    rank: int = 0,
) -> CheckResult:
    """Compare two sides. If they mismatch and `locate` is true, add the node that causes it to the result."""
    result = compare_sides(sides[0], sides[1], criteria, recorder)
    if not locate or not (rank or result.verdict is Verdict.MISMATCH):
        return result
    from onnxchain.comparators.locate.locate import with_culprit  # imported late, as a pass does not need it

    try:
        with crashes.unit("locate"):
            return with_culprit(sides[0], sides[1], criteria, result, chain, max_memory, rank)
    except crashes.CrashError as error:
        return replace(result, warnings=(*result.warnings, f"could not name the node at fault: {error}"))
