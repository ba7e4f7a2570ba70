"""Narrow a failed check to a single feed, on which `locate` and `reduce` then work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxchain.comparators.baseline import record
from onnxchain.comparators.compare import Criteria
from onnxchain.comparators.locate.layer_errors import error_of
from onnxchain.comparators.masks import masks_for
from onnxchain.comparators.metrics.precision import preset_of
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.pairing import pair
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.side import Side


class NotLocatedError(OnnxchainError):
    """No node can be blamed for a mismatch. The message says why."""


@dataclass(frozen=True)
class FailingCase:
    """The two sides of a failed check, with one feed on which they disagree."""

    reference: Side
    """The reference, whose outputs include every tensor that the candidate is compared with or takes as an input."""
    candidate: Side
    number: int
    """The index of the feed in the original check."""
    feed: Feed
    candidate_feed: Feed
    expected: Mapping[str, Any]
    """The reference's value for each output that failed."""
    keeps: Mapping[str, Array | None]
    """For each output that failed, the positions to compare, or None for all of them."""
    tolerances: Mapping[str, Tolerance]
    """The tolerance of each output that failed. The key `""` covers all other tensors."""
    mask: str | None
    seed: int

    @property
    def limit(self) -> float:
        """The approximate relative error that the check allows."""
        limits = (tolerance.rel_l2 or tolerance.rtol for name, tolerance in self.tolerances.items() if name)
        return min(filter(None, limits), default=1e-4)

    @property
    def criteria(self) -> Criteria:
        """The criteria that repeat the check on this feed alone."""
        return Criteria(Inputs(seed=self.seed, feeds=[self.feed]), self.tolerances, self.mask)

    def judge(self, expected: Callable[[str], Any], got: Callable[[str], Any]) -> tuple[bool, float]:
        """Compare other values for the failed outputs. Return whether any mismatches, and the largest error."""
        results = [compare_values(expected(n), got(n), self.tolerances[n], self.keeps[n]) for n in self.expected]
        return any(result.verdict is Verdict.MISMATCH for result in results), max(map(error_of, results))


def failed_outputs(result: CheckResult) -> list[str]:
    """Return the names of the outputs that mismatch."""
    return [name for name, output in result.outputs.items() if output.verdict is Verdict.MISMATCH]


def open_case(reference: Side, candidate: Side, criteria: Criteria, result: CheckResult) -> FailingCase:
    """Rerun the reference, and build the case for the first feed on which the first mismatching output failed."""
    failed = [name for name in failed_outputs(result) if name in candidate.outputs]
    if not failed:
        raise NotLocatedError("the models differ in their inputs or outputs, which `onnxchain diff` lists")
    number = result.outputs[failed[0]].feed or 0
    pairing = pair(reference, candidate)
    default = criteria.with_default(preset_of(reference), preset_of(candidate)).tolerances[""]
    reference = reference.exposing(pairing.outputs + pairing.inner_inputs)
    baseline = record(reference, criteria.inputs, candidate.graph)
    feed, outputs = baseline.feeds[number], baseline.outputs[number]
    return FailingCase(
        reference,
        candidate,
        number,
        feed,
        pairing.feed_for(candidate, feed, outputs),
        {name: outputs[name] for name in failed},
        {name: masks_for(baseline, name, criteria.mask, candidate.graph)[number] for name in failed},
        {"": default} | {name: criteria.tolerances.get(name, default) for name in failed},
        criteria.mask,
        criteria.inputs.seed,
    )
