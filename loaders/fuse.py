"""`Fuse`: turn the layers of a transformer into single ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxchain.errors import InputError
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import fuse_layers, inline_functions, is_foldable, raise_opset


@dataclass(frozen=True)
class Fuse(Transform):
    """Simplify a model, and replace its attention, RMS norm, rotary embedding and GELU with single ops.

    Attention is recognized by what it computes, with masks, a cache and grouped heads. A note says why any Softmax was
    left as it is. Local functions are inlined.
    """

    target: Literal["onnx", "standard", "onnxruntime"] = "onnx"
    """Whose ops to use. `onnx`, or `standard`, raises the opset to 23. `onnxruntime` raises it to 17, and gives a model
    that other backends may not run."""

    def transform(self, graph: Graph) -> None:
        if self.target not in ("onnx", "standard", "onnxruntime"):
            raise InputError(f"target must be 'onnx' or 'onnxruntime', not {self.target!r}.")
        if not is_foldable(graph):
            return
        for_runtime = self.target == "onnxruntime"
        inline_functions(graph)
        raise_opset(graph, 17 if for_runtime else 23, "which the fused ops need")
        fuse_layers(graph, for_runtime)


fuse = immediate(Fuse)
