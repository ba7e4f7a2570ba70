"""Support for loaders in Polygraphy's style, which do their work in `call_impl` and call their own sources."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")
_running: ContextVar[object] = ContextVar("running", default=None)
"""The loader whose `call_impl` is running because the loader itself was called, which needs no warning."""


@contextmanager
def running_call_impl(loader: object) -> Iterator[None]:
    """Suppress the direct-call warning for this loader while the block runs."""
    token = _running.set(loader)
    try:
        yield
    finally:
        _running.reset(token)


def warn_if_called_directly(loader: object) -> None:
    """Warn if user code called the loader's `call_impl` instead of the loader itself."""
    if _running.get() is not loader:
        name = type(loader).__name__
        warnings.warn(f"Calling {name}.call_impl() directly is not recommended. Call the loader itself.", stacklevel=3)


def with_direct_call_warning(method: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Wrap a subclass's `call_impl` so that calling it directly warns exactly once, even if it calls `super()`."""

    @functools.wraps(method)
    def call_impl(self: Any) -> _T:
        warn_if_called_directly(self)
        with running_call_impl(self):
            return method(self)

    return call_impl
