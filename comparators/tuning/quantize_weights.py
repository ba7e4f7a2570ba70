"""The `QuantizeWeights` step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.comparators.tuning.calibration import compensate_weights
from onnxchain.comparators.tuning.observation import calibration_feeds
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.passes import Layer, Target
from onnxchain.runners.inputs.spec import InputsLike, as_inputs


@dataclass(frozen=True)
class QuantizeWeights(Transform):
    """Store the weights of MatMul, Gemm and embeddings in 4 or 8 bits, with a scale for each block of a row.

    This is what makes a language model small and fast. An embedding that is tied to the head is stored once, and a
    large one in 8 bits. Local functions are inlined.
    """

    bits: int = 4
    """4 or 8."""
    block_size: int = 32
    """How many weights share a scale: a power of two from 16 to 256. A layer whose width it does not divide gets a
    smaller one."""
    inputs: InputsLike = None
    """Real feeds. With them, each 4-bit weight is rounded so as to make up for the errors of the others, which leaves a
    fraction of the error."""
    embeddings: bool = True
    """If False, leave the tables that a Gather reads in floats."""
    target: Target = "onnxruntime"
    """The backend that the result is for, which decides its form."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits must be 4 or 8, not {self.bits}.")
        if self.block_size not in (16, 32, 64, 128, 256):
            raise InputError(f"block_size must be a power of two from 16 to 256, not {self.block_size}.")

    def transform(self, graph: Graph) -> None:
        passes.prepare_for_quantizing(graph, self.target)
        layers = self._layers(graph)
        grids = passes.weight_grids(layers, self.bits, self.block_size, self.target)
        if left := [layer for layer in layers if layer.key not in grids]:
            names = listed([layer.name for layer in left], 3)
            graph.notes.append(f"left {names} in floats, since no block size divides a width of {left[0].shape[1]}")
        if not grids:
            graph.notes.append(passes.nothing_to_quantize(graph))
            return
        if odd := [layer for layer in layers if layer.key in grids and layer.shape[1] % self.block_size]:
            names, width = listed([layer.name for layer in odd], 3), odd[0].shape[1]
            graph.notes.append(
                f"used other blocks for {names}, since {self.block_size} does not divide a width of {width}"
            )
        passes.raise_opset(graph, passes.least_opset(layers, grids, self.target), "which quantized weights need")
        weights = passes.QuantizedWeights(graph.weights)
        if self.inputs is not None:
            compensate_weights(graph, calibration_feeds(graph, as_inputs(self.inputs)), grids, weights)
        passes.Quantizer(self.target, weights).apply(graph, grids)
        counts = {bits: sum(grid.bits == bits for grid in grids.values()) for bits in (4, 8)}
        graph.notes.append("quantized " + " and ".join(f"{n} layers to {bits} bits" for bits, n in counts.items() if n))

    def _layers(self, graph: Graph) -> list[Layer]:
        kept, kinds = (
            passes.select_nodes(graph, self.keep_ops, self.keep_nodes),
            ("matrix", "table")[: 1 + self.embeddings],
        )
        layers = passes.find_layers(graph).values()
        return [
            layer for layer in layers if layer.kind in kinds and layer.node not in kept and not is_small_table(layer)
        ]


def is_small_table(layer: Layer) -> bool:
    """Whether a layer is a Gather from a table too small to matter, which may well hold exact numbers."""
    return layer.kind == "table" and layer.shape[0] * layer.shape[1] < 1024


quantize_weights = immediate(QuantizeWeights)
