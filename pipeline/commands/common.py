"""What the commands share: options, and the way they end."""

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
_PRECIOUS = (".onnx", ".data", ".npz", ".yaml", ".yml", ".py")


def _report_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """When the file is forgotten, as in `run --json *.yaml`, the option takes the next argument for it."""
    if path and path.endswith(_PRECIOUS):
        raise click.BadParameter(f"it takes the file to write the report to, and {path} is named like an input.")
    return "/dev/stdout" if path == "-" else path


_report_option = functools.partial(click.option, metavar="FILE", callback=_report_path)
JSON = _report_option("--json", "json_path", help="Write the report as JSON.")
MAX_MEMORY = click.option(
    "--max-memory",
    metavar="SIZE",
    default="1GB",
    show_default=True,
    help="The memory for comparing layers. The rest goes to disk.",
)
_REPORTS = (
    _report_option("--junit", help="Write the report as JUnit XML."),
    _report_option("--markdown", help="Write a summary in Markdown."),
    _report_option("--html", help="Write the report as one web page."),
)
_CRITERIA = (
    click.option("--inputs", metavar="F.npz", multiple=True, help="Real feeds, in place of generated ones."),
    click.option("--dim", "dims", metavar="NAME=N[,N]", multiple=True, help="Sizes for a dynamic dimension."),
    click.option("--shape", "shapes", metavar="NAME[N,N]", multiple=True, help="The whole shape of an input."),
    click.option("--range", "ranges", metavar="NAME=LOW,HIGH", multiple=True, help="The values of an input."),
    click.option("--seed", type=int, help="The seed of generated inputs. The default is 0."),
    click.option("--tolerance", metavar="T", help="fp32, fp16, bf16, int8, a relative L2 error or '{atol: 1e-3}'."),
    click.option("--mask", metavar="INPUT", help="Ignore the positions where this input is zero."),
)


def command(function: _Command) -> click.Command:
    """A command that ends with the function's exit code, or with one line for its error."""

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
        except BrokenPipeError:  # click would end with 1, which means a mismatch
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = 128 + signal.SIGPIPE
        except Exception as error:
            is_ours = isinstance(error, OnnxchainError)
            print_problem(
                "error", str(error) if is_ours else f"{type(error).__name__}: {one_line(error)} (--debug says where)"
            )
            code = getattr(error, "exit_code", OnnxchainError.exit_code)
        sys.exit(code)

    return click.command()(DEBUG(guarded))


def with_criteria(function: _Command) -> _Command:
    for option in reversed(_CRITERIA):
        function = option(function)
    return function


def with_reports(function: _Command) -> _Command:
    for option in reversed(_REPORTS):
        function = option(function)
    return function


def parse_max_memory(text: str) -> int:
    """The bytes that `--max-memory` gives."""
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
    from onnxchain.pipeline.reports.text import show_report

    savers = report.save_json, report.save_junit, report.save_markdown, report.save_html
    try:
        for path, save in zip((json_path, junit, markdown, html), savers, strict=True):
            if path:
                save(path)
    finally:  # a report that cannot be written must not take the results with it
        show_report(report)
    return report.exit_code
