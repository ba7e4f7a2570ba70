"""Giving a failed check its culprit."""

from __future__ import annotations

import logging
from dataclasses import replace

from onnxchain.comparators.compare import Criteria, compare_sides, open_sides
from onnxchain.comparators.locate.explanation import make_culprit
from onnxchain.comparators.locate.failing_case import failed_outputs, open_case
from onnxchain.comparators.locate.search import CulpritSearch
from onnxchain.comparators.locate.step_bisect import breaking_step
from onnxchain.comparators.metrics.tolerance import ToleranceLike, parse_tolerances
from onnxchain.comparators.results import CheckResult
from onnxchain.errors import one_line
from onnxchain.loaders.base import ModelSource
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import InputsLike, as_inputs
from onnxchain.runners.side import Side
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)


def locate(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: str | Backend | None = None,
    candidate_runner: str | Backend | None = None,
    max_memory: int | None = None,
) -> CheckResult:
    """As `compare`, and on a mismatch the result's `culprit` names the node where the sides part.

    If the candidate is a chain, it also names the step. Comparing the layers takes about `max_memory` bytes (by
    default 1 GB), and room on disk for the tensors beyond that.
    """
    memory = memory_budget(max_memory)
    criteria = Criteria(as_inputs(inputs), parse_tolerances(tolerance), mask)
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
    """The result of a check with its culprit, or with a warning that says why there is none. The verdict stays."""
    if not failed_outputs(result):
        return result
    try:
        case = open_case(reference, candidate, criteria, result)
        search = CulpritSearch(case, memory_budget(max_memory))
        culprit = make_culprit(search, search.find())
        del search
        result = replace(result, culprit=culprit)
        return replace(result, culprit=replace(culprit, step=breaking_step(case, chain)))
    except Exception as error:  # the mismatch is the news, and no trouble in explaining it may take its place
        _log.debug("Locating failed", exc_info=error)
        warning = f"could not name the {'step' if result.culprit else 'node'} at fault: {one_line(error)}"
        return replace(result, warnings=(*result.warnings, warning))
