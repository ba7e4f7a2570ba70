"""The exceptions that onnxchain raises, each with its exit code, and helpers for writing error messages."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class OnnxchainError(Exception):
    """The base of every error that onnxchain raises."""

    exit_code = 3
    step: str | None = None
    """The name of the step that was running, if any. It is prefixed to the message."""

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.step}: {message}" if self.step else message


class InputError(OnnxchainError):
    """A model, feed, config or argument is invalid."""

    exit_code = 2


class StepError(OnnxchainError):
    """A step failed to do its work."""


class BackendError(OnnxchainError):
    """A backend could not load or run a model."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence to append to an error about an unknown name: the closest known name, or else the choices.

    The sentence starts with a space. It is empty if there are no known names.
    """
    import difflib

    names = list(dict.fromkeys(known))
    by_lower = {candidate.lower(): candidate for candidate in names}
    for match in difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f" Did you mean {by_lower[match]!r}?"
    return f" Choose from {listed(names)}." if names else ""


def listed(names: Iterable[str], most: int = 12) -> str:
    """Format names as a quoted, comma-separated list. Those after the first `most` are only counted."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def one_line(error: BaseException) -> str:
    """Return an exception's message on a single line, or its type name if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OnnxchainError(f"{error.name} is not installed. Run: pip install 'onnxchain[{extra}]'") from error


def counted(count: int, noun: str) -> str:
    """Return `1 node` or `2 nodes`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(texts: Sequence[str], most: int) -> str:
    """Join some texts with commas. Those after the first `most` become an ellipsis."""
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "…"])
