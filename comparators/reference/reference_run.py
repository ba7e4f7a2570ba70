"""Running the reference on one feed, and on the runs that follow it with state fed back."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from onnxchain.comparators.reference.baseline import Outputs, Sample
from onnxchain.comparators.reference.coverage import Coverage
from onnxchain.errors import BackendError
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.inputs.recurrence.recurrence import Recurrence
from onnxchain.runners.inputs.recurrence.stepper import Redraw
from onnxchain.runners.isolation.process import WorkerLostError
from onnxchain.runners.side import Side

_log = logging.getLogger(__name__)


class RunError(BackendError):
    """The model loaded, but failed to run on a feed."""


class ReferenceRun:
    """The reference's runner, which turns feeds into samples."""

    def __init__(self, side: Side, recurrence: Recurrence, seed: int, keeps: Callable[[str], bool]) -> None:
        """`keeps` says which outputs belong in a sample."""
        self.coverage = Coverage(side)
        self._side, self._recurrence, self._seed, self._keeps = self.coverage.side, recurrence, seed, keeps
        self._inputs = side.inputs | side.optional_inputs
        self.has_random_ops = len(side.noise) > 1
        self._runner: BaseRunner | None = None
        self._spanning: list[Feed] = []
        self._stepper = side.stepper(recurrence)
        self.version: str | None = None
        self.placement_warnings: list[str] = []
        self.longest_seconds = 0.0
        """The time of the slowest run so far, apart from the first, which warms the runner up."""

    def prepare(self, feeds: Iterable[Feed]) -> None:
        """Announce the feeds to come. They are read only if the backend has to know their shapes in advance."""
        if self._side.builds_for_feeds:
            self.close()
            self._spanning = self._recurrence.spanning_feeds(feeds, self._inputs)

    def reset(self) -> None:
        """Make the next run the first one, as far as random ops and a runner's own state are concerned."""
        self._stepper.reset()
        if self.has_random_ops or self._side.may_keep_state:
            self.close()

    def close(self) -> None:
        if self._runner is not None:
            self._runner.deactivate()
        self._runner = None

    def once(self, feed: Feed) -> Outputs:
        """Run a complete feed, and return all outputs, also those that `coverage` observes."""
        is_warm = self._runner is not None
        if self._runner is None:
            _log.info("Loading %s", self._side.name)
            self._runner = self._side.start(self._spanning or [self._adapted(feed)], self._seed)
            self.version = self._runner.library_version()
            self.placement_warnings = [f"in the reference, {text}" for text in self._runner.placement_warnings()]
            _log.info("Running %s", self._side.name)
        _log.debug("Running %s", self._side.name)
        started = time.perf_counter()
        try:
            outputs = self._runner.infer(self._adapted(feed), check_inputs=False)
        except WorkerLostError as error:
            error.step = self._side.name
            raise
        except BackendError as error:
            raise RunError(f"{self._side.name}: {error}") from error
        if is_warm:
            self.longest_seconds = max(self.longest_seconds, time.perf_counter() - started)
        return outputs

    def kept(self, outputs: Outputs) -> Outputs:
        return {n: value for n, value in outputs.items() if self._keeps(n) and n not in self.coverage.extra_outputs}

    def samples(self, first: Sample, redraw: Redraw | None = None) -> Iterator[Sample]:
        """Run the feed of a sample that has no outputs yet, and then the runs that follow it."""
        for feed, outputs, step in self._stepper.lead(first.feed, self.once, redraw, first.chunk):
            self.coverage.observe(outputs)
            labels = None if self._recurrence.decoder and step else first.labels
            yield replace(first, feed=feed, outputs=self.kept(outputs), step=step, labels=labels)

    def _adapted(self, feed: Feed) -> Feed:
        return adapt_to(feed, self._inputs) if self._inputs else feed
