"""All metrics of one output, and the result that they give together."""

from __future__ import annotations

from dataclasses import replace

from onnxchain.comparators.judging.output_plan import OutputPlan
from onnxchain.comparators.metrics.closeness import Closeness, Denoise
from onnxchain.comparators.metrics.metric import Metric, Observation, UserMetric
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.registry import built_in_metrics
from onnxchain.comparators.metrics.task_metrics import Overlap
from onnxchain.comparators.metrics.tolerance import TASK_LIMITS, Tolerance
from onnxchain.comparators.metrics.values import is_blank
from onnxchain.comparators.verdict import Verdict
from onnxchain.runners.precision import Precision
from onnxchain.runners.roles.role import CLASS_SCORES

_EXPLAINED_FP16 = Tolerance(rel_l2=0.03)
"""The fp16 preset has to show a fault without a measurement. True float16 often loses several times as much."""
_EXPLAINED_SHORT_SUMS = Tolerance(rel_l2=0.1)
"""Sums of a thousand products in float16 lose about ten times as much as rounding their result does."""


class OutputJudge:
    """Judges one output by its plan."""

    def __init__(self, plan: OutputPlan, *, counts_later_runs: bool) -> None:
        """Without `counts_later_runs`, the task metrics are those of the prompts alone.

        The tokens that are run after a prompt to test the cache then have figures of their own, in `later_result`.
        """
        tolerance, self.plan = plan.tolerance, plan
        has_classes = plan.role is not None and plan.role.is_certain and plan.role.kind in CLASS_SCORES
        self._has_task_limits = bool(tolerance.metrics or set(TASK_LIMITS) & set(tolerance.limits()))
        self.closeness = Closeness(
            tolerance, exact=not self._has_task_limits, columns=not has_classes or tolerance.worst_column is not None
        )
        built_in = built_in_metrics(plan.task or tolerance, plan.role, lenient=bool(plan.preset))
        self.metrics: list[Metric] = [*map(UserMetric, tolerance.metrics), *built_in]
        later = [*map(UserMetric, tolerance.metrics), *(metric.after_the_prompt() for metric in built_in)]
        self._later = None if counts_later_runs else list(filter(None, later))
        self.is_blank = True
        """Whether the reference has been empty or NaN in every run."""
        self.is_rounding = False
        """Whether rounding explains the error. Set it before asking for a result."""
        self.has_short_sums = False
        """Whether a side's target adds up in float16."""

    def update(self, observation: Observation, denoise: Denoise | None = None) -> None:
        if self.is_blank:
            keep = observation.keep
            self.is_blank = is_blank(observation.reference if keep is None else observation.reference[keep])
        self.closeness.update(observation, denoise)
        for metric in self.metrics if self._later is None or not observation.step else self._later:
            metric.update(observation)

    @property
    def is_judged_by_task(self) -> bool:
        """Whether the limits of the output's role count."""
        is_beyond_preset = self.closeness.result().verdict is not Verdict.PASS or self.closeness.noise is not None
        return self.plan.needs_task or (self.plan.task is not None and is_beyond_preset and self._is_excused)

    @property
    def is_faint(self) -> bool:
        """Whether the output holds scores, and all have been near zero."""
        return any(isinstance(metric, Overlap) and metric.is_faint for metric in self.metrics)

    @property
    def failed_steps(self) -> set[int]:
        is_within = self._is_explained_fp16 and not self._beyond_explained_fp16()
        return set() if self._is_excused or is_within else self.closeness.failed_steps

    def result(self) -> OutputResult:
        plan, close = self.plan, self.closeness.result()
        tolerance, results = plan.tolerance, [metric.result() for metric in self.metrics]
        if plan.task is not None and not self.is_judged_by_task:
            results = list(map(_as_figures, results))
        elif plan.task is not None and self._is_excused:
            if not plan.needs_task and (close.rel_l2 or 0) <= (tolerance.rel_l2 or 0):  # within the preset as a whole
                results = [_as_figures(each) if each.verdict is Verdict.INCONCLUSIVE else each for each in results]
            tolerance, close = plan.task, _as_figures(close)
        elif not tolerance.limits():  # the user's own metrics alone decide, also about shapes
            close = _as_figures(close)
        if close.verdict is Verdict.MISMATCH and self._is_explained_fp16:
            excess, tolerance = self._beyond_explained_fp16(), self._explained_fp16
            close = replace(close, reason=excess) if excess else _as_figures(close)
        # A difference in form explains all else. Otherwise the task metrics say more than an L2 error.
        result = merge([close, *results] if close.rel_l2 is None else [*results, close])
        if result.verdict is Verdict.MISMATCH and result.feed is None:
            result = replace(result, worst_feed=self.closeness.worst_feed)
        return replace(result, tolerance=tolerance if result.tolerance or self._has_task_limits else None)

    def later_result(self) -> OutputResult:
        """Return the figures of the runs after the first, if they were kept apart."""
        results = [
            each
            for metric in self._later or ()
            if (each := metric.result()).verdict is not Verdict.INCONCLUSIVE or each.basis
        ]
        counts = self.plan.task is None or self.is_judged_by_task
        return replace(
            merge(each if counts and each.verdict is Verdict.MISMATCH else _as_figures(each) for each in results),
            usage=None,
        )

    @property
    def _is_excused(self) -> bool:
        """Whether the role's limits take the place of the preset."""
        is_noise = self.closeness.noise is not None and not self.closeness.failed_steps
        is_certain = self.plan.task is not None and self.plan.role is not None and self.plan.role.is_certain
        return is_certain and (self.is_rounding or is_noise) and not self.closeness.is_malformed

    @property
    def _is_explained_fp16(self) -> bool:
        is_measured = self.is_rounding and self.plan.is_default and self.plan.preset is Precision.FP16
        return is_measured and not self.closeness.is_malformed

    @property
    def _explained_fp16(self) -> Tolerance:
        return _EXPLAINED_SHORT_SUMS if self.has_short_sums else _EXPLAINED_FP16

    def _beyond_explained_fp16(self) -> str | None:
        close, limit = self.closeness.result(), self._explained_fp16.rel_l2 or 0
        parts = ("", close.rel_l2, limit), (" row", close.worst_row, limit), (" column", close.worst_column, 10 * limit)
        for part, error, most in parts:
            if error and error > most:
                return f"float16 rounding gives {part and f'the worst{part} '}an error of {error:.2g}, above {most:g}"
        return None


def _as_figures(result: OutputResult) -> OutputResult:
    """Return a result whose limits do not count."""
    return replace(result, verdict=Verdict.PASS, reason=None, feed=None, step=None, usage=None)
