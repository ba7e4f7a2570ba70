"""`onnxchain apply`."""

from __future__ import annotations

from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_criteria
from onnxchain.pipeline.commands.common import JSON, command


@command
@click.argument("source", metavar="IN")
@click.argument("output", metavar="OUT")
@click.argument("steps", metavar="[STEP]...", nargs=-1)
@click.option(
    "--verify",
    is_flag=True,
    help="Save only if the result's outputs agree with those of IN. Any option from --inputs to --mask implies this.",
)
@with_criteria
@JSON
def apply(source: str, output: str, steps: tuple[str, ...], verify: bool, json: str | None, **options: Any) -> int:
    """Read a model, apply steps and save the result.

    IN is the model to read and OUT is the file to write. Each STEP is written as in a YAML config: FoldConstants, or
    'FoldConstants: {num_passes: 1}'. `onnxchain steps` lists the steps. The options for input data also go to each
    step that takes feeds and has none of its own.
    """
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal, text

    has_options = any(value not in (None, ()) for value in options.values())
    criteria = command_line.criteria_entries(**options) if verify or has_options else None
    config = command_line.apply_config(source, output, steps, criteria)
    with terminal.progress():
        report = local_run(config).report([config])
    if json:
        report.save_json(json)
    if error := report.models[0].error:
        terminal.print_problem("error", error)
        return report.exit_code
    text.show_steps(report.models[0].steps)
    terminal.print_line(f"Saved {output}")
    return 0
