"""The structure that the JUnit, Markdown and HTML reports share: a list of cases and a grid of their verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.reports.results import (
    ModelResult,
    PipelineCheck,
    RunResult,
    as_pipeline_check,
    with_matrix_label,
)
from onnxchain.pipeline.reports.terminal import printable
from onnxchain.pipeline.reports.text import check_text, deciding_figure


@dataclass(frozen=True)
class Case:
    """One test case of a report: a check, or the build of a model that no check covers."""

    number: int
    name: str
    config: str
    verdict: Verdict
    reason: str
    seconds: float
    check: PipelineCheck | None = None
    warnings: Sequence[str] = ()
    """Those of the steps that made its models."""

    @property
    def text(self) -> str:
        """The full details of the case, as lines of printable text."""
        if self.check is not None and self.verdict is not Verdict.ERROR and self.reason == (self.check.reason or ""):
            return check_text(self.check)
        repeat = [f"to repeat it: {self.check.command}"] if self.check is not None and self.check.command else []
        return "\n".join(map(printable, [self.name, self.reason, *repeat]))

    @property
    def error(self) -> str:
        """The figure that stands for the case in a grid."""
        return "" if self.check is None else deciding_figure(self.check)


@dataclass(frozen=True)
class Outline:
    """The cases of a report, as a list and as a grid with one column for each runner."""

    cases: list[Case]
    columns: list[str]
    """The runners of the candidates."""
    rows: dict[str, dict[str, Case]]
    """The cases by row title, then by column."""

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if case.verdict is not Verdict.PASS]


def outline(report: RunResult) -> Outline:
    """Arrange a run's results as cases and as a grid."""
    cases = list(_cases(report.models, list(map(as_pipeline_check, report.checks))))
    has_several = len({case.config for case in cases}) > 1
    rows: dict[str, dict[str, Case]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for case in cases:
        row, column = _cell(case)
        row = f"{case.config}: {row}" if has_several else row
        seen[row, column] += 1
        rows.setdefault(f"{row} #{seen[row, column]}" if seen[row, column] > 1 else row, {})[column] = case
    return Outline(cases, list(dict.fromkeys(column for _, column in seen)), rows)


def _cases(models: Sequence[ModelResult], checks: Sequence[PipelineCheck]) -> Iterator[Case]:
    by_name = {(model.config, with_matrix_label(model.name, model.matrix)): model for model in models}
    unchecked = dict(by_name)
    for number, check in enumerate(checks):
        keys = [(check.config, with_matrix_label(name, check.matrix)) for name in check.models]
        own = [by_name[key] for key in dict.fromkeys(keys) if key in by_name]
        errors = dict.fromkeys(model.error for model in own)
        warnings = [text for model in own for text in model.warnings]
        reason = " ".join(filter(None, [check.reason, *errors]))
        yield Case(number, check.name, check.config or "", check.verdict, reason, check.seconds, check, warnings)
        for key in keys:
            unchecked.pop(key, None)
    with_checks = {check.config for check in checks}
    for number, ((config, name), model) in enumerate(unchecked.items(), len(checks)):
        if model.error or model.warnings or config not in with_checks:
            verdict = Verdict.ERROR if model.error else Verdict.PASS
            seconds = sum(step.seconds for step in model.steps)
            title = f"making {name}"
            yield Case(number, title, config or "", verdict, model.error or "", seconds, warnings=model.warnings)


def _cell(case: Case) -> tuple[str, str]:
    """Return the row and the column of a case in the grid."""
    if case.check is None or "@" not in case.check.candidate:
        return case.name, "verdict"
    model, _, runner = case.check.candidate.rpartition("@")
    matrix = {name: label for name, label in case.check.matrix.items() if label != runner}
    reference = case.check.reference
    if len(matrix) < len(case.check.matrix):  # the runner varies, and the reference's may vary with it
        reference = reference.rpartition("@")[0] or reference
    return with_matrix_label(f"{model} against {reference}" if reference else f"building {model}", matrix), runner
