"""Checking a candidate at the sizes that it frees: those that are dynamic in it and fixed in the reference."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, describe_shapes, feed_shapes, is_fixed
from onnxchain.runners.inputs.generated.generator import Attempt, FeedGenerator
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.side import ModelSide, Side

COPIES = 3
"""How many feeds are stacked into a batch."""
_LENGTH_NAME = re.compile(r"(?i).*(seq|len|time|frame|token|sample).*|t|s|l")


def freed_axes(reference: Side, candidate: Side) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return the batch axis of each input whose batch the candidate frees, and the other axes that it frees."""
    batch: dict[str, int] = {}
    others: dict[str, list[int]] = {}
    for name, (_, shape) in candidate.inputs.items():
        fixed = reference.inputs[name].shape if name in reference.inputs else None
        for axis, (old, new) in enumerate(zip(fixed or (), shape or (), strict=False)):
            if is_fixed(old) and old and not is_fixed(new):
                is_first = axis == 0 and (old == 1 or (len(shape or ()) > 1 and new in (None, "N", "n", "B", "b")))
                is_batch = "batch" in str(new).lower() or (is_first and not _LENGTH_NAME.fullmatch(str(new)))
                if is_batch and name not in batch:
                    batch[name] = axis
                else:
                    others.setdefault(name, []).append(axis)
    return batch, others


@dataclass(frozen=True)
class InBatch(ModelSide):
    """A side that runs each feed as the last of a batch, and returns that part of its outputs."""

    axes: Mapping[str, int] = field(default_factory=dict)

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        inner = super().start([*feeds, *(_stacked(feed, self.axes, True) for feed in feeds)], seed)
        runner = _InBatchRunner(inner, self.axes)
        runner.activate()
        return runner


class _InBatchRunner(BaseRunner):
    def __init__(self, inner: BaseRunner, axes: Mapping[str, int]) -> None:
        super().__init__(prefix=inner.name)
        self._inner, self._axes = inner, axes

    def activate_impl(self) -> None:
        pass

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._inner.get_input_metadata()

    def infer_impl(self, feed_dict: Feed) -> dict[str, Any]:
        alone = self._inner.infer(feed_dict, check_inputs=False)
        size = next(feed_dict[name].shape[axis] for name, axis in self._axes.items())
        # The size of an output may depend on the values, so equal samples are tried too.
        for varies in True, False:
            together = self._inner.infer(_stacked(feed_dict, self._axes, varies), check_inputs=False)
            parts = {name: _last_part(value, alone[name], size) for name, value in together.items()}
            if feed_shapes(parts) == feed_shapes(alone):
                break
        return parts

    def deactivate_impl(self) -> None:
        self._inner.deactivate()


def _stacked(feed: Feed, axes: Mapping[str, int], varies: bool) -> Feed:
    """Return a batch that ends with a feed. The samples before it have its values in another order, if it `varies`."""

    def stack(value: Any, axis: int) -> Any:
        others = (np.roll(value, varies * (1 + value.size // 3) * i) for i in range(1, COPIES))
        return np.concatenate([*others, value], axis)

    return feed | {name: stack(feed[name], axis) for name, axis in axes.items() if name in feed}


def _last_part(value: Any, alone: Any, size: int) -> Any:
    """Return the last sample's part of an output, whose batch is on its first axis or on one of the batch's `size`."""
    if isinstance(value, list) and len(value) == COPIES * len(alone):
        return value[-len(alone) :]
    if not isinstance(value, np.ndarray) or value.ndim != alone.ndim:
        return value
    grown = [axis for axis in range(value.ndim) if value.shape[axis] != alone.shape[axis]]
    is_stacked = len(grown) == 1 and value.shape[grown[0]] == COPIES * alone.shape[grown[0]]
    if not is_stacked or (grown[0] and alone.shape[grown[0]] != size):
        return value
    return np.split(value, COPIES, grown[0])[-1]


def at_other_sizes(result: CheckResult, candidate: ModelSide, axes: Mapping[str, list[int]], seed: int) -> CheckResult:
    """Run the candidate at other sizes of the axes that it frees. No reference can tell whether it is right there."""
    first = result.feeds[0]
    failure = ""
    for scale in 2, 0.5:
        generator = FeedGenerator(candidate.graph, Inputs(seed=seed))
        sizes = {
            (n, i): max(int(s * scale), 1) if i in axes.get(n, ()) else s for n in first for i, s in enumerate(first[n])
        }
        free = set(generator.plan.free_axes())
        shapes = generator.shapes(Attempt(), 0, {axis: size for axis, size in sizes.items() if axis in free})
        feed = generator.feed(Attempt(), 0, 0, shapes)
        try:
            with candidate.start([feed], seed) as runner:
                runner.infer(feed, check_inputs=False)
        except BackendError as error:
            failure = (
                failure
                or f"the candidate frees sizes that the reference fixes, and fails on {describe_shapes(feed)}: {error}"
            )
        else:
            if any(shapes[name] != first[name] for name in axes if name in first):
                return result
    return replace(result, verdict=Verdict.MISMATCH, reason=failure) if failure else result
