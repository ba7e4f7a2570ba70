"""`onnxchain optimize`."""

from __future__ import annotations

import signal
from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_criteria
from onnxchain.pipeline.commands.common import HTML, JSON, command


@command
@click.argument("source", metavar="IN")
@click.argument("output", metavar="OUT")
@click.option("--target", metavar="RUNNER", default="onnxruntime", show_default=True, help="Where the model will run.")
@click.option("--goal", type=click.Choice(["speed", "size"]), default="speed", show_default=True, help="What to gain.")
@click.option("--budget", type=float, metavar="SECONDS", help="Try no further form after this time.")
@click.option("--recipe", metavar="FILE", help="Write a config that makes the same model without a search.")
@with_criteria
@JSON
@HTML
def optimize(source: str, output: str, recipe: str | None, json: str | None, html: str | None, **options: Any) -> int:
    """Make the fastest model that is still right.

    IN is a file, a folder or hf://OWNER/REPO, and OUT is the file or the folder/ to write. Each form is timed on the
    target, and the best is confirmed on feeds that it was not tuned on. Without real feeds, only changes that keep
    the values are tried. Ctrl-C saves the best form so far.
    """
    from onnxchain.notes import INTERRUPTED
    from onnxchain.pipeline.config import command_line, recipes
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal, text

    config = command_line.optimize_config(source, output, **options)
    if recipe:
        recipes.require_path(recipe, source, output)
    with terminal.progress():
        report = local_run(config).report([config])
    model = report.models[0]
    if model.error:
        terminal.print_problem("error", model.error)
    else:
        text.show_steps(model.steps)
        terminal.print_line(f"Saved {output}")
    if recipe and not model.error:
        recipes.write_recipe(recipe, source, output, config.models[output], model.steps, options)
        terminal.print_line(f"Saved {recipe}")
    for path, save in (json, report.save_json), (html, report.save_html):
        if path:
            save(path)
    return 128 + signal.SIGINT if any(INTERRUPTED in step.notes for step in model.steps) else report.exit_code
