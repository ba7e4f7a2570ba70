"""The search within one form of a model: raise the fewest nodes to a higher precision, then confirm."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.judgement import Judgement
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.pairing import pair
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.verdict import Verdict
from onnxchain.comparators.verify import InconclusiveError
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph.passes import Raised
from onnxchain.runners.precision import Precision
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_MAX_ROUNDS = 24
"""Each round removes a large share of the error, so a search that needs more will not get there."""
_MAX_RELEASES = 8
"""How many trials go into lowering nodes again, which gains little."""
_V = TypeVar("_V")


@dataclass(frozen=True)
class KeepReason:
    """Why a node stays in a higher precision."""

    reason: str
    with_weights: bool = False
    """Whether the node's weights stay in float32 too."""
    is_for_range: bool = False
    """Whether the node is kept because its values overflow, or nearly do."""


KeptNodes = Mapping[str, KeepReason]
"""The nodes to keep in a higher precision, by the name of their first output."""


class Budget:
    """The time that a search may take, from now on."""

    def __init__(self, seconds: float | None) -> None:
        self._end = time.monotonic() + (math.inf if seconds is None else seconds)

    @staticmethod
    def require_valid(seconds: float | None) -> None:
        if seconds is not None and not seconds > 0:
            raise InputError(f"budget must be a number of seconds above 0, not {seconds}.")

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)


@dataclass(frozen=True)
class Trial(Generic[_V]):
    """A variant of the model, with the result of checking it."""

    keeps: KeptNodes
    variant: _V
    result: CheckResult

    @property
    def error_ratio(self) -> float:
        """The largest output error divided by its limit. A value above 1 fails the check."""
        return max(map(error_ratio, self.result.outputs.values()), default=math.inf)


@dataclass(frozen=True)
class Outcome(Generic[_V]):
    """The end of a search. Its trial's result is that on fresh feeds, if there were any."""

    trial: Trial[_V]
    confirmed_on: str | None = None
    """`given` or `generated`: the kind of the fresh feeds."""
    failure: str | None = None


