"""`OnnxFromBytes`: parse a serialized model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from onnx import ModelProto

from onnxchain.loaders.base import Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import read_bytes
from onnxchain.loaders.sources import to_bytes


@dataclass(frozen=True)
class OnnxFromBytes(Loader[ModelProto]):
    """Parse a serialized model from bytes."""

    continues_model: ClassVar[bool] = True

    serialized_onnx: bytes | Callable[[], bytes]
    """The serialized model, or a loader or callable that returns it."""

    def sources(self) -> tuple[Any, ...]:
        return (self.serialized_onnx,)

    def load(self, upstream: Upstream) -> Graph:
        return read_bytes(to_bytes(upstream.value(self.serialized_onnx)))


onnx_from_bytes = immediate(OnnxFromBytes)
