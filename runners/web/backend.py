"""The runner and backend for onnxruntime-web."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import onnx

from onnxchain.errors import BackendError, listed
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.io import hand_off
from onnxchain.loaders.graph.target import Target
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.model_runner import ModelRunner
from onnxchain.runners.providers.targets import CPU
from onnxchain.runners.web.node import Node

_MAX_FILE_BYTES = 2**31 - 1
"""Node reads no larger file."""


@dataclass(frozen=True)
class WebBackend(Backend):
    """onnxruntime-web's WebAssembly build, in Node, on one thread."""

    cacheable: ClassVar[bool] = False
    """Which package Node finds is not part of a key."""

    optimization_level: Literal["none", "basic", "extended", "all"] = "all"
    """How much ONNX Runtime optimizes the graph before running it."""

    def target(self) -> Target:
        return replace(CPU, name="web", may_saturate=False)

    def optimizing(self, level: Literal["none", "basic", "extended"]) -> Backend:
        return replace(self, optimization_level=level)

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        return _WebRunner(model, self.optimization_level)


class _WebRunner(ModelRunner):
    def __init__(self, model: ModelSource, level: str) -> None:
        super().__init__(model, None, "web")
        self._level = "disabled" if level == "none" else level

    def load_impl(self, graph: Graph) -> None:
        self._node, main = Node.take(), graph.index.main
        try:
            ports = (*main.input_ports, *main.output_ports)
            if others := [port.tensor.name for port in ports if protos.is_container(port.info)]:
                raise BackendError(f"onnxruntime-web takes and gives only tensors, unlike {listed(others, 3)}.")
            with hand_off(graph, fills_subgraphs=True) as files:  # it finds no external data there
                tensors = protos.all_tensors(onnx.load_from_string(files.model))
                names = {entry.value for t, _ in tensors for entry in t.external_data if entry.key == "location"}
                if large := [name for name in names if (files.folder / name).stat().st_size > _MAX_FILE_BYTES]:
                    raise BackendError(f"onnxruntime-web cannot load {large[0]}, which is larger than 2 GB.")
                model = {"model": np.frombuffer(files.model, np.uint8)}
                options: dict[str, Any] = {"folder": str(files.folder), "locations": [*names], "level": self._level}
                self._node.ask("load", "cannot load the model", model, **options)
        except BaseException:
            self._node.give_back()
            raise

    def deactivate_impl(self) -> None:
        self._node.give_back()

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        reply, outputs = self._node.ask("infer", "failed", feed_dict)
        self.inference_time = reply["seconds"]
        return outputs

    def library_version(self) -> str:
        return f"onnxruntime-web {self._node.version}"