class Search(Generic[_V]):
    """A subclass says how to build a variant, and which nodes to raise next."""

    margin = 0.8
    """The fraction of the tolerance that the tuning feeds may use. The rest is headroom for other feeds."""
    preset = Precision.FP16
    """The default tolerance."""

    def __init__(self, reference: ModelSide, criteria: Criteria, budget: Budget) -> None:
        self.reference, self.criteria, self.budget = reference, criteria, budget
        self._trials = deque[tuple[Baseline, Trial[_V]]](maxlen=_MAX_RELEASES + 1)
        """A search goes on from one of its latest trials, after that has failed on fresh feeds."""

    def build(self, keeps: KeptNodes) -> _V:
        raise NotImplementedError

    def side(self, variant: _V) -> ModelSide:
        """Return the side on which a variant's error is measured."""
        raise NotImplementedError

    def propose(self, baseline: Baseline, trial: Trial[_V]) -> KeptNodes:
        """Return more nodes to keep, or none if that would not help."""
        raise NotImplementedError

    def is_worthwhile(self, variant: _V) -> bool:
        """Return whether enough of a variant is in the low precision. The original meets any tolerance."""
        raise NotImplementedError

    def raised(self, keeps: KeptNodes) -> Raised:
        """Return the `raise_nodes` with which a plain step builds the same variant."""
        return {key: "float" if keep.with_weights else "weights" for key, keep in keeps.items()}

    def validate(self, baseline: Baseline, variant: _V) -> CheckResult:
        return self.judge(baseline, self.side(variant))

    def validation_sets(self, data: DataSplit) -> Iterator[Baseline]:
        return data.validation_sets()

    def learn_from(self, tuning: Baseline, failed: Baseline, trial: Trial[_V]) -> Baseline:
        """Return the feeds to tune on, after a trial has failed on fresh ones."""
        return tuning.with_samples(DataSplit.joined(tuning, failed))

    def run(self, data: DataSplit, keeps: KeptNodes) -> Outcome[_V]:
        """Tune, starting with the nodes in `keeps`, and confirm on feeds that were not tuned on."""
        tuning = data.tuning
        first = trial = self.tune(tuning, keeps)
        for validation in self.validation_sets(data) if trial.result else ():
            try:
                checked = Trial(trial.keeps, trial.variant, self.validate(validation, trial.variant))
                if checked.result:
                    return Outcome(checked, "generated" if validation.is_generated else "given")
                if not self.budget.left:
                    break
                tuning = self.learn_from(tuning, validation, checked)
                trial = self.tune(tuning, trial.keeps)
            except InconclusiveError:
                if data.has_held_out_feeds:
                    raise
                break
            if not trial.result:
                break
        if first.result and not data.has_held_out_feeds:
            # With a single real feed, generated ones are only a second opinion, and may be nothing like real data.
            trial = Trial(first.keeps, first.variant, self.validate(data.tuning, first.variant))
            if trial.result:
                return Outcome(trial)
        if trial.result:
            return Outcome(checked, failure="reaches the tolerance on the tuning feeds, but not on new ones")
        return Outcome(trial, failure=f"cannot reach the tolerance{'' if self.budget.left else ' within the budget'}")

    def tune(self, baseline: Baseline, keeps: KeptNodes) -> Trial[_V]:
        """Return the best variant found. It may still fail the check."""
        trial, added = self.trial(baseline, keeps), list[KeptNodes]()
        while trial.error_ratio > self.margin and len(added) < _MAX_ROUNDS and self.budget.left:
            if not (more := self.propose(baseline, trial)):
                break
            better = self.trial(baseline, {**trial.keeps, **more})
            if not self.is_worthwhile(better.variant) or (trial.result and not better.result and not self.budget.left):
                break
            trial = better
            added.append(more)
        return self._release(baseline, trial, keeps, added) if trial.result else trial

    def trial(self, baseline: Baseline, keeps: KeptNodes) -> Trial[_V]:
        for earlier, trial in self._trials:
            if earlier is baseline and trial.keeps == keeps:
                return trial
        variant = self.build(keeps)
        trial = Trial(keeps, variant, self.judge(baseline, self.side(variant)))
        _log.info("With %d nodes in a higher precision, %s", len(keeps), _progress(trial.result))
        self._trials.append((baseline, trial))
        return trial

    def judge(self, baseline: Baseline, side: ModelSide) -> CheckResult:
        """Check a side against a baseline. A backend error gives `ERROR`, and an inconclusive check raises."""
        try:
            pairing = pair(self.reference, side).selecting(self.criteria.outputs)
            presets = {"": self.preset}
            result = Judgement(self.reference, baseline, side, pairing, self.criteria, presets, self.preset).run()
        except BackendError as error:  # an overflow can lead to an invalid size or index
            return CheckResult(reference="", candidate=side.name, verdict=Verdict.ERROR, reason=str(error))
        if result.verdict is Verdict.INCONCLUSIVE:
            raise InconclusiveError(f"inconclusive: {result.reason}", result)
        return result

    def _release(self, baseline: Baseline, trial: Trial[_V], fixed: KeptNodes, added: list[KeptNodes]) -> Trial[_V]:
        """Lower nodes again where later rounds made it unnecessary to keep them.

        The nodes of each round are tried as a group. If only a few nodes were kept, they are tried one at a time.
        """
        names = [name for name in trial.keeps if name not in fixed]
        groups = [[name] for name in names] if 1 < len(names) <= _MAX_RELEASES else [list(each) for each in added[:-1]]
        for group in groups[:_MAX_RELEASES]:
            # A node that is near overflow stays, even if these feeds pass without that.
            if not self.budget.left or any(trial.keeps[name].is_for_range for name in group if name in trial.keeps):
                continue
            leaner = self.trial(baseline, {n: keep for n, keep in trial.keeps.items() if n in fixed or n not in group})
            if leaner.result and leaner.error_ratio <= max(self.margin, trial.error_ratio):
                trial = leaner
        return trial


def error_ratio(output: OutputResult) -> float:
    """Return an output's error divided by its limit, or infinity if it fails for another reason."""
    ratio = output.usage or 0.0
    return ratio if output.verdict is Verdict.PASS or ratio > 1 else math.inf


def _progress(result: CheckResult) -> str:
    usage = max((output.usage or 0 for output in result.outputs.values()), default=0)
    return result.reason or f"the error is {usage:.0%} of its limit"
