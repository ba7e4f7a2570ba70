"""The `locate` function, which adds the culprit node to a failed check."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace

from onnxchain.comparators.compare import compare_sides, open_sides
from onnxchain.comparators.criteria import Criteria, DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.culprit import Culprit
from onnxchain.comparators.judging.float16 import as_judged
from onnxchain.comparators.locate.explanation import layer_costs, make_culprit
from onnxchain.comparators.locate.failing_case import FailingCase, NotLocatedError, failed_outputs, open_case
from onnxchain.comparators.locate.loop_bodies import body_case
from onnxchain.comparators.locate.search import CulpritSearch
from onnxchain.comparators.locate.step_bisect import breaking_step
from onnxchain.comparators.locate.unfolding import unfold
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.pairing import with_common_types, with_encoders
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, OnnxchainError, one_line
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.graph.graph import graph_size
from onnxchain.runners.base import BackendLike, BaseRunner
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import Side
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)
_MIN_MEMORY = 128 << 20
_RANKING_SECONDS = 60.0


def locate(
    reference: ModelSource | BaseRunner,
    candidate: ModelSource | BaseRunner,
    *,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    reference_runner: BackendLike = None,
    candidate_runner: BackendLike = None,
    max_memory: int | None = None,
    outputs: OutputsLike = None,
    detections: DetectionsLike = None,
    roles: RolesLike = None,
    rank: int = 0,
) -> CheckResult:
    """Compare two models as `compare` does, and on a mismatch find the node where they diverge.

    The node is the result's `culprit`. If the candidate is a chain, the culprit also names the step that broke it.
    Comparing the intermediate tensors uses about `max_memory` bytes (by default 1 GB), and tensors beyond that are kept
    on disk. With `rank`, the result's `ranking` has that many layers that cost the most accuracy, even after a pass.
    """
    memory = memory_budget(max_memory)
    if rank < 0:
        raise InputError(f"rank must be a number of layers, not {rank}.")
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections, roles)
    sides = open_sides(reference, candidate, reference_runner, candidate_runner)
    return with_culprit(*sides, criteria, compare_sides(*sides, criteria), candidate, memory, rank)


def with_culprit(
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    result: CheckResult,
    chain: object = None,
    max_memory: int | None = None,
    rank: int = 0,
) -> CheckResult:
    """Return a check's result with its culprit added, or with a warning that says why none was found.

    The verdict never changes. `chain` is the loader that produced the candidate, and is bisected to find the step.
    """
    has_failed = bool(failed_outputs(result))
    memory = memory_budget(max_memory)
    goal = "name the node at fault"
    if has_failed and all(result.outputs[name].is_rounding for name in failed_outputs(result)):
        advice = (
            "rounding explains the error, so no node is at fault. `locate --rank 5` lists the layers that cost most"
        )
        result, has_failed = result if rank else replace(result, warnings=(*result.warnings, advice)), False
    if not (has_failed or (rank and result.verdict is not Verdict.ERROR and result.outputs)):
        return result
    reference, candidate = with_common_types(*with_encoders(reference, candidate, criteria.inputs))
    criteria = criteria.generating(reference.graph)
    candidate = as_judged(reference, candidate, reference.precisions({}))
    try:
        if not ((reference.traceable or isinstance(reference, TorchSide)) and candidate.traceable):
            raise NotLocatedError("that takes the graphs of both sides, and a runner has none")
        # Windows that are far larger than the weights would save little time, and take more memory than the check.
        memory = min(memory, max(graph_size(candidate.graph).bytes, _MIN_MEMORY))
        goal = goal if has_failed else "rank the layers"
        case = open_case(reference, candidate.traceable, criteria, result)
        search = None
        if has_failed:
            culprit, search = _find_culprit(case, memory)
            result = replace(result, culprit=culprit)
        if rank:
            goal = "rank the layers"
            search = search or CulpritSearch(unfold(case, memory), memory)
            result = replace(result, ranking=layer_costs(search, search.rank(rank, _RANKING_SECONDS)))
        del search
        goal = "name the step at fault"
        return replace(result, culprit=result.culprit and replace(result.culprit, step=breaking_step(case, chain)))
    except Exception as error:  # a failure to explain the mismatch must not hide the mismatch itself
        _log.debug("Locating failed", exc_info=error)
        return replace(result, warnings=(*result.warnings, f"could not {goal}: {one_line(error)}"))


def _find_culprit(case: FailingCase, memory: int) -> tuple[Culprit, CulpritSearch | None]:
    """Search the unfolded models. If the mismatch then disappears, the backend's If or function call is at fault."""
    with suppress(OnnxchainError):
        if (unfolded := unfold(case, memory)) is not case:
            return _search(unfolded, memory)
    return _search(case, memory)


def _search(case: FailingCase, memory: int) -> tuple[Culprit, CulpritSearch | None]:
    if isinstance(case.reference, TorchSide):
        from onnxchain.comparators.locate.submodules import find_submodule

        return find_submodule(case, case.reference, memory), None
    search = CulpritSearch(case, memory)
    culprit = make_culprit(search, divergence := search.find())
    loop = divergence.tensor.producer
    with suppress(OnnxchainError):  # the loop itself is then the best answer
        if loop and divergence.kind != "fusion" and (body := body_case(search, loop)):
            inner = _find_culprit(body[0], memory)[0]
            path = (*culprit.path, f"iteration {body[1]} of {loop.op} {culprit.node or culprit.tensor!r}", *inner.path)
            culprit = replace(inner, path=path, output_error=culprit.output_error)
    return culprit, search
