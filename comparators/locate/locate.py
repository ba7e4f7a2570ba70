"""The `locate` function, which adds the culprit node to a failed check."""

from __future__ import annotations

import logging
from dataclasses import replace

from onnxchain.comparators.compare import compare_sides, open_sides
from onnxchain.comparators.criteria import Criteria, DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.locate.explanation import make_culprit
from onnxchain.comparators.locate.failing_case import NotLocatedError, failed_outputs, open_case
from onnxchain.comparators.locate.search import CulpritSearch
from onnxchain.comparators.locate.step_bisect import breaking_step
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import CheckResult
from onnxchain.errors import one_line
from onnxchain.loaders.base import ModelSource
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.side import ModelSide, Side
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)


def locate(
    reference: ModelSource | BaseRunner,
    candidate: ModelSource | BaseRunner,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: str | Backend | None = None,
    candidate_runner: str | Backend | None = None,
    max_memory: int | None = None,
    outputs: OutputsLike = None,
    detections: DetectionsLike = None,
) -> CheckResult:
    """Compare two models as `compare` does, and on a mismatch find the node where they diverge.

    The node is the result's `culprit`. If the candidate is a chain, the culprit also names the step that broke it.
    Comparing the intermediate tensors uses about `max_memory` bytes (by default 1 GB), and tensors beyond that are kept
    on disk.
    """
    memory = memory_budget(max_memory)
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections)
    sides = open_sides(reference, candidate, reference_runner, candidate_runner)
    return with_culprit(*sides, criteria, compare_sides(*sides, criteria), candidate, memory)


def with_culprit(
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    result: CheckResult,
    chain: object = None,
    max_memory: int | None = None,
) -> CheckResult:
    """Return a check's result with its culprit added, or with a warning that says why none was found.

    The verdict never changes. `chain` is the loader that produced the candidate, and is bisected to find the step.
    """
    if not failed_outputs(result):
        return result
    try:
        if not (isinstance(reference, ModelSide) and isinstance(candidate, ModelSide)):
            raise NotLocatedError("that takes the graphs of both sides, and a runner has none")
        case = open_case(reference, candidate, criteria, result)
        search = CulpritSearch(case, memory_budget(max_memory))
        culprit = make_culprit(search, search.find())
        del search
        result = replace(result, culprit=culprit)
        return replace(result, culprit=replace(culprit, step=breaking_step(case, chain)))
    except Exception as error:  # a failure to explain the mismatch must not hide the mismatch itself
        _log.debug("Locating failed", exc_info=error)
        warning = f"could not name the {'step' if result.culprit else 'node'} at fault: {one_line(error)}"
        return replace(result, warnings=(*result.warnings, warning))
