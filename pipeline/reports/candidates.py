"""The table of several forms of a model: those that a search has tried, or the candidates of one reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxchain.comparators.results import tried_row
from onnxchain.notes import Tried
from onnxchain.pipeline.byte_sizes import file_size
from onnxchain.pipeline.reports.results import PipelineCheck, RunResult, as_pipeline_check, with_matrix_label
from onnxchain.pipeline.reports.terminal import table

HEADERS = ("form", "size", "latency", "error", "outcome")


def row_cells(row: Tried) -> tuple[str, ...]:
    size = "" if row.bytes is None else file_size(row.bytes)
    return row.name, size, "" if row.seconds is None else milliseconds(row.seconds), row.figure, row.remark


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def show_rows(rows: Sequence[Tried]) -> None:
    table(HEADERS, map(row_cells, rows), right=(1, 2))


def searches(report: RunResult) -> Iterator[tuple[str, Sequence[Tried]]]:
    for model in report.models:
        name = with_matrix_label(model.name, model.matrix)
        yield from ((f"What {step.step} tried for {name}", step.tried) for step in model.steps if step.tried)


def rivals(report: RunResult) -> Iterator[tuple[str, Sequence[Tried]]]:
    """Yield a table for each reference that has several candidates on the same feeds."""
    groups: dict[tuple[str, ...], list[PipelineCheck]] = {}
    for check in map(as_pipeline_check, report.checks):
        if check.reference and check.outputs:
            groups.setdefault((check.reference, check.config or "", repr(check.matrix), str(check.seed)), []).append(
                check
            )
    for (reference, *_), checks in groups.items():
        if len({check.candidate for check in checks}) == len(checks) > 1:
            rows = [tried_row(c.candidate, c.candidate_bytes, c.run_seconds, c, c.verdict.value) for c in checks]
            yield with_matrix_label(f"The candidates of {reference}", checks[0].matrix), rows
