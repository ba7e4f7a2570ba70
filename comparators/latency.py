"""How much slower a candidate is than its reference, and whether that is more than noise."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from onnxchain.comparators.results import CheckResult, Latency
from onnxchain.comparators.verdict import Verdict
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_RISK = 1e-3  # that the true median lies beyond one end of the interval
_BATCH, _MAX_ROUNDS, _MAX_SECONDS = 12, 120, 5.0
_TURN_SECONDS, _MAX_PASSES = 0.02, 20
_TRIALS = 3
_Timed = tuple[Side, list[Feed]]


def with_latency(result: CheckResult, reference: _Timed, candidate: _Timed, limit: float, seed: int) -> CheckResult:
    """The result with the timing of both sides. It fails only if the candidate is beyond doubt too slow."""
    _log.info("Timing %s against %s", result.candidate, result.reference)
    # Two sessions of one model can differ for as long as they live, by where their memory fell. So a slowdown
    # counts only if it shows again with new ones.
    for trial in range(_TRIALS):
        with ExitStack() as stack:
            sides = [reference, candidate][:: -1 if trial % 2 else 1]
            turns = [_turn(stack.enter_context(side.start(feeds, seed)), feeds) for side, feeds in sides]
            found = _measure(turns[trial % 2], turns[1 - trial % 2], limit)
        if found.low <= limit:
            break
    figure = f"{found.ratio:.3g} times as long ({found.low:.3g} to {found.high:.3g})"
    if found.low > limit:
        reason = f"the candidate takes {figure}, and max_slowdown is {limit:g}"
        return replace(result, latency=found, verdict=Verdict.MISMATCH, reason=reason)
    unsure = f"the timing is too noisy to show that max_slowdown {limit:g} holds: the candidate takes {figure}"
    return replace(result, latency=found, warnings=result.warnings + ((unsure,) if found.high > limit else ()))


def summarize(pairs: list[tuple[float, float]], limit: float) -> Latency:
    """The median ratio of rounds, with the interval of a sign test, which assumes nothing of the noise's shape."""
    ratios, count = sorted(candidate / reference for reference, candidate in pairs), len(pairs)
    outside = 0
    while sum(math.comb(count, k) for k in range(outside + 2)) <= _RISK * 2**count:
        outside += 1
    return Latency(
        ratio=statistics.median(ratios),
        low=ratios[outside],
        high=ratios[-1 - outside],
        limit=limit,
        reference_seconds=statistics.median(reference for reference, _ in pairs),
        candidate_seconds=statistics.median(candidate for _, candidate in pairs),
        rounds=count,
    )


def _measure(reference: Callable[[], float], candidate: Callable[[], float], limit: float) -> Latency:
    for warm_up in (reference, candidate):
        warm_up()
    pairs: list[tuple[float, float]] = []
    started = time.monotonic()
    while True:
        for _ in range(_BATCH // 2):  # each side goes first as often as the other
            first, second, third, fourth = reference(), candidate(), candidate(), reference()
            pairs += [(first, second), (fourth, third)]
        found = summarize(pairs, limit)
        is_spent = len(pairs) >= _MAX_ROUNDS or time.monotonic() - started > _MAX_SECONDS
        if is_spent or not found.low <= limit < found.high:
            return found


def _turn(runner: BaseRunner, feeds: list[Feed]) -> Callable[[], float]:
    def once(feed: Feed) -> float:
        runner.infer(feed, check_inputs=False)
        return max(runner.last_inference_time() or 0, 1e-9)

    def turn() -> float:
        """The seconds for all feeds. Noise only adds time, so a short model is run often and its best is taken."""
        passes, started = [], time.monotonic()
        for _ in range(_MAX_PASSES):
            passes.append([once(feed) for feed in feeds])
            if time.monotonic() - started > _TURN_SECONDS:
                break
        return math.fsum(map(min, zip(*passes, strict=True)))

    return turn
