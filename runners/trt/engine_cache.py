"""Engines that are kept between runs."""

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
    """The place of the engine that this TensorRT builds, on this machine, from what `recipe` describes."""

    def __init__(self, recipe: object) -> None:
        # An engine of TensorRT-RTX is for every GPU that it supports.
        target = "portable" if library.is_rtx() else cuda.describe_gpu()
        key = json.dumps([library.version(), platform.system(), platform.machine(), target, recipe], sort_keys=True)
        self._path = cache_folder() / "engines" / hashlib.sha256(_MAGIC + key.encode()).hexdigest()

    def read(self) -> bytes | None:
        """The engine, unless it is absent or damaged."""
        try:
            with open(self._path, "rb") as file:
                head, plan = file.read(len(_head(b""))), file.read()
        except OSError:
            return None
        return plan if head == _head(plan) else None

    def write(self, plan: bytes) -> None:
        try:
            write_file(self._path, [_head(plan), plan])
        except OnnxchainError as error:
            _log.warning("The engine is not cached: %s", error)


def _head(plan: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(plan).digest()
