"""`onnxchain profile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxchain.pipeline.commands.check_options import with_inputs
from onnxchain.pipeline.commands.common import HTML, JSON, command

_ROWS_ON_PAGE = 40


@command
@click.argument("model")
@click.option("--against", metavar="OTHER", help="Profile this model too, and show what is slower in MODEL.")
@click.option(
    "--top", type=click.IntRange(1), default=12, metavar="N", help="The rows of each table. The default is 12."
)
@with_inputs
@JSON
@HTML
def profile(model: str, against: str | None, top: int, json_path: str | None, html: str | None, **inputs: Any) -> int:
    """Show where a model spends its time, by node and by op type.

    MODEL and OTHER are each PATH or PATH@RUNNER, where RUNNER is onnxruntime (the default) or openvino. The model runs
    on the first feed. Generated feeds are small, so give the sizes that matter with --dim or --shape.
    """
    from onnxchain.comparators.profiling import profile
    from onnxchain.errors import InputError
    from onnxchain.loaders.evaluation import Evaluation
    from onnxchain.pipeline.config import command_line
    from onnxchain.pipeline.reports import profile_tables, terminal
    from onnxchain.pipeline.reports.files import write_text
    from onnxchain.pipeline.reports.html import render_page
    from onnxchain.pipeline.reports.json import write_json
    from onnxchain.runners.side import ModelSide

    config = command_line.compare_config(model, against or model, **inputs)
    (check,) = config.checks
    if len(check.targets) < 2:
        raise InputError("profile takes an ONNX model. Export the module first.")
    targets = check.targets[: 2 if against else 1]
    chains = [config.models[target.model].chain for target in targets]
    with terminal.progress():
        evaluation = Evaluation(chains)
        sides = [
            ModelSide(str(t), evaluation.graph(chain), t.backend) for t, chain in zip(targets, chains, strict=True)
        ]
        result = profile.profile(sides[0], check.criteria.inputs, *sides[1:])
    profile_tables.show_profile(result, top)
    if json_path:
        write_json(Path(json_path), result)
    if html:
        write_text(
            html, render_page("profile.html", profile=result, display=profile_tables, rows=max(top, _ROWS_ON_PAGE))
        )
    return 0
