"""`onnxchain locate`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.common import JSON, MAX_MEMORY, command, finish, with_criteria


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate")
@with_criteria
@MAX_MEMORY
@JSON
def locate(reference: str, candidate: str, max_memory: str, json_path: str | None, **options: Any) -> int:
    """Name the node where two models, or two backends, part.

    Each side is PATH or PATH@RUNNER. The runner defaults to onnxruntime.
    """
    from onnxchain.comparators.compare import check
    from onnxchain.comparators.locate.locate import with_culprit
    from onnxchain.comparators.results import CheckResult, Verdict
    from onnxchain.errors import BackendError
    from onnxchain.pipeline.byte_sizes import parse_size
    from onnxchain.pipeline.execution.two_sides import read_sides
    from onnxchain.pipeline.reports import terminal
    from onnxchain.pipeline.reports.report import Report
    from onnxchain.runners.tracing.trace import memory_budget

    memory = memory_budget(parse_size(max_memory, "--max-memory"))
    with terminal.progress():
        theirs, ours, criteria = read_sides(reference, candidate, **options)
        try:
            result = with_culprit(theirs, ours, criteria, check(theirs, ours, criteria), max_memory=memory)
        except BackendError as error:
            reason = f"{str(error).rstrip('.')}. `onnxchain reduce` finds the nodes that cause this."
            result = CheckResult(reference=theirs.name, candidate=ours.name, verdict=Verdict.ERROR, reason=reason)
    return finish(Report(checks=(result,)), json_path)
