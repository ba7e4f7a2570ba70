"""The types of runner by name: the built-in ones, and those that other packages offer through entry points.

Steps in every layer take a runner as their target, so its class is loaded by name, when it is needed.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar, cast

from onnxchain.arguments import as_dataclass
from onnxchain.errors import InputError, did_you_mean

DEFAULT = "onnxruntime"
PROVIDERS = {
    **{name: name for name in ("cuda", "webgpu", "coreml", "qnn", "migraphx", "rocm", "xnnpack", "vitisai", "cann")},
    "directml": "dml",
}
"""The runner types that are ONNX Runtime with one execution provider, each with that provider."""
_GROUP = "onnxchain.runners"
_BUILT_IN = {
    DEFAULT: "OnnxrtBackend",
    "tensorrt": "TrtBackend",
    "openvino": "OpenVinoBackend",
    "reference": "ReferenceBackend",
    "web": "WebBackend",
    "genai": "GenaiBackend",
    **dict.fromkeys(PROVIDERS, "OnnxrtBackend"),
}
_T = TypeVar("_T")


def backend_names() -> list[str]:
    """Return the names of the built-in runner types, followed by those registered through entry points."""
    return [*_BUILT_IN, *sorted(entry_points(group=_GROUP).names.difference(_BUILT_IN))]


def backend_type(name: str) -> type[Any]:
    """Return the `Backend` class for a runner type's name. Raise `InputError` for an unknown name."""
    runners = importlib.import_module(_GROUP)
    if name in _BUILT_IN:
        return cast("type[Any]", getattr(runners, _BUILT_IN[name]))
    for entry in entry_points(group=_GROUP, name=name):
        if not (isinstance(found := entry.load(), type) and issubclass(found, runners.Backend)):
            raise InputError(f"the runner type {name!r} ({entry.value}) is not a dataclass derived from Backend.")
        return found
    raise InputError(f"unknown runner type {name!r}.{did_you_mean(name, backend_names())}")


def implied_options(name: str, given: Collection[str]) -> dict[str, Any]:
    """Return the options that a type's name stands for. Raise `InputError` if one of them is also `given`."""
    if name in PROVIDERS and "providers" in given:
        raise InputError(f"{name} is one provider. Give it provider_options, or give the type {DEFAULT} providers.")
    return {"providers": [PROVIDERS[name]]} if name in PROVIDERS else {}


def load_backend(runner: object, base: type[_T]) -> _T:
    """Convert a type's name, or a mapping with a `type` and options, to a backend. None means ONNX Runtime."""
    if isinstance(runner, base):
        return runner
    if not isinstance(runner, str | Mapping | None):
        raise InputError(
            f"a runner is given as a type's name or a Backend, such as ReferenceBackend(), not {runner!r}."
        )
    options = dict(runner) if isinstance(runner, Mapping) else {"type": runner}
    name = options.pop("type", None) or DEFAULT
    options |= implied_options(name, options)
    return cast("_T", as_dataclass(backend_type(name), options, f"the runner {name!r}"))
