"""Measure how much slower a candidate is than its reference, and whether the difference exceeds timing noise."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from onnxchain import _system
from onnxchain.comparators.results import CheckResult, Latency
from onnxchain.comparators.verdict import Verdict
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_RISK = 1e-3  # the probability that the true median lies beyond a given end of the confidence interval
_BATCH, _MAX_ROUNDS, _MAX_SECONDS = 12, 120, 5.0
_TURN_SECONDS, _MAX_PASSES = 0.02, 20
_TRIALS = 3
_FAR = 1.1
"""If every round is beyond the limit by this factor, further rounds will not change the answer."""
_ALONE_SECONDS, _LEAST_TURNS = 0.5, 3


@dataclass(frozen=True)
class Workload:
    """The runs to time. With a `state`, a feed that lacks it continues from the run before."""

    feeds: list[Feed]
    state: Mapping[str, str] = field(default_factory=dict)
    counts_prompts: bool = True
    """Whether the runs that continue no other are timed too."""


_Timed = tuple[Side, Workload]


def with_latency(result: CheckResult, reference: _Timed, candidate: _Timed, limit: float, seed: int) -> CheckResult:
    """Time both sides, and return `result` with the latency added.

    The verdict becomes a mismatch only if the whole confidence interval of the slowdown is above `limit`.
    """
    _log.info("Timing %s against %s", result.candidate, result.reference)
    # Memory placement can make one session of a model consistently slower than another. So a slowdown counts only
    # if it recurs with new sessions.
    for trial in range(_TRIALS):
        latency = measure_latency(reference, candidate, limit, seed, swaps=bool(trial % 2))
        if latency.low <= limit:
            break
    figure = f"{latency.ratio:.3g} times as long ({latency.low:.3g} to {latency.high:.3g})"
    if latency.low > limit:
        reason = f"the candidate takes {figure}, and max_slowdown is {limit:g}"
        return replace(result, latency=latency, verdict=Verdict.MISMATCH, reason=reason)
    unsure = f"the timing is too noisy to show that max_slowdown {limit:g} holds: the candidate takes {figure}"
    return replace(result, latency=latency, warnings=result.warnings + ((unsure,) if latency.high > limit else ()))


def measure_latency(
    reference: _Timed,
    candidate: _Timed,
    limit: float,
    seed: int,
    swaps: bool = False,
    by_cpu_time: bool = False,
    is_rough: bool = False,
) -> Latency:
    """Load both sides, the candidate first if it `swaps` them, and time them in turns.

    `by_cpu_time` leaves out the time in which this process had to wait for a core. A measurement that `is_rough`
    ends early if each round is far from `limit`, so that its interval is only their range.
    """
    with ExitStack() as stack:
        sides = [reference, candidate][:: -1 if swaps else 1]
        timers = [_timer(side, stack.enter_context(side.start(w.feeds, seed)), w, by_cpu_time) for side, w in sides]
        return _measure(timers[swaps], timers[not swaps], limit, is_rough)


def measure_seconds(timed: _Timed, by_cpu_time: bool) -> float:
    """Return the mean time of a run of one side by itself, as the best of a few turns."""
    side, workload = timed
    with side.start(workload.feeds, 0) as runner:
        turn, turns, started = _timer(side, runner, workload, by_cpu_time), list[float](), time.monotonic()
        while len(turns) < _LEAST_TURNS or time.monotonic() - started < _ALONE_SECONDS:
            turns.append(turn())
    return min(turns) / sum(_counts(workload, feed) for feed in workload.feeds)


def _counts(workload: Workload, feed: Feed) -> bool:
    return workload.counts_prompts or workload.state.keys().isdisjoint(feed)


def summarize(pairs: list[tuple[float, float]], limit: float) -> Latency:
    """Compute the median slowdown from the `(reference, candidate)` seconds of each round.

    The confidence interval comes from a sign test, which assumes nothing about the distribution of the noise.
    """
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


def _measure(reference: Callable[[], float], candidate: Callable[[], float], limit: float, is_rough: bool) -> Latency:
    """Time both sides in batches of rounds, until the interval is on one side of `limit` or the budget runs out."""
    for warm_up in (reference, candidate):
        warm_up()
    pairs: list[tuple[float, float]] = []
    started = time.monotonic()
    while True:
        for _ in range(_BATCH // 2):  # each side goes first as often as the other
            first, second, third, fourth = reference(), candidate(), candidate(), reference()
            pairs += [(first, second), (fourth, third)]
            if is_rough and time.monotonic() - started > _ALONE_SECONDS:
                latency = summarize(pairs, limit)
                if not latency.low / _FAR <= limit <= latency.high * _FAR:
                    return latency
        latency = summarize(pairs, limit)
        is_over_budget = len(pairs) >= _MAX_ROUNDS or time.monotonic() - started > _MAX_SECONDS
        if is_over_budget or not latency.low <= limit < latency.high:
            return latency


def _timer(side: Side, runner: BaseRunner, workload: Workload, by_cpu_time: bool) -> Callable[[], float]:
    """Return a function that times the runner on all feeds."""

    stepper = side.stepper(side.following(workload.state)) if workload.state else None

    def one_pass() -> Iterator[float]:
        for given in workload.feeds:
            feed = stepper.follow(given, workload.state.keys().isdisjoint(given)) if stepper else given
            started = _system.cpu_clock()
            outputs = runner.infer(feed, check_inputs=False)
            used = _system.cpu_clock() - started if by_cpu_time else math.inf
            if stepper:
                stepper.carry(feed, outputs)
            if _counts(workload, given):
                yield max(min(runner.last_inference_time() or 0, used), 1e-9)

    def turn() -> float:
        """Return the seconds for all feeds. Noise only adds time, so a fast model gets the best of several runs."""
        passes, started = [], time.monotonic()
        for _ in range(_MAX_PASSES):
            passes.append(list(one_pass()))
            if time.monotonic() - started > _TURN_SECONDS:
                break
        return math.fsum(map(min, zip(*passes, strict=True)))

    return turn
