"""Record the reference's outputs, and test whether they are repeatable and depend on the inputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError, listed
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.runners.array_json import pack, unpack
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.generator import Attempt, FeedGenerator
from onnxchain.runners.inputs.spec import Inputs, given_feeds
from onnxchain.runners.isolation.process import WorkerLostError
from onnxchain.runners.random_ops import noise_sources
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)
_EXACT = Tolerance(rel_l2=0)
_REPEAT_TOLERANCE = Tolerance(rel_l2=2e-5)  # allows for a backend whose order of summation varies
Outputs = dict[str, Any]
_OUTPUT_SETS = ("noisy", "unrepeatable", "unresponsive")
"""The fields of `Baseline` that are sets. JSON stores them as lists."""


@dataclass
class Baseline:
    """The feeds of a check, the reference's outputs for each feed, and which of those outputs are unreliable."""

    feeds: list[Feed]
    outputs: list[Outputs]
    noisy: set[str] = field(default_factory=set)
    """The outputs that differ from run to run."""
    unrepeatable: set[str] = field(default_factory=set)
    """The noisy outputs that differ between runs even with the same seed."""
    unresponsive: set[str] = field(default_factory=set)
    """The outputs that stay the same whatever input values are generated."""
    warnings: list[str] = field(default_factory=list)
    version: str | None = None
    """The name and version of the library that computed the outputs."""


def record(reference: Side, inputs: Inputs, candidate: Graph | None = None) -> Baseline:
    """Run the reference on the given or generated feeds, and return its baseline.

    If there is a `candidate`, generated feeds use only sizes that the candidate accepts too.
    """
    with ExitStack() as stack:
        recorder = _Recorder(reference, inputs, stack)
        return replace(recorder.record(candidate), version=recorder.version)


def is_blank(value: Any) -> bool:
    """Return whether a value is empty or contains only NaN."""
    if value is None or isinstance(value, Mapping | list | tuple):
        return all(map(is_blank, value.values() if isinstance(value, Mapping) else value or ()))
    array = np.asarray(value)
    return not array.size or (dtypes.is_float(array.dtype) and bool(np.isnan(array).all()))


