"""The errors that onnxchain raises, each with the exit code it stands for."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType


class OnnxchainError(Exception):
    """The base of every error that onnxchain raises."""

    exit_code = 3
    step: str | None = None
    """The step that was running, if any."""

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.step}: {message}" if self.step else message


class InputError(OnnxchainError):
    """A model, feed, config or argument cannot be used as it is."""

    exit_code = 2


class StepError(OnnxchainError):
    """A step could not do its work."""


class BackendError(OnnxchainError):
    """A backend could not load or run a model."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name, with a space in front."""
    import difflib

    names = list(dict.fromkeys(known))
    by_lower = {candidate.lower(): candidate for candidate in names}
    for match in difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f" Did you mean {by_lower[match]!r}?"
    return f" Choose from {listed(names)}." if names else ""


def listed(names: Iterable[str], most: int = 12) -> str:
    """Quoted names for a message, cut short if they are many."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def one_line(error: BaseException) -> str:
    """Another library's error, fit to quote in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise OnnxchainError(f"{error.name} is not installed. Run: pip install 'onnxchain[{extra}]'") from error
