"""Rendering a report as a self-contained HTML page without scripts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from onnxchain._version import __version__
from onnxchain.pipeline.reports import candidates, charts, text
from onnxchain.pipeline.reports.outline import outline
from onnxchain.pipeline.reports.results import RunResult, with_matrix_label
from onnxchain.pipeline.reports.terminal import printable

_MAX_OUTPUTS = 100  # each row has a histogram, so more would make the page heavy
_LONG_NAME = 48  # characters, beyond which a name would crowd out the other columns


def render(report: RunResult) -> str:
    helpers: dict[str, Any] = {
        "charts": charts,
        "display": text,
        "labelled": with_matrix_label,
        "max_outputs": _MAX_OUTPUTS,
    }
    helpers |= {"candidates": candidates, "tables": [*candidates.searches(report), *candidates.rivals(report)]}
    return render_page("page.html", report=report, outline=outline(report), **helpers)


def render_page(template: str, **values: Any) -> str:
    """Fill in one of the templates beside this module. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["breakable"] = _breakable
    return environment.get_template(template).render(version=__version__, **values)


def _breakable(name: str) -> Markup:
    """Let a name that is too long for a line break after a slash, and nowhere else."""
    return Markup("/<wbr>").join(printable(name).split("/")) if len(name) > _LONG_NAME else escape(printable(name))
