"""Check that a backend can build a model. This needs no hardware to run the model on."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError
from onnxchain.runners.inputs.feeds import Feed, feed_shapes
from onnxchain.runners.inputs.generated.generator import FeedGenerator
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.recurrence.recurrence import find_recurrence
from onnxchain.runners.inputs.spec import Inputs, has_real_feeds
from onnxchain.runners.isolation.isolated import build
from onnxchain.runners.isolation.process import WorkerLostError
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)


def check_builds(side: ModelSide, inputs: Inputs) -> CheckResult:
    """Build the model for the shapes of its feeds, without running it. Raise `BackendError` if that fails."""
    side.graph.validate()
    _log.info("Building %s", side.name)
    errors = []
    for feeds in _feed_choices(side, inputs):
        try:
            version = build(side.backend, side.graph, feeds)
        except WorkerLostError:
            raise
        except BackendError as error:
            errors.append(error)
            continue
        return CheckResult(
            reference="",
            candidate=side.name,
            verdict=Verdict.PASS,
            seed=inputs.seed,
            feeds=tuple(map(feed_shapes, feeds)),
            versions={"candidate": version} if version else {},
            warnings=tuple(f"it does not build for the usual generated sizes: {error}" for error in errors[:1]),
        )
    raise errors[0]


def _feed_choices(side: ModelSide, inputs: Inputs) -> Iterator[list[Feed]]:
    """Yield the sets of feeds to try building for, in order of preference."""
    if not side.backend.builds_for_feeds:
        yield []
        return
    recurrence = find_recurrence(side.graph, inputs)
    if has_real_feeds(inputs):
        yield recurrence.spanning_feeds(
            real_feeds(inputs, side.graph, recurrence.decoder), side.inputs | side.optional_inputs
        )
    else:
        generator = FeedGenerator(side.graph, inputs, recurrence.decoder)
        for attempt in (attempt for attempt in generator.attempts() if not attempt.tame):
            yield recurrence.spanning_feeds(generator.feeds(attempt), side.inputs)
