"""Terminal output. Results go to standard output, and progress, warnings and errors to standard error."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

_QUIET_SECONDS = 2.0
_VERDICT_COLOURS = {"pass": "green", "inconclusive": "yellow", "mismatch": "red", "error": "red"}


def printable(text: str) -> str:
    """Escape control characters, so that text from a model or a config cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_line(text: str = "", **style: Any) -> None:
    click.echo(click.style(printable(text), **style) if style else printable(text))


def print_problem(kind: str, text: str) -> None:
    """Print a message to standard error. `kind` is `error` or `warning`."""
    click.echo(f"{click.style(kind + ':', fg='red' if kind == 'error' else 'yellow')} {printable(text)}", err=True)


def print_verdict(verdict: str, text: str) -> None:
    click.echo(f"{click.style(verdict.upper(), fg=_VERDICT_COLOURS[verdict], bold=True)}  {printable(text)}")


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print a table, right-aligning the columns in `right`. Cells are never wrapped or cut, so names can be copied."""
    lines = [list(heads), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(line)]
        if heads[-1] == "verdict" and line is not lines[0]:
            cells[-1] = click.style(line[-1], fg=_VERDICT_COLOURS[line[-1]])
        text = "  " + "  ".join(cells).rstrip()
        click.echo(click.style(text, dim=True) if line is lines[0] else text)


class _Progress(logging.Handler):
    """Shows log messages as progress: a spinner on a terminal, otherwise a line every few seconds."""

    def __init__(self, spinner: Any, verbosity: int) -> None:
        super().__init__(logging.WARNING if verbosity < 0 else logging.DEBUG if verbosity else logging.INFO)
        self._interval = -1 if verbosity > 0 else _QUIET_SECONDS
        self._spinner = spinner
        self._started = time.monotonic()
        self._printed = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        message, seconds = record.getMessage(), time.monotonic() - self._started
        if record.levelno >= logging.WARNING:
            print_problem("warning", message)
        elif self._spinner is not None:
            from rich.text import Text

            self._spinner.update(Text(printable(message)))
        elif seconds > self._printed + self._interval:
            self._printed = seconds
            click.echo(f"[{seconds:.0f} s] {printable(message)}", err=True)


@contextmanager
def progress(verbosity: int = 0) -> Iterator[None]:
    """Show what the library logs while the block runs: above a `verbosity` of 0 every line, and below it warnings."""
    with ExitStack() as stack:
        spinner = None
        if sys.stderr.isatty() and not verbosity:
            from rich.console import Console

            spinner = stack.enter_context(Console(stderr=True).status("Starting"))
        stack.enter_context(_with_log_handler(_Progress(spinner, verbosity)))
        yield


@contextmanager
def tracebacks(wanted: bool) -> Iterator[None]:
    """If `wanted`, print the traceback of an error that ends the block, and of errors that only go into a report."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: wanted and bool(record.exc_info))
    with _with_log_handler(handler):
        try:
            yield
        except Exception:
            logging.getLogger(__name__).debug("The command failed", exc_info=True)
            raise


@contextmanager
def _with_log_handler(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("onnxchain")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