class _Recorder:
    """Runs the reference to build a `Baseline`, reusing one runner where it can."""

    def __init__(self, reference: Side, inputs: Inputs, stack: ExitStack) -> None:
        self._side = reference
        self._inputs = inputs
        self._stack = stack
        self._has_random_ops = bool(noise_sources(reference.graph))
        self._runner: BaseRunner | None = None
        self.version: str | None = None

    def record(self, candidate: Graph | None) -> Baseline:
        if feeds := given_feeds(self._inputs, self._side.graph):
            baseline = Baseline(feeds, self._run_all(feeds))
            if unused := [key for key in ("dims", "shapes", "ranges", "count") if getattr(self._inputs, key)]:
                baseline.warnings.append(f"real feeds are given, so these have no effect: {', '.join(unused)}")
            self._test_repeats(baseline)
            return baseline
        generator = FeedGenerator(self._side.graph, self._inputs)
        narrowed = generator.suit(candidate) if candidate else []
        attempt, baseline = self._first_that_runs(generator)
        if narrowed:
            baseline.warnings.append(
                f"the candidate fixes sizes of {listed(narrowed, 4)} that the reference leaves free"
            )
        self._test_repeats(baseline)
        if baseline.feeds[0]:  # a model without inputs has nothing to respond to
            self._test_response(baseline, lambda number, variant: generator.feed(attempt, number, variant))
        return baseline

    def _start(self, feeds: list[Feed]) -> BaseRunner:
        """Return an active runner. A model with random ops gets a new one, so that its generators start afresh."""
        if self._runner is None or self._has_random_ops:
            self._stack.close()
            _log.info("Loading %s", self._side.name)
            self._runner = self._side.start(feeds, self._inputs.seed)
            self._stack.callback(self._runner.deactivate)
            self.version = self._runner.library_version()
        return self._runner

    def _run_all(self, feeds: list[Feed]) -> list[Outputs]:
        runner = self._start(feeds)
        _log.info("Running %s", self._side.name)
        try:
            return [runner.infer(feed, check_inputs=False) for feed in feeds]
        except WorkerLostError as error:
            error.step = self._side.name
            raise
        except BackendError as error:
            raise _RunError(f"{self._side.name}: {error}") from error

    def _first_that_runs(self, generator: FeedGenerator) -> tuple[Attempt, Baseline]:
        """Try each way of generating feeds, and return the first on which the reference runs, with its baseline."""
        first_error = None
        for attempt in generator.attempts():
            feeds = generator.feeds(attempt)
            try:
                baseline = Baseline(feeds, self._run_all(feeds))
            except _RunError as error:
                first_error = first_error or error
                if self._side.backend.builds_for_feeds:
                    self._runner = None
                continue
            if first_error:
                baseline.warnings.append(f"the reference failed on the usual generated inputs, and ran with {attempt}")
            return attempt, baseline
        raise BackendError(f"{first_error} No generated inputs work: give dims, shapes, ranges or real feeds.")

    def _test_repeats(self, baseline: Baseline) -> None:
        """Run the reference again, and fill in `baseline.noisy` and `baseline.unrepeatable`."""
        assert self._runner is not None
        feeds = baseline.feeds if self._has_random_ops else baseline.feeds[:1]
        again = [self._runner.infer(feed, check_inputs=False) for feed in feeds]
        baseline.noisy = baseline.unrepeatable = set(_differing(baseline.outputs, again, _REPEAT_TOLERANCE))
        if baseline.noisy and self._has_random_ops and self._side.backend.seeds_random_ops:
            baseline.unrepeatable = set(_differing(baseline.outputs, self._run_all(feeds), _REPEAT_TOLERANCE))

    def _test_response(self, baseline: Baseline, regenerate: Callable[[int, int], Feed]) -> None:
        """Run the reference on other input values, and fill in `baseline.unresponsive`."""
        unchanged = set(baseline.outputs[0])
        for earlier, later in zip(baseline.outputs, baseline.outputs[1:], strict=False):
            comparable = {
                n: v for n, v in later.items() if isinstance(v, np.ndarray) and v.shape == np.shape(earlier[n])
            }
            unchanged.difference_update(set(_differing([earlier], [comparable], _EXACT)) - baseline.noisy)
        # An output with few values, such as a class, may need several sets of inputs before it changes.
        for variant in range(1, 9):
            if not unchanged or (variant > 2 and len(unchanged) < len(baseline.outputs[0])):
                break
            number = 0 if baseline.noisy else (variant - 1) % len(baseline.feeds)
            try:
                new_outputs = self._run_all([regenerate(number, variant)])
            except _RunError:
                continue
            unchanged.difference_update(_differing([baseline.outputs[number]], new_outputs, _EXACT))
        baseline.unresponsive = unchanged


class _RunError(BackendError):
    """The model loaded, but failed to run on a feed."""


def _differing(first: list[Outputs], second: list[Outputs], tolerance: Tolerance) -> Iterator[str]:
    """Yield the names of the outputs that differ between two series of runs."""
    for first_run, second_run in zip(first, second, strict=False):
        for name, value in second_run.items():
            if compare_values(first_run[name], value, tolerance).verdict is not Verdict.PASS:
                yield name


def pack_baseline(baseline: Baseline, arrays: dict[str, Any]) -> dict[str, Any]:
    """Convert a baseline to JSON data, without its version. Its arrays are added to `arrays`."""

    def packed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: pack(value, arrays, name) for name, value in values.items()}

    runs = zip(baseline.feeds, baseline.outputs, strict=True)
    return {
        **{flag: sorted(getattr(baseline, flag)) for flag in _OUTPUT_SETS},
        "warnings": baseline.warnings,
        "cases": [{"feed": packed(feed), "outputs": packed(outputs)} for feed, outputs in runs],
    }


def unpack_baseline(packed: Mapping[str, Any], arrays: Mapping[str, Any], version: str | None) -> Baseline:
    """Rebuild a baseline from the JSON data and the arrays that `pack_baseline` produced."""
    feeds, outputs = (
        [{name: unpack(value, arrays) for name, value in case[key].items()} for case in packed["cases"]]
        for key in ("feed", "outputs")
    )
    flags = {flag: set(packed[flag]) for flag in _OUTPUT_SETS}
    return Baseline(feeds, outputs, warnings=list(packed["warnings"]), version=version, **flags)
