"""Rendering a report as a summary in GitHub-flavoured Markdown."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterable

from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.reports import candidates
from onnxchain.pipeline.reports.outline import Case, outline
from onnxchain.pipeline.reports.results import RunResult, with_matrix_label
from onnxchain.pipeline.reports.terminal import printable
from onnxchain.pipeline.reports.text import summary

# GitHub drops a summary of more than 1 MiB.
_MAX_ROWS = 1000  # of the grid, with the failures first
_MAX_FAILURES = 50  # that are shown in full
_MAX_CHARACTERS = 8000  # for each of those, which makes 400 kB at the most
_MARKS = {Verdict.PASS: "✅", Verdict.INCONCLUSIVE: "❔", Verdict.MISMATCH: "❌", Verdict.ERROR: "💥"}
_NEEDS_ESCAPE = re.compile(r"[\\`*\[\]|~#!$:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def render(report: RunResult) -> str:
    layout = outline(report)
    lines = [f"## {_MARKS[report.verdict]} onnxchain: {report.verdict.value}", "", summary(report), ""]
    lines += [_row(["check", *map(_escape, layout.columns)]), _row(["---"] * (len(layout.columns) + 1))]
    rows = sorted(layout.rows.items(), key=lambda row: all(case.verdict is Verdict.PASS for case in row[1].values()))
    lines += (_row([_escape(name), *(_cell(row.get(c)) for c in layout.columns)]) for name, row in rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        lines += ["", f"{len(rows) - _MAX_ROWS:,} more rows are left out."]
    for title, tried in list(itertools.chain(candidates.searches(report), candidates.rivals(report)))[:_MAX_FAILURES]:
        lines += ["", f"### {_escape(title)}", "", _row(candidates.HEADERS), _row(["---"] * len(candidates.HEADERS))]
        lines += (_row(map(_escape, candidates.row_cells(row))) for row in tried[:_MAX_FAILURES])
    if warnings := [f"{with_matrix_label(m.name, m.matrix)}: {text}" for m in report.models for text in m.warnings]:
        lines += ["", "### ⚠️ Warnings", "", *(f"- {_escape(text)}" for text in warnings[:_MAX_FAILURES])]
    for case in layout.failures[:_MAX_FAILURES]:
        lines += ["", f"### {_MARKS[case.verdict]} {_escape(case.name)}", "", _code_block(case.text)]
    if len(layout.failures) > _MAX_FAILURES:
        lines += ["", f"{len(layout.failures) - _MAX_FAILURES:,} more failures are left out."]
    return "\n".join(lines) + "\n"


def _cell(case: Case | None) -> str:
    return f"{_MARKS[case.verdict]} {case.verdict.value} {case.error}".strip() if case else ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape(text: str) -> str:
    return html.escape(_NEEDS_ESCAPE.sub(r"\\\g<0>", printable(text)), quote=False)


def _code_block(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:  # the end has the culprit and the command
        text = f"{text[: _MAX_CHARACTERS // 2]}\n…\n{text[-_MAX_CHARACTERS // 2 :]}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
