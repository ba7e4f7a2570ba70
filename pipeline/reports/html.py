"""Rendering a report as a self-contained HTML page without scripts."""

from __future__ import annotations

from pathlib import Path

import jinja2
from markupsafe import Markup

from onnxchain._version import __version__
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.reports import charts, text
from onnxchain.pipeline.reports.outline import outline
from onnxchain.pipeline.reports.results import RunResult, with_matrix_label
from onnxchain.pipeline.reports.terminal import printable

_MAX_OUTPUTS = 100


def render(report: RunResult) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"charts": charts, "display": text, "labelled": with_matrix_label, "shown_outputs": _shown_outputs}
    template = environment.get_template("page.html")
    return template.render(report=report, outline=outline(report), version=__version__, **helpers)


def _shown_outputs(check: CheckResult) -> list[tuple[str, OutputResult]]:
    return sorted(check.outputs.items(), key=lambda item: item[1].verdict is Verdict.PASS)[:_MAX_OUTPUTS]
