"""`onnxchain schema`."""

from __future__ import annotations

import json

import click

from onnxchain.pipeline.commands.common import command


@command
def schema() -> int:
    """Print the JSON Schema of config files, for editors."""
    from onnxchain.pipeline.config.schema import config_schema

    click.echo(json.dumps(config_schema(), indent=1))
    return 0
