"""`Fuse`: turn the layers of a transformer into single ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxchain.errors import InputError
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import fuse_layers, inline_functions, is_foldable
from onnxchain.loaders.graph.target import Target, TargetLike, as_target
from onnxchain.loaders.pretrained.sidecars import context_length

_SHORTEST, _LONGEST = 8, 2**20


@dataclass(frozen=True)
class Fuse(CheckedTransform):
    """Simplify a model, and replace its attention, RMS norm, rotary embedding and GELU with single ops.

    Attention is recognized by what it computes, with masks, a cache and grouped heads. A note says why any Softmax was
    left as it is. Local functions are inlined.
    """

    target: Literal["onnx", "standard"] | TargetLike = "onnx"
    """The runner whose ops to use. `onnx`, or `standard`, means the standard's ops, which need opset 23.
    `onnxruntime` needs 17, and gives a model that other backends may not run. The opset rises only if something
    fuses."""
    left_padding: bool = False
    """Whether a decoder has to take left padding. If not, and if the target has GroupQueryAttention, that op takes over
    the cache and the rotary embedding, which is much faster in a long context."""
    max_length: int | None = None
    """The most tokens that such a decoder takes. The default is what its `config.json` says, or else 8,192."""

    def __post_init__(self) -> None:
        if self.max_length is not None and not _SHORTEST <= self.max_length <= _LONGEST:
            raise InputError(f"max_length must be from {_SHORTEST} to {_LONGEST:,}, not {self.max_length}.")

    def transform(self, graph: Graph) -> None:
        target = Target(name="onnx") if self.target in ("onnx", "standard") else as_target(self.target)
        if is_foldable(graph):
            inline_functions(graph)
            longest = self.max_length or min(max(context_length(graph.origin.path), _SHORTEST), _LONGEST)
            fuse_layers(graph, target, None if self.left_padding else longest)


fuse = immediate(Fuse)
