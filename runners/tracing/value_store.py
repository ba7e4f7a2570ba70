"""Recorded values that stay in memory up to a limit, and go to disk beyond it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from onnxchain.loaders.graph.dtypes import raw_bytes
from onnxchain.loaders.graph.weights import ScratchFile, Span

_NEVER_SPILL_BYTES = 4096
_Key = TypeVar("_Key")


@dataclass(frozen=True)
class _Spilled:
    """An array that was written to the scratch file."""

    span: Span
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ValueStore(Generic[_Key]):
    """Keeps a copy of each value that it is given, the first `memory` bytes of them in memory."""

    def __init__(self, memory: int) -> None:
        self._values: dict[_Key, Any] = {}
        self._free_bytes = memory
        self._scratch: ScratchFile | None = None

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __getitem__(self, key: _Key) -> Any:
        if isinstance(value := self._values[key], _Spilled):
            return np.frombuffer(value.span.read(), value.dtype).reshape(value.shape)
        return value

    def __setitem__(self, key: _Key, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            if value.nbytes > max(self._free_bytes, _NEVER_SPILL_BYTES):
                self._scratch = self._scratch or ScratchFile()
                span = self._scratch.append([raw_bytes(np.asarray(value))], value.nbytes)
                value = _Spilled(span, value.dtype, value.shape)
            else:
                value = np.array(value)  # the backend's array may keep all of its session's memory alive
                self._free_bytes -= value.nbytes
        self._values[key] = value

    def form(self, key: _Key) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
        """Return a value's dtype and shape without reading it from disk, or None if it is not an array."""
        value = self._values[key] if key in self._values else self[key]
        return (value.dtype, value.shape) if isinstance(value, np.ndarray | _Spilled) else None
