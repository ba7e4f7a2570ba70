"""`onnxchain run`."""

from __future__ import annotations

import glob
from pathlib import Path

import click

from onnxchain.pipeline.commands.common import command, finish, with_reports


@command
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True)
@click.option("--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Override a variable of the config.")
@click.option(
    "-k",
    "select",
    metavar="TEXT",
    help="Run only the checks whose names contain TEXT. Combine terms with 'and', 'or' and 'not'.",
)
@click.option("--plan", is_flag=True, help="Dry run: validate the config, and show what would run and what is cached.")
@click.option(
    "--update-goldens",
    is_flag=True,
    help="Record each golden (stored reference outputs) again, from the first candidate checked against it.",
)
@click.option("--no-cache", is_flag=True, help="Do not read or write the cache.")
@click.option("--no-locate", is_flag=True, help="Do not look for the node that causes a mismatch.")
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Run on N local Dask workers.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on an existing Dask cluster.")
@with_reports
def run(
    configs: tuple[str, ...],
    assignments: tuple[str, ...],
    select: str | None,
    plan: bool,
    update_goldens: bool,
    no_cache: bool,
    no_locate: bool,
    jobs: int,
    scheduler: str | None,
    **reports: str | None,
) -> int:
    """Build the models and run the checks of YAML configs.

    `run MODEL --onnxrt --trt` takes the flags of `polygraphy run` instead. `run --onnxrt --help` lists them.
    """
    from onnxchain.pipeline.config import command_line, selection
    from onnxchain.pipeline.execution import planner
    from onnxchain.pipeline.execution.suite import Suite
    from onnxchain.pipeline.reports import terminal
    from onnxchain.pipeline.reports.json import write_json
    from onnxchain.pipeline.reports.plan import show_plan

    # The shells of Windows leave patterns to the program.
    paths = [path for text in configs for path in ([] if Path(text).exists() else sorted(glob.glob(text))) or [text]]
    suite = Suite(paths, command_line.overrides(assignments))
    if plan:
        selected = selection.select(suite.configs, select)
        planned = planner.plan(selected, suite.configs, not no_cache, update_goldens)
        if reports["json"]:
            write_json(reports["json"], planned)
        show_plan(planned)
        return 2 if planned.problems else 0
    with terminal.progress():
        report = suite.run(
            update_goldens=update_goldens,
            select=select,
            cache=not no_cache,
            locate=not no_locate,
            jobs=jobs,
            scheduler=scheduler,
        )
    return finish(report, reports)
