"""`onnxchain compare`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_criteria
from onnxchain.pipeline.commands.common import REPORT_FORMATS, command, finish, with_reports


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate")
@click.argument("others", metavar="[CANDIDATE]...", nargs=-1)
@with_criteria
@click.option(
    "--max-slowdown",
    type=float,
    metavar="RATIO",
    help="Fail if the candidate takes more than RATIO times as long as REF, such as 1.1.",
)
@click.option("--locate", is_flag=True, help="Find the node that causes a mismatch, as `run` does.")
@with_reports
def compare(
    reference: str, candidate: str, others: tuple[str, ...], max_slowdown: float | None, locate: bool, **options: Any
) -> int:
    """Check that two models or backends give the same outputs.

    REF (the reference) and CANDIDATE are each PATH or PATH@RUNNER. RUNNER is the backend that runs the model, and
    defaults to onnxruntime. `onnxchain steps` lists the runners. Several candidates get a table of their sizes,
    latencies and errors.
    """
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal

    reports = {kind: options.pop(kind) for kind in REPORT_FORMATS}
    config = command_line.compare_config(reference, [candidate, *others], max_slowdown, **options)
    with terminal.progress():
        report = local_run(config, locate).report([config])
    return finish(report, reports)
