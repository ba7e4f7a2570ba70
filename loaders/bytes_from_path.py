"""`BytesFromPath`: read a file as bytes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io import require_file


@dataclass(frozen=True)
class BytesFromPath(Loader[bytes]):
    """Read a file as bytes."""

    path: FilePath
    """The file to read."""

    def load(self, upstream: Upstream) -> bytes:
        path = Path(self.path).expanduser()
        require_file(path)
        return path.read_bytes()


bytes_from_path = immediate(BytesFromPath)
