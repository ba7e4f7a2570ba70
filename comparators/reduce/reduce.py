"""The `reduce` function, which shrinks a failure and writes the smallest reproducer to a folder."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from onnxchain.comparators.compare import compare_sides, open_sides, prepare_reference
from onnxchain.comparators.criteria import Criteria, DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.locate.failing_case import NotLocatedError, open_case
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.reduce.crashes import Crash, find_crash, reduce_crash
from onnxchain.comparators.reduce.mismatches import reduce_mismatch
from onnxchain.comparators.reduce.reproducer import CONFIG, Reproducer, require_safe_to_write, write_reproducer
from onnxchain.comparators.reference.recording import record
from onnxchain.comparators.verdict import Verdict
from onnxchain.comparators.verify import InconclusiveError
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.runners.base import Backend, BackendLike, as_backend
from onnxchain.runners.inputs.generated.generator import generate_feeds
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)
_SAVE_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """The result of `reduce`: the smallest model found that still reproduces the failure."""

    config: Path
    """The config that reproduces the failure with `onnxchain run`. The models and the feed are in the same folder."""
    verdict: Verdict
    """`mismatch`, or `error` for a model that does not build or run."""
    reason: str
    """How the reduced model fails."""
    op_types: tuple[str, ...]
    """The op types of the remaining nodes, except Constant nodes."""
    nodes_before: int


def reduce(
    reference: ModelSource | None,
    candidate: ModelSource,
    folder: FilePath,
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
) -> Reduction:
    """Reduce a mismatch, or a failure to build or run, to a small reproducer, and write that to `folder`.

    `reference` is needed only for a mismatch, and may otherwise be None. The keyword arguments are the same as for
    `locate`. If the search is interrupted, the folder holds the best result so far.
    """
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections, roles)
    source = candidate if reference is None else reference
    first, second = (side.traceable for side in open_sides(source, candidate, reference_runner, candidate_runner))
    if not (first and second):
        raise InputError("reduce cuts models apart, so it needs models and not runners.")
    return reduce_sides(None if reference is None else first, second, criteria, Path(folder), max_memory)


def reduce_sides(
    reference: ModelSide | None, candidate: ModelSide, criteria: Criteria, folder: Path, max_memory: int | None
) -> Reduction:
    """Reduce the failure of loaded sides, as `reduce` does."""
    folder, memory = folder.expanduser(), memory_budget(max_memory)
    require_safe_to_write(folder, [side for side in (reference, candidate) if side is not None])
    candidate.graph.validate()
    if reference is None:
        crash = find_crash(candidate, generate_feeds(candidate.graph, criteria.inputs), criteria.inputs.seed)
        if crash is None:
            raise InputError(f"{candidate.name} builds and runs, so there is nothing to reduce. Give a reference.")
        return _reduce_crash(crash, [], folder, memory)
    try:
        result = compare_sides(reference, candidate, criteria)
    except BackendError:
        if (crash := _crash_of(reference, candidate, criteria)) is None:
            raise
        return _reduce_crash(crash, [reference.backend], folder, memory)
    if result.verdict is Verdict.INCONCLUSIVE:
        raise InconclusiveError(f"inconclusive: {result.reason}", result)
    if result:
        raise InputError(f"{candidate.name} agrees with {reference.name}, so there is nothing to reduce.")
    try:
        case = open_case(reference, candidate, criteria, result)
    except NotLocatedError as error:
        raise InputError(f"there is nothing to reduce: {error}.") from error
    whole = Reproducer(case.reference_model, candidate, case.criteria, result.reason or "")
    # This reads no weights, since copies of a graph share their weight tokens.
    is_one_model = reference.graph.snapshot() == candidate.graph.snapshot()
    return _search(whole, Verdict.MISMATCH, folder, lambda offer: reduce_mismatch(case, memory, offer, is_one_model))


def _crash_of(reference: ModelSide, candidate: ModelSide, criteria: Criteria) -> Crash | None:
    """Find the crash that stopped a check, whether the reference or the candidate caused it."""
    exposed, pairing, request = prepare_reference(reference, candidate, criteria)
    try:
        with closing(record(exposed, replace(request, cache_by_value=["*"]))) as baseline:
            stepper = candidate.stepper(candidate.following(baseline.state))
            feeds = (sample.feed_with(pairing.inner_inputs) | feed for sample, feed in baseline.with_state())
            return find_crash(candidate, map(stepper.follow, feeds), criteria.inputs.seed)
    except BackendError:
        return find_crash(reference, generate_feeds(reference.graph, criteria.inputs), criteria.inputs.seed)


def _reduce_crash(crash: Crash, fallbacks: list[Backend], folder: Path, memory: int) -> Reduction:
    search = functools.partial(reduce_crash, crash, [*fallbacks, as_backend(None)], memory)
    return _search(crash.reproducer(), Verdict.ERROR, folder, search)


def _search(
    whole: Reproducer, verdict: Verdict, folder: Path, search: Callable[[Callable[[Reproducer], None]], None]
) -> Reduction:
    """Run a search, and make sure that its smallest reproducer is written to the folder however the search ends."""
    best, saved, due = whole, whole, time.monotonic() + _SAVE_SECONDS

    def offer(found: Reproducer) -> None:
        nonlocal best, saved, due
        if best is whole or len(found.nodes) < len(best.nodes):
            best = found
            _log.info("Down to %d of %d nodes", len(best.nodes), len(whole.nodes))
        if best is not saved and time.monotonic() > due:  # save periodically, in case the process is killed
            write_reproducer(best, folder)
            saved, due = best, time.monotonic() + _SAVE_SECONDS

    try:
        search(offer)
    except NotLocatedError as error:
        _log.warning("could not reduce the models, so they are written in full: %s", error)
    except BaseException:
        if best is not saved:
            write_reproducer(best, folder)
        if best is not whole:
            _log.warning("stopped early. The best result so far has %d nodes: %s", len(best.nodes), folder / CONFIG)
        raise
    write_reproducer(best, folder)
    return Reduction(
        config=folder / CONFIG,
        verdict=verdict,
        reason=best.reason,
        op_types=tuple(best.nodes),
        nodes_before=len(whole.nodes),
    )
