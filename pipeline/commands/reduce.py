"""`onnxchain reduce`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from onnxchain.pipeline.commands.common import JSON, MAX_MEMORY, command, parse_max_memory, with_criteria

_MAX_OPS = 12


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate", required=False)
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder for the result.")
@with_criteria
@MAX_MEMORY
@JSON
def reduce(
    reference: str, candidate: str | None, folder: str, max_memory: str, json_path: str | None, **options: Any
) -> int:
    """Shrink a failure to the smallest model that shows it.

    Each side is PATH or PATH@RUNNER. One side is enough for a model that does not build or run.
    It ends with 0 once it has written the models, the feed and a config.yaml that `run` fails on.
    """
    from onnxchain.comparators.reduce.reduce import reduce_sides
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal
    from onnxchain.pipeline.reports.json import FORMAT, write_json

    memory = parse_max_memory(max_memory)
    config = command_line.compare_config(reference, candidate or reference, **options)
    with terminal.progress():
        theirs, ours = local_run(config).sides(config)
        found = reduce_sides(theirs if candidate else None, ours, config.checks[0].criteria, Path(folder), memory)
    if json_path:
        write_json(Path(json_path), {"format": FORMAT, **asdict(found), "config": str(found.config)})
    ops = ", ".join(found.op_types[:_MAX_OPS]) + ", …" * (len(found.op_types) > _MAX_OPS)
    terminal.print_line(f"Reduced {found.nodes_before:,} nodes to {len(found.op_types):,}: {ops}", bold=True)
    terminal.print_verdict(found.verdict, found.reason)
    terminal.print_line(f"To see it again: onnxchain run {shlex.quote(str(found.config))}")
    return 0
