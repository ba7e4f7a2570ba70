"""`onnxchain run`."""

from __future__ import annotations

from pathlib import Path

import click

from onnxchain.pipeline.commands.common import JSON, command, finish


@command
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True)
@click.option("--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Override one of the config's vars.")
@click.option("--plan", is_flag=True, help="Check the config and show what would run.")
@click.option("--update-goldens", is_flag=True, help="Record each golden anew, from its first candidate.")
@JSON
def run(
    configs: tuple[str, ...], assignments: tuple[str, ...], plan: bool, update_goldens: bool, json_path: str | None
) -> int:
    """Run pipelines that are described in YAML."""
    from onnxchain.pipeline import arguments, display, terminal
    from onnxchain.pipeline.config import read_configs
    from onnxchain.pipeline.report import combine
    from onnxchain.pipeline.running import Pipeline

    read = read_configs([Path(path).expanduser() for path in configs], arguments.overrides(assignments))
    if plan:
        for config in read:
            display.show_plan(config)
        return 0
    with terminal.progress():
        report = combine(Pipeline(config).run(update_goldens=update_goldens) for config in read)
    return finish(report, json_path)
