"""The TensorRT module, and what it logs."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxchain.errors import BackendError, InputError, import_extra, one_line

_log = logging.getLogger(__name__)
_STANDARD, _RTX = "tensorrt", "tensorrt_rtx"
_errors: deque[str] = deque()


@functools.cache
def tensorrt() -> Any:
    """The module that `ONNXCHAIN_TENSORRT` names, or else standard TensorRT, or else TensorRT-RTX."""
    installed = [name for name in (_STANDARD, _RTX) if importlib.util.find_spec(name)]
    name = os.environ.get("ONNXCHAIN_TENSORRT") or next(iter(installed), None)
    if name is None:
        raise BackendError(
            "TensorRT is not installed. Run: pip install 'onnxchain[tensorrt]', "
            "or 'onnxchain[tensorrt-rtx]', which builds engines without a GPU."
        )
    if name not in (_STANDARD, _RTX):
        raise InputError(f"ONNXCHAIN_TENSORRT must be {_STANDARD} or {_RTX}, not {name!r}.")
    try:
        module = import_extra(name, name.replace("_", "-"))
    except (ImportError, OSError) as error:  # its shared libraries come in a package of their own
        raise BackendError(f"{name} is installed but does not load: {one_line(error)}") from error
    if name == _STANDARD and int(module.__version__.split(".")[0]) < 10:
        raise BackendError(f"TensorRT {module.__version__} is too old. Install version 10 or later.")
    return module


def is_rtx() -> bool:
    return bool(tensorrt().__name__ == _RTX)


def version() -> str:
    return f"{tensorrt().__name__} {tensorrt().__version__}"


@functools.cache
def logger() -> Any:
    """The one logger that TensorRT wants for a process. Most causes of failure are told to it alone."""
    base = tensorrt().ILogger

    def log(self: Any, severity: Any, message: str) -> None:
        _log.debug("TensorRT: %s", message)
        if int(severity) <= int(base.Severity.ERROR):
            _errors.append(" ".join(message.split()))

    return type("Logger", (base,), {"log": log})()


def forget_errors() -> None:
    _errors.clear()


def failure(what: str, otherwise: str | None = None) -> BackendError:
    """An error with the first cause that was logged since `forget_errors`. The later ones follow from it."""
    cause = next(iter(_errors), otherwise)
    _errors.clear()
    return BackendError(f"TensorRT {what}: {cause}" if cause else f"TensorRT {what}.")


@contextmanager
def explained(what: str) -> Iterator[None]:
    """For the calls that fail by raising, with a text that says little. A constructor raises `TypeError`."""
    forget_errors()
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise failure(what, one_line(error)) from error
