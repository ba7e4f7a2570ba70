"""A report as a summary in GitHub's Markdown."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable

from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.reports.outline import Case, outline
from onnxchain.pipeline.reports.results import RunResult
from onnxchain.pipeline.reports.terminal import printable
from onnxchain.pipeline.reports.text import summary

# GitHub drops a summary of more than 1 MiB.
_MAX_ROWS, _MAX_FAILURES, _MAX_CHARACTERS = 1000, 50, 8000
_MARKS = {Verdict.PASS: "✅", Verdict.INCONCLUSIVE: "❔", Verdict.MISMATCH: "❌", Verdict.ERROR: "💥"}
_ACTIVE = re.compile(r"[\\`*\[\]|~#!$:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def render(report: RunResult) -> str:
    found = outline(report)
    lines = [f"## {_MARKS[report.verdict]} onnxchain: {report.verdict.value}", "", summary(report), ""]
    lines += [_row(["check", *map(_text, found.columns)]), _row(["---"] * (len(found.columns) + 1))]
    rows = sorted(found.rows.items(), key=lambda row: all(case.verdict is Verdict.PASS for case in row[1].values()))
    lines += (_row([_text(name), *(_cell(row.get(c)) for c in found.columns)]) for name, row in rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        lines += ["", f"{len(rows) - _MAX_ROWS:,} more rows are left out."]
    for case in found.failures[:_MAX_FAILURES]:
        lines += ["", f"### {_MARKS[case.verdict]} {_text(case.name)}", "", _block(case.text)]
    if len(found.failures) > _MAX_FAILURES:
        lines += ["", f"{len(found.failures) - _MAX_FAILURES:,} more failures are left out."]
    return "\n".join(lines) + "\n"


def _cell(case: Case | None) -> str:
    return f"{_MARKS[case.verdict]} {case.verdict.value} {case.error}".strip() if case else ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    return html.escape(_ACTIVE.sub(r"\\\g<0>", printable(text)), quote=False)


def _block(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:  # the end has the culprit and the command
        text = f"{text[: _MAX_CHARACTERS // 2]}\n…\n{text[-_MAX_CHARACTERS // 2 :]}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
