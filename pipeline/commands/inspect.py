"""`onnxchain inspect`."""

from __future__ import annotations

from pathlib import Path

import click

from onnxchain.pipeline.commands.common import JSON, command


@command
@click.argument("model")
@click.option("--all", "all_weights", is_flag=True, help="List every weight, not only the largest.")
@JSON
def inspect(model: str, all_weights: bool, json_path: str | None) -> int:
    """Show what a model holds, and its problems, without reading its weights."""
    from onnxchain.pipeline.inspection import inspect_model
    from onnxchain.pipeline.inspection_display import show_inspection
    from onnxchain.pipeline.report import write_json

    found = inspect_model(model)
    if json_path:
        write_json(Path(json_path), found)
    show_inspection(found, all_weights)
    return 0
