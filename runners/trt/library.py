"""Import TensorRT or TensorRT-RTX, and turn the errors that it logs into exceptions."""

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
from onnxchain.runners.trt import cuda

_log = logging.getLogger(__name__)
_STANDARD = "tensorrt"
_RTX = "tensorrt_rtx"
_errors: deque[str] = deque()


@functools.cache
def tensorrt() -> Any:
    """Import and return the module that `ONNXCHAIN_TENSORRT` names, or else standard TensorRT, or else TensorRT-RTX."""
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
    """Return whether the module in use is TensorRT-RTX."""
    return bool(tensorrt().__name__ == _RTX)


def rtx_architecture() -> Any:
    """Return TensorRT-RTX's `ComputeCapability` for this machine's GPU, or None if there is none that it supports."""
    found = cuda.compute_capability() if is_rtx() else None
    return found and getattr(tensorrt().ComputeCapability, "SM{}{}".format(*found), None)


def require_supported_gpu(purpose: str = "run a model") -> None:
    """Raise `BackendError` unless there is a GPU on which the TensorRT in use runs."""
    cuda.require_gpu(purpose)
    if is_rtx() and rtx_architecture() is None and (found := cuda.compute_capability()):
        raise BackendError(
            f"TensorRT-RTX does not support this GPU, whose compute capability is {found[0]}.{found[1]}. "
            "Use standard TensorRT: pip install 'onnxchain[tensorrt]'."
        )


def version() -> str:
    """Return the name and version of the TensorRT module in use."""
    return f"{tensorrt().__name__} {tensorrt().__version__}"


@functools.cache
def logger() -> Any:
    """Return the single logger that TensorRT expects per process.

    The logger collects errors for `failure`, since TensorRT reports the cause of most failures only there.
    """
    base = tensorrt().ILogger

    def log(self: Any, severity: Any, message: str) -> None:
        _log.debug("TensorRT: %s", message)
        if int(severity) <= int(base.Severity.ERROR):
            _errors.append(" ".join(message.split()))

    return type("Logger", (base,), {"log": log})()


def forget_errors() -> None:
    """Discard the errors logged so far, so that `failure` reports only later ones."""
    _errors.clear()


def failure(what: str, otherwise: str | None = None) -> BackendError:
    """Return a `BackendError` that reads "TensorRT <what>: <cause>".

    The cause is the first error logged since `forget_errors`, as later errors follow from that one. If none was logged,
    the cause is `otherwise`.
    """
    cause = next(iter(_errors), otherwise)
    _errors.clear()
    return BackendError(f"TensorRT {what}: {cause}" if cause else f"TensorRT {what}.")


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Replace a TensorRT exception, whose own text says little, with a `failure` that gives the logged cause.

    `TypeError` is caught too, because that is what a failing TensorRT constructor raises.
    """
    forget_errors()
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise failure(what, one_line(error)) from error
