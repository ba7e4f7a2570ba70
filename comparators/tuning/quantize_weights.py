"""The `QuantizeWeights` step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.comparators.tuning.observation import CalibrationFeeds
from onnxchain.errors import BackendError, InputError, OnnxchainError, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import Raised, quantize
from onnxchain.loaders.graph.target import TargetLike, as_target
from onnxchain.runners.base import Backend, BackendLike, as_backend
from onnxchain.runners.inputs.spec import InputsLike, as_inputs

_ATTEMPTS = 3
_FEEDS_FOR_OUTLIERS = 4
"""The channels that matter are loud on every input."""


@dataclass(frozen=True)
class QuantizeWeights(CheckedTransform):
    """Store the weights of MatMul, Gemm and embeddings in 4 or 8 bits, with a scale for each block of a row.

    This is what makes a language model small and fast. An embedding that is tied to the head is stored once, and a
    large one in 8 bits. ONNX Runtime also rounds the input of each such layer to 8 bits, so a few channels with
    outliers go around the layer in floats. Without `inputs`, they are found on a generated feed. Local functions are
    inlined.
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
    target: TargetLike = "onnxruntime"
    """The runner that the result is for, which decides its form."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    runner: BackendLike = None
    """The runner of the float model, for one that needs custom ops or a GPU. The default is ONNX Runtime on the CPU."""
    hold_out: bool = False
    """Whether to calibrate on only half of the feeds, as the searches do, so that the others can confirm the result."""
    raise_nodes: Raised | None = None
    """Layers that are calibrated with the others, but keep a higher precision. It maps a node's first output to
    `weights`, for 8-bit weights with float activations, or to `float`. `optimize` writes it into a recipe."""

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"bits must be 4 or 8, not {self.bits}.")
        if self.block_size not in (16, 32, 64, 128, 256):
            raise InputError(f"block_size must be a power of two from 16 to 256, not {self.block_size}.")

    def transform(self, graph: Graph) -> None:
        if plan := self.plan(graph):
            counts = Counter(scheme.grid.bits for scheme in plan.apply(self.raise_nodes).values())
            graph.notes.append("quantized " + " and ".join(f"{counts[n]} layers to {n} bits" for n in sorted(counts)))

    def plan(self, graph: Graph) -> quantize.Plan | None:
        """Prepare and calibrate a graph, and return how to quantize it."""
        quantizer = quantize.Quantizer(graph, as_target(self.target))
        quantize.prepare_for_quantizing(graph)
        kept = quantize.kept_nodes(graph, self.keep_ops, self.keep_nodes)
        kinds = ("matrix", "table") if self.embeddings else ("matrix",)
        found = (layer for layer in quantize.find_layers(graph).values() if layer.node not in kept)
        layers = [layer for layer in found if layer.kind in kinds and not layer.is_small_table]
        schemes = quantize.weight_schemes(layers, self.bits, self.block_size, quantizer.target)
        if left := [layer for layer in layers if layer.key not in schemes]:
            names = listed([layer.name for layer in left], 3)
            graph.notes.append(f"left {names} in floats, since no block size divides a width of {left[0].shape[1]}")
        tables = (layer.node for layer in quantize.find_layers(graph).values() if layer.kind == "table")
        quantize.warn_of_float_weights(graph, [*kept, *tables, *(layer.node for layer in layers)])
        if not schemes:
            graph.notes.append(quantize.nothing_to_quantize(graph))
            return None
        if self.block_size not in (sizes := quantizer.target.block_sizes):
            graph.notes.append(f"used the blocks that {quantizer.target.name} takes: {' or '.join(map(str, sizes))}")
        elif odd := [layer for layer in layers if layer.key in schemes and layer.shape[1] % self.block_size]:
            names, width = listed([layer.name for layer in odd], 3), odd[0].shape[1]
            graph.notes.append(
                f"used other blocks, or 8 bits, for {names}, since {self.block_size} does not divide width {width}"
            )
        quantizer.raise_opset(graph, schemes)
        backend = as_backend(self.runner)
        if self.inputs is not None:
            feeds = CalibrationFeeds.read(graph, as_inputs(self.inputs), backend, self.hold_out)
            schemes = quantize.separate_outliers(graph, feeds.first(_FEEDS_FOR_OUTLIERS).observe, schemes, quantizer)
            quantize.compensate_weights(graph, feeds.observe, schemes, quantizer)
        else:
            schemes = _on_a_generated_feed(graph, backend, schemes, quantizer)
        return quantize.Plan(graph, quantizer, schemes)


quantize_weights = immediate(QuantizeWeights)


def _on_a_generated_feed(
    graph: Graph, backend: Backend, schemes: dict[str, quantize.Scheme], quantizer: quantize.Quantizer
) -> dict[str, quantize.Scheme]:
    """Separate the outliers on the first feed that runs. A model that none suits is still quantized."""
    errors: list[OnnxchainError] = []
    try:
        for feeds in itertools.islice(CalibrationFeeds.unchecked(graph, backend), _ATTEMPTS):
            try:
                return quantize.separate_outliers(graph, feeds.observe, schemes, quantizer)
            except BackendError as error:
                errors.append(error)
    except InputError as error:
        errors.append(error)
    graph.notes.append(f"could not look for outliers on a generated feed, so give inputs: {errors[0]}")
    return schemes
