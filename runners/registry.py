"""Look up built-in and plugin backends by the names that configs use for runner types."""

from __future__ import annotations

import importlib
from importlib.metadata import entry_points
from typing import cast

from onnxchain.errors import InputError, did_you_mean
from onnxchain.runners.base import Backend

DEFAULT = "onnxruntime"
_GROUP = "onnxchain.runners"
_BUILT_IN = {
    DEFAULT: "OnnxrtBackend",
    "tensorrt": "TrtBackend",
    "openvino": "OpenVinoBackend",
    "reference": "ReferenceBackend",
}


def backend_names() -> list[str]:
    """Return the names of the built-in runner types, followed by those registered through entry points."""
    return [*_BUILT_IN, *sorted(entry_points(group=_GROUP).names.difference(_BUILT_IN))]


def backend_type(name: str) -> type[Backend]:
    """Return the `Backend` class for a runner type's name. Raise `InputError` for an unknown name."""
    if name in _BUILT_IN:
        return cast("type[Backend]", getattr(importlib.import_module("onnxchain.runners"), _BUILT_IN[name]))
    for entry in entry_points(group=_GROUP, name=name):
        if not (isinstance(found := entry.load(), type) and issubclass(found, Backend)):
            raise InputError(f"the runner type {name!r} ({entry.value}) is not a dataclass derived from Backend.")
        return found
    raise InputError(f"unknown runner type {name!r}.{did_you_mean(name, backend_names())}")


def as_backend(runner: str | Backend | None) -> Backend:
    """Convert a runner type's name to that backend with its default options. None means ONNX Runtime."""
    if not isinstance(runner, str | Backend | None):
        raise InputError(
            f"a runner is given as a type's name or a Backend, such as ReferenceBackend(), not {runner!r}."
        )
    return runner if isinstance(runner, Backend) else backend_type(runner or DEFAULT)()
