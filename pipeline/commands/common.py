"""The options, error handling and report writing that the commands share."""

from __future__ import annotations

import functools
import itertools
import os
import signal
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from onnxchain import _system
from onnxchain.errors import OnnxchainError, one_line
from onnxchain.pipeline import crashes
from onnxchain.pipeline.commands.check_options import Command, option_group, repeat_list_options
from onnxchain.pipeline.commands.pending_reports import PendingReports

if TYPE_CHECKING:
    from onnxchain.pipeline.reports.report import Report

DEBUG = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
REPORT_FORMATS = ("json", "junit", "markdown", "html")
"""Each has an option of its name, and a method of `Report` such as `save_json`."""
_INPUT_SUFFIXES = (".onnx", ".data", ".npz", ".yaml", ".yml", ".py")


def _report_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Refuse a report path that looks like an input file, and map `-` to standard output.

    If the user leaves out the path, as in `run --json *.yaml`, the option takes the first input and would overwrite it.
    """
    if path and path.endswith(_INPUT_SUFFIXES):
        raise click.BadParameter(f"expected the file to write the report to, but {path} is named like an input.")
    return "/dev/stdout" if path == "-" else path


_report_option = functools.partial(click.option, metavar="FILE", callback=_report_path)
JSON = _report_option("--json", help="Write the report as JSON.")
HTML = _report_option("--html", help="Write the report as one web page.")
MAX_MEMORY = click.option(
    "--max-memory",
    metavar="SIZE",
    default="1GB",
    show_default=True,
    help="The memory limit for intermediate tensors. Tensors that do not fit are kept on disk.",
)
with_reports = option_group(
    JSON,
    _report_option("--junit", help="Write the report as JUnit XML."),
    _report_option("--markdown", help="Write a summary in Markdown."),
    HTML,
)


class _Parser(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        counts = [param.nargs for param in self.params if isinstance(param, click.Argument) and param.name != "others"]
        if any(param.name == "inputs" for param in self.params):
            args = list(repeat_list_options(args, None if -1 in counts else len(counts)))
        words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            following = dict(itertools.pairwise(words))
            paths = {kind: following[f"--{kind}"] for kind in REPORT_FORMATS if f"--{kind}" in following}
            wanted = {kind: path for kind, path in paths.items() if not path.endswith(_INPUT_SUFFIXES)}
            PendingReports(str(self.name), wanted).stop(error.format_message(), error.exit_code)
            raise


def command(function: Command) -> click.Command:
    """Make a click command that exits with the function's return value, and prints any error as one line."""

    @functools.wraps(function)
    def guarded(debug: bool, **arguments: Any) -> None:
        from onnxchain.pipeline.reports.terminal import print_problem, tracebacks

        formats = ["json"] if arguments.get("plan") else REPORT_FORMATS
        reports = PendingReports(function.__name__, {kind: arguments.get(kind) for kind in formats})
        try:
            with tracebacks(debug or click.get_current_context().find_root().params["debug"]), crashes.unit("command"):
                reports.start()
                sys.exit(function(**arguments))
        except KeyboardInterrupt as interrupt:
            message, code = "interrupted.", 128 + next(iter(interrupt.args), signal.SIGINT)
        except Exception as error:
            if _system.is_broken_pipe(error):  # click would exit with 1, which means a mismatch
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(_system.BROKEN_PIPE_EXIT_CODE)
            unexpected = f"{type(error).__name__}: {one_line(error)} (--debug shows the traceback)"
            message = str(error) if isinstance(error, OnnxchainError) else unexpected
            code = getattr(error, "exit_code", OnnxchainError.exit_code)
        print_problem("error", message)
        reports.stop(message, code)
        sys.exit(code)

    return click.command(cls=_Parser)(DEBUG(guarded))


def parse_max_memory(text: str) -> int:
    """Convert the value of `--max-memory` to a memory budget in bytes."""
    from onnxchain.pipeline.byte_sizes import parse_size
    from onnxchain.runners.tracing.trace import memory_budget

    return memory_budget(parse_size(text, "--max-memory"))


def finish(report: Report, paths: Mapping[str, str | None]) -> int:
    """Save the report in each format that has a path, print it and return the exit code."""
    from onnxchain.pipeline.reports.text import show_report

    try:
        for kind in REPORT_FORMATS:
            if path := paths.get(kind):
                getattr(report, f"save_{kind}")(path)
    finally:  # print the results even if a report file cannot be written
        show_report(report)
    return report.exit_code
