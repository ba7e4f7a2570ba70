"""The on-disk cache of TensorRT engines."""

from __future__ import annotations

import hashlib
import json
import logging
import platform

from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph.weights import write_file
from onnxchain.runners.cache_folder import cache_folder
from onnxchain.runners.trt import cuda, library

_log = logging.getLogger(__name__)
_MAGIC = b"onnxchain engine 1\n"


class CachedEngine:
    """The cache entry for one engine, keyed by `recipe`, the TensorRT version, the platform and the GPU."""

    def __init__(self, recipe: object) -> None:
        # TensorRT-RTX builds for an architecture or, without a GPU, for several.
        gpu = str(library.rtx_architecture()) if library.is_rtx() else cuda.describe_gpu()
        key = json.dumps([library.version(), platform.system(), platform.machine(), gpu, recipe], sort_keys=True)
        self._path = cache_folder() / "engines" / hashlib.sha256(_MAGIC + key.encode()).hexdigest()

    def read(self) -> bytes | None:
        """Return the serialized engine, or None if the entry is missing or corrupt."""
        try:
            with open(self._path, "rb") as file:
                header, plan = file.read(len(_header(b""))), file.read()
        except OSError:
            return None
        return plan if header == _header(plan) else None

    def write(self, plan: bytes) -> None:
        """Store a serialized engine. A failure to write is only logged as a warning."""
        try:
            write_file(self._path, [_header(plan), plan])
        except OnnxchainError as error:
            _log.warning("The engine is not cached: %s", error)


def _header(plan: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(plan).digest()
