"""`onnxchain steps`."""

from __future__ import annotations

import click

from onnxchain.pipeline.commands.common import command


@command
@click.argument("name", required=False)
def steps(name: str | None) -> int:
    """List the steps and runners, or describe one."""
    from onnxchain.pipeline.commands import catalogue

    if name is None:
        catalogue.show_catalogue()
    else:
        catalogue.show_entry(name)
    return 0
