"""`assert_models_agree`, for comparing two models in a test."""

from __future__ import annotations

from onnxchain.comparators.compare import open_sides
from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import CheckResult
from onnxchain.loaders.base import ModelSource
from onnxchain.pipeline.execution.checks import check_and_locate
from onnxchain.pipeline.reports.text import check_text
from onnxchain.runners.base import BackendLike, BaseRunner
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.roles.role import RolesLike


def assert_models_agree(
    reference: ModelSource | BaseRunner,
    candidate: ModelSource | BaseRunner,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: BackendLike = None,
    candidate_runner: BackendLike = None,
    max_slowdown: float | None = None,
    locate: bool = True,
    outputs: OutputsLike = None,
    detections: DetectionsLike = None,
    roles: RolesLike = None,
) -> CheckResult:
    """Compare two models as `compare` does, and raise `AssertionError` unless the check passes.

    The error message has the table of output errors and, after a mismatch, the node that causes it.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    sides = open_sides(reference, candidate, reference_runner, candidate_runner)
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections, roles, max_slowdown)
    result = check_and_locate(sides, criteria, candidate, locate)
    if not result:
        raise AssertionError(f"{result.verdict.value}: {result.reason}\n\n{check_text(result)}")
    return result
