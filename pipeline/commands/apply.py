"""`onnxchain apply`."""

from __future__ import annotations

import click

from onnxchain.pipeline.commands.common import JSON, command


@command
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT")
@click.argument("steps", metavar="[STEP]...", nargs=-1)
@JSON
def apply(source: str, target: str, steps: tuple[str, ...], json_path: str | None) -> int:
    """Read a model, apply steps and save it.

    A STEP is written as in YAML: FoldConstants, or 'FoldConstants: {num_passes: 1}'.
    """
    from onnxchain.pipeline import arguments, display, terminal
    from onnxchain.pipeline.running import run_chain

    (model,) = arguments.apply_config(source, target, steps).models.values()
    with terminal.progress():
        report = run_chain(target, model)
    if json_path:
        report.save_json(json_path)
    display.show_steps(report.models[0].steps)
    terminal.say(f"Saved {target}")
    return 0
