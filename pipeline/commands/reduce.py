"""`onnxchain reduce`."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from onnxchain import _system
from onnxchain.errors import InputError, first_few
from onnxchain.pipeline import crashes
from onnxchain.pipeline.commands.check_options import with_criteria
from onnxchain.pipeline.commands.common import JSON, MAX_MEMORY, command, parse_max_memory

_MAX_OPS = 12


@command
@click.argument("reference", metavar="REF")
@click.argument("candidate", required=False)
@click.option("-o", "--output", "folder", metavar="DIR", required=True, help="The folder to write the reproducer to.")
@with_criteria
@MAX_MEMORY
@JSON
def reduce(
    reference: str, candidate: str | None, folder: str, max_memory: str, json: str | None, **options: Any
) -> int:
    """Shrink a failure to the smallest model that reproduces it.

    REF (the reference) and CANDIDATE are each PATH or PATH@RUNNER. RUNNER is the backend that runs the model, and
    defaults to onnxruntime. For a model that fails to build or run, give only REF.

    DIR receives the reduced models, their input data and a config.yaml that reproduces the failure with `onnxchain
    run`. The exit code is 0 once these are written.
    """
    from onnxchain.comparators.reduce.reduce import Reduction, reduce_sides
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.execution.run import local_run
    from onnxchain.pipeline.reports import terminal
    from onnxchain.pipeline.reports.json import FORMAT, write_json
    from onnxchain.runners.side import ModelSide

    memory = parse_max_memory(max_memory)
    config = command_line.compare_config(reference, candidate or reference, **options)
    if len(config.checks[0].sides) < 2:
        raise InputError("reduce cuts ONNX models apart. Export the module first.")
    with terminal.progress():
        sides = local_run(config).sides(config)

        def search(first: ModelSide, second: ModelSide) -> Reduction:
            return reduce_sides(first if candidate else None, second, config.checks[0].criteria, Path(folder), memory)

        try:
            with crashes.unit("in this process"):
                reduction = search(*sides)
        except crashes.CrashError:  # that crash is the failure to reduce, so each try needs a process of its own
            reduction = search(*(replace(side, backend=replace(side.backend, isolate=True)) for side in sides))
    if json:
        write_json(json, {"format": FORMAT, **asdict(reduction), "config": str(reduction.config)})
    ops = first_few(reduction.op_types, _MAX_OPS)
    terminal.print_line(f"Reduced {reduction.nodes_before:,} nodes to {len(reduction.op_types):,}: {ops}", bold=True)
    terminal.print_verdict(reduction.verdict, reduction.reason)
    terminal.print_line(f"To see it again: {_system.join_command(['onnxchain', 'run', str(reduction.config)])}")
    return 0
