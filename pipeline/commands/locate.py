"""`onnxchain locate`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_criteria
from onnxchain.pipeline.commands.common import JSON, MAX_MEMORY, command, finish, parse_max_memory


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate")
@with_criteria
@click.option(
    "--rank",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="List the N layers that cost the most accuracy, even after a pass.",
)
@MAX_MEMORY
@JSON
def locate(reference: str, candidate: str, max_memory: str, json: str | None, **options: Any) -> int:
    """Find the first node where two models or backends diverge.

    REF (the reference) and CANDIDATE are each PATH or PATH@RUNNER. RUNNER is the backend that runs the model, and
    defaults to onnxruntime. `onnxchain steps` lists the runners. REF may also be FILE.py:FUNCTION, which returns a
    PyTorch module.
    """
    from onnxchain.errors import BackendError
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal
    from onnxchain.pipeline.reports.results import as_pipeline_check

    config = command_line.compare_config(reference, candidate, max_memory=parse_max_memory(max_memory), **options)
    with terminal.progress():
        report = local_run(config, locate=True).report([config])
    (check,) = map(as_pipeline_check, report.checks)
    if check.error_code == BackendError.exit_code:
        reason = f"{str(check.reason).rstrip('.')}. `onnxchain reduce` finds the nodes that cause this."
        report = replace(report, checks=(replace(check, reason=reason),))
    return finish(report, {"json": json})
