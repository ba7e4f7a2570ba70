"""`onnxchain profile`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_inputs
from onnxchain.pipeline.commands.common import HTML, JSON, command

_ROWS_ON_PAGE = 40


@command
@click.argument("model")
@click.option("--against", metavar="OTHER", help="Profile this model too, and show what is slower in MODEL.")
@click.option(
    "--top", type=click.IntRange(1), default=12, metavar="N", help="The rows of each table. The default is 12."
)
@with_inputs
@JSON
@HTML
def profile(model: str, against: str | None, top: int, json: str | None, html: str | None, **inputs: Any) -> int:
    """Show where a model spends its time, by node and by op type.

    MODEL and OTHER are each PATH or PATH@RUNNER, where RUNNER is onnxruntime (the default), a provider or openvino. The
    model runs on the first feed. Generated feeds are small, so give the sizes that matter with --dim or --shape.
    """
    from onnxchain.comparators.profiling.profile import profile_sides
    from onnxchain.errors import InputError
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import profile_tables, terminal
    from onnxchain.pipeline.reports.files import write_text
    from onnxchain.pipeline.reports.html import render_page
    from onnxchain.pipeline.reports.json import write_json

    config = command_line.compare_config(model, against or model, **inputs)
    (check,) = config.checks
    if len(check.sides) < 2:
        raise InputError("profile takes an ONNX model. Export the module first.")
    with terminal.progress():
        ours, other = local_run(config).sides(config)
        result = profile_sides(ours, check.criteria.inputs, other if against else None)
    profile_tables.show_profile(result, top)
    if json:
        write_json(json, result)
    if html:
        page = render_page("profile.html", profile=result, display=profile_tables, rows=max(top, _ROWS_ON_PAGE))
        write_text(html, page)
    return 0
