"""All metrics of one output, and the result that they give together."""

from __future__ import annotations

import math
from dataclasses import replace

from onnxchain.comparators.judging.output_plan import OutputPlan
from onnxchain.comparators.metrics.class_scores import ClassAgreement, PerplexityRatio
from onnxchain.comparators.metrics.closeness import Closeness
from onnxchain.comparators.metrics.metric import Metric, Observation, UserMetric
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.task_metrics import AccuracyDrop, Agreement, MeanCosine, Psnr
from onnxchain.comparators.metrics.tolerance import TASK_LIMITS
from onnxchain.comparators.metrics.values import is_blank
from onnxchain.comparators.verdict import Verdict

_LATER_SLACK = 3
"""A few single tokens may be this many times as far off as the mean of all prompts."""


class OutputJudge(Metric):
    """Judges one output by its plan."""

    def __init__(self, plan: OutputPlan, *, counts_later_runs: bool) -> None:
        """Without `counts_later_runs`, the task metrics are those of the prompts alone.

        The tokens that are run after a prompt to test the cache then have figures of their own, in `later_result`.
        """
        tolerance, self._plan = plan.tolerance, plan
        is_homogeneous = plan.scores is not None and plan.scores.is_certain and tolerance.worst_column is None
        self.closeness = Closeness(
            tolerance, exact=not self._has_task_limits, columns=not is_homogeneous, shift_axis=plan.shift_axis
        )
        self._metrics = self._task_metrics()
        self._later: list[Metric] | None = None if counts_later_runs else self._lenient_metrics()
        self.is_blank = True
        """Whether the reference has been empty or NaN in every run."""

    def update(self, observation: Observation) -> None:
        if self.is_blank:
            keep = observation.keep
            self.is_blank = is_blank(observation.reference if keep is None else observation.reference[keep])
        self.closeness.update(observation)
        for metric in self._metrics if self._later is None or not observation.step else self._later:
            metric.update(observation)

    def result(self) -> OutputResult:
        tolerance, close = self._plan.tolerance, self.closeness.result()
        if not tolerance.limits():  # the user's own metrics alone decide, also about shapes
            close = replace(close, verdict=Verdict.PASS, reason=None, feed=None, step=None)
        results = [metric.result() for metric in self._metrics]
        # A difference in form explains all else. Otherwise the task metrics say more than an L2 error.
        result = merge([close, *results] if close.rel_l2 is None else [*results, close])
        if result.verdict is Verdict.MISMATCH and result.feed is None:
            result = replace(result, worst_feed=self.closeness.worst_feed)
        return replace(result, tolerance=tolerance if result.tolerance or self._has_task_limits else None)

    def later_result(self) -> OutputResult:
        """Return the figures of the runs after the first, if they were kept apart."""
        return merge(
            result for metric in self._later or () if (result := metric.result()).verdict is not Verdict.INCONCLUSIVE
        )

    @property
    def _has_task_limits(self) -> bool:
        return bool(self._plan.tolerance.metrics or set(TASK_LIMITS) & set(self._plan.tolerance.limits()))

    def _task_metrics(self) -> list[Metric]:
        tolerance, scores = self._plan.tolerance, self._plan.scores
        metrics: list[Metric] = []
        if scores:
            metrics.append(ClassAgreement(scores.axis, tolerance.top1, tolerance.kl, lenient=bool(self._plan.preset)))
        if scores or tolerance.accuracy_drop is not None:
            metrics.append(AccuracyDrop(tolerance.accuracy_drop, scores.axis if scores else None))
        kinds = {"mean_cosine": MeanCosine, "agree": Agreement, "psnr": Psnr, "perplexity_ratio": PerplexityRatio}
        metrics += (kinds[key](limit) for key, limit in tolerance.limits().items() if key in kinds)
        return [*metrics, *map(UserMetric, tolerance.metrics)]

    def _lenient_metrics(self) -> list[Metric]:
        tolerance, scores = self._plan.tolerance, self._plan.scores
        metrics: list[Metric] = list(map(UserMetric, tolerance.metrics))
        if scores or tolerance.perplexity_ratio:
            # In expectation, the logarithm of a perplexity ratio is the KL divergence.
            kl = tolerance.kl or (tolerance.perplexity_ratio and math.log(tolerance.perplexity_ratio))
            metrics.append(
                ClassAgreement(scores.axis if scores else -1, tolerance.top1, kl and _LATER_SLACK * kl, lenient=True)
            )
        if tolerance.mean_cosine:
            metrics.append(MeanCosine(1 - _LATER_SLACK * (1 - tolerance.mean_cosine)))
        return metrics + [
            kind(limit) for kind, limit in ((Agreement, tolerance.agree), (Psnr, tolerance.psnr)) if limit
        ]
