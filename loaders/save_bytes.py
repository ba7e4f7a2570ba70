"""`SaveBytes`: write bytes to a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.weights import write_file
from onnxchain.loaders.sources import to_bytes


@dataclass(frozen=True)
class SaveBytes(Loader[bytes]):
    """Write bytes to a file atomically, and pass them on to the next step."""

    continues_model: ClassVar[bool] = True

    obj: bytes | Callable[[], bytes]
    """The bytes to write, or a loader or callable that returns them."""
    path: FilePath
    """The file to write."""

    def sources(self) -> tuple[Any, ...]:
        return (self.obj,)

    def load(self, upstream: Upstream) -> bytes:
        data = to_bytes(upstream.value(self.obj))
        write_file(Path(self.path).expanduser(), [data])
        return data


save_bytes = immediate(SaveBytes)
