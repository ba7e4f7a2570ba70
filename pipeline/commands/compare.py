"""`onnxchain compare`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.common import JSON, command, finish, with_criteria, with_reports


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate")
@with_criteria
@click.option(
    "--max-slowdown", type=float, metavar="RATIO", help="Fail if the candidate is slower than this, such as 1.1."
)
@click.option("--locate", is_flag=True, help="Trace a mismatch to its node, as `run` does.")
@JSON
@with_reports
def compare(
    reference: str, candidate: str, max_slowdown: float | None, locate: bool, json_path: str | None, **options: Any
) -> int:
    """Check that two models, or two backends, agree.

    Each side is PATH or PATH@RUNNER. The runner defaults to onnxruntime.
    """
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal

    reports = {name: options.pop(name) for name in ("junit", "markdown", "html")}
    config = command_line.compare_config(reference, candidate, max_slowdown, **options)
    with terminal.progress():
        report = local_run(config, locate).report([config])
    return finish(report, json_path, **reports)
