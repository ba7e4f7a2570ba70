"""The interface of a way to quantize a node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.weight_store import Constants, QuantizedWeights
from onnxchain.loaders.graph.target import Target


@dataclass(frozen=True)
class WriteContext:
    """What the schemes of one graph share while they are written."""

    target: Target
    weights: QuantizedWeights
    layers: Mapping[Node, Layer]
    """The layers that are being quantized, in any scheme."""
    constants: Constants = field(default_factory=Constants)


@dataclass(frozen=True)
class Scheme:
    """How a node is quantized: its number format, the opset that this needs, and the nodes that are written for it."""

    grid: Grid
    """The number format of the node's weight."""

    def least_opset(self, layer: Layer, target: Target) -> int:
        """Return the lowest opset that has this scheme's form of a layer. By default that is a DequantizeLinear."""
        if self.grid.block:
            return 21
        return 13 if layer.dtype == np.float32 else 19

    @classmethod
    def write(cls, context: WriteContext, nodes: Mapping[Node, Self]) -> None:
        """Quantize all nodes of a graph that have this kind of scheme. They come in running order."""
        raise NotImplementedError


def weight_bits(graph: Graph, reduce_range: bool | None, target: Target) -> int:
    """Return the bits of weights that meet 8-bit activations.

    Without VNNI, x86 adds pairs of products in 16 bits, which weights of 7 bits cannot exceed.
    """
    if reduce_range is None and target.may_saturate:
        graph.notes.append("uses 7 bits of each int8 weight, since x86 CPUs without VNNI overflow on 8 (reduce_range)")
        return 7
    return 7 if reduce_range else 8
