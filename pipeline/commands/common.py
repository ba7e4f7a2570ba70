"""The options, error handling and report writing that the commands share."""

from __future__ import annotations

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from onnxchain.pipeline.reports.report import Report

_Command = Callable[..., int]
DEBUG = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
_INPUT_SUFFIXES = (".onnx", ".data", ".npz", ".yaml", ".yml", ".py")


def _report_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Refuse a report path that looks like an input file, and map `-` to standard output.

    If the user leaves out the path, as in `run --json *.yaml`, the option takes the first input and would overwrite it.
    """
    if path and path.endswith(_INPUT_SUFFIXES):
        raise click.BadParameter(f"expected the file to write the report to, but {path} is named like an input.")
    return "/dev/stdout" if path == "-" else path


_report_option = functools.partial(click.option, metavar="FILE", callback=_report_path)
JSON = _report_option("--json", "json_path", help="Write the report as JSON.")
MAX_MEMORY = click.option(
    "--max-memory",
    metavar="SIZE",
    default="1GB",
    show_default=True,
    help="The memory limit for intermediate tensors. Tensors that do not fit are kept on disk.",
)
_REPORTS = (
    _report_option("--junit", help="Write the report as JUnit XML."),
    _report_option("--markdown", help="Write a summary in Markdown."),
    _report_option("--html", help="Write the report as one web page."),
)
_CRITERIA = (
    click.option(
        "--inputs",
        metavar="F.npz",
        multiple=True,
        help="Read input data from this file instead of generating it. Repeatable.",
    ),
    click.option(
        "--dim", "dims", metavar="NAME=N[,N]", multiple=True, help="The sizes to test for a named dynamic dimension."
    ),
    click.option(
        "--shape",
        "shapes",
        metavar="NAME[N,N]",
        multiple=True,
        help="The full shape of an input, such as 'x[1,3,224,224]'.",
    ),
    click.option(
        "--range",
        "ranges",
        metavar="NAME=LOW,HIGH",
        multiple=True,
        help="The range of the values generated for an input.",
    ),
    click.option("--seed", type=int, help="The random seed for generated inputs. The default is 0."),
    click.option(
        "--tolerance",
        metavar="T",
        help="The allowed error: a preset (fp32, fp16, bf16, int8), a relative L2 error or limits like '{atol: 1e-3}'.",
    ),
    click.option("--mask", metavar="INPUT", help="Ignore output positions where this input is zero, such as padding."),
)


def command(function: _Command) -> click.Command:
    """Make a click command that exits with the function's return value, and prints any error as one line."""

    @functools.wraps(function)
    def guarded(debug: bool, **arguments: Any) -> None:
        from onnxchain.errors import OnnxchainError, one_line
        from onnxchain.pipeline.reports.terminal import print_problem, tracebacks

        try:
            with tracebacks(debug or click.get_current_context().find_root().params["debug"]):
                code = function(**arguments)
        except KeyboardInterrupt as interrupt:
            print_problem("error", "interrupted.")
            code = 128 + next(iter(interrupt.args), signal.SIGINT)
        except BrokenPipeError:  # click would exit with 1, which means a mismatch
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = 128 + signal.SIGPIPE
        except Exception as error:
            is_ours = isinstance(error, OnnxchainError)
            print_problem(
                "error",
                str(error) if is_ours else f"{type(error).__name__}: {one_line(error)} (--debug shows the traceback)",
            )
            code = getattr(error, "exit_code", OnnxchainError.exit_code)
        sys.exit(code)

    return click.command()(DEBUG(guarded))


def with_criteria(function: _Command) -> _Command:
    """Add the options that choose a comparison's input data, tolerance and mask."""
    for option in reversed(_CRITERIA):
        function = option(function)
    return function


def with_reports(function: _Command) -> _Command:
    """Add the `--junit`, `--markdown` and `--html` options."""
    for option in reversed(_REPORTS):
        function = option(function)
    return function


def parse_max_memory(text: str) -> int:
    """Convert the value of `--max-memory` to a memory budget in bytes."""
    from onnxchain.pipeline.byte_sizes import parse_size
    from onnxchain.runners.tracing.trace import memory_budget

    return memory_budget(parse_size(text, "--max-memory"))


def finish(
    report: Report,
    json_path: str | None,
    junit: str | None = None,
    markdown: str | None = None,
    html: str | None = None,
) -> int:
    """Save the requested report files, print the report and return the exit code."""
    from onnxchain.pipeline.reports.text import show_report

    savers = report.save_json, report.save_junit, report.save_markdown, report.save_html
    try:
        for path, save in zip((json_path, junit, markdown, html), savers, strict=True):
            if path:
                save(path)
    finally:  # print the results even if a report file cannot be written
        show_report(report)
    return report.exit_code
