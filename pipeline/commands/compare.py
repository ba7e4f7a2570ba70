"""`onnxchain compare`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.common import JSON, command, finish, with_criteria


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate")
@with_criteria
@JSON
def compare(reference: str, candidate: str, json_path: str | None, **options: Any) -> int:
    """Check that two models, or two backends, agree.

    Each side is PATH or PATH@RUNNER. The runner defaults to onnxruntime.
    """
    from onnxchain.pipeline import arguments, terminal
    from onnxchain.pipeline.running import Pipeline

    config = arguments.compare_config(reference, candidate, **options)
    with terminal.progress():
        report = Pipeline(config).run()
    return finish(report, json_path)
