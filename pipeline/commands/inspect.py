"""`onnxchain inspect`."""

from __future__ import annotations

import click

from onnxchain.pipeline.commands.common import JSON, command


@command
@click.argument("model")
@click.option("--all", "all_weights", is_flag=True, help="List every weight and every tensor of a cache.")
@click.option("--dot", is_flag=True, help="Print the graph in Graphviz's DOT language instead.")
@click.option("--target", metavar="RUNNER", help="List every node that this runner cannot run, and exit with 3 if any.")
@JSON
def inspect(model: str, all_weights: bool, dot: bool, target: str | None, json: str | None) -> int:
    """Show a model's inputs, outputs, ops, weights and problems.

    The weights are not loaded, except by the runner that --target names.
    """
    from onnxchain.errors import BackendError, InputError
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.inspection import inspect as inspect_model, open_leniently
    from onnxchain.pipeline.reports.inspection_text import show_inspection
    from onnxchain.pipeline.reports.json import write_json

    if dot and json:
        raise InputError("give either --dot or --json.")
    if dot:
        click.echo(open_leniently(model)[0].to_dot())
        return 0
    inspection = inspect_model(model, target and command_line.runner(target))
    if json:
        write_json(json, inspection)
    show_inspection(inspection, all_weights)
    return BackendError.exit_code if inspection.unsupported else 0
