"""The forms in which each target takes quantized weights with float activations."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import Node, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.dynamic import INTEGER_OPSET, Dynamic, DynamicWriter, replace_product
from onnxchain.loaders.graph.passes.quantize.layers import Layer, tied_weights
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme, WriteContext
from onnxchain.loaders.graph.passes.quantize.weight_store import Constants, QuantizedWeights
from onnxchain.loaders.graph.target import Target

_RUNTIME = "com.microsoft"
_INT8_ACTIVATIONS = 4
"""The accuracy level at which ONNX Runtime rounds activations by block. Without that, it is no faster than floats."""


_GATHER, _MATMUL = f"{_RUNTIME}::GatherBlockQuantized", f"{_RUNTIME}::MatMulNBits"
_VOCABULARY = 4096
"""A tied table with this many rows is a vocabulary. It gets 8 bits, since its errors go straight into the logits."""
_MINOR_TABLE = 0.02
"""A table with a smaller share of the weights, such as that of positions, gets 8 bits at next to no cost."""
_VOCABULARY_BLOCK = 128
"""At 8 bits, smaller blocks cost time and gain nothing."""


@dataclass(frozen=True)
class WeightOnly(Scheme):
    """The scheme of a layer whose activations stay in floats."""

    def least_opset(self, layer: Layer, target: Target) -> int:
        return INTEGER_OPSET if _has_own_op(layer, target) else super().least_opset(layer, target)

    @classmethod
    def write(cls, context: WriteContext, nodes: Mapping[Node, Self]) -> None:
        for node, scheme in nodes.items():
            layer, grid = context.layers[node], scheme.grid
            has_own_op = _has_own_op(layer, context.target)
            if has_own_op and grid.block:
                _write_own_op(layer, grid, context.weights, context.constants)
            elif has_own_op and layer.kind == "table":  # a DequantizeLinear would convert the whole table in each run
                DynamicWriter(context).write(layer, Dynamic(grid), False)
            else:
                by_columns = layer.kind == "matrix" and (bool(grid.block) or layer.is_transposed)
                write_dequantized(layer, grid, context.weights, context.constants, by_columns)


def weight_schemes(layers: Collection[Layer], bits: int, block_size: int, target: Target) -> dict[str, Scheme]:
    """Return the scheme for each layer that can take one, by key. A head takes that of the embedding it is tied to."""
    tied, schemes = tied_weights(layers), dict[str, Scheme]()
    tables = {layer.weight: layer for layer in layers if layer.kind == "table"}
    total = sum(layer.size for layer in layers)
    for layer in layers:
        is_tied = layer.weight in tied and not layer.is_transposed
        if is_tied and layer.shape[0] >= _VOCABULARY:
            grid = _grid_for(tables[layer.weight], 8, max(block_size, _VOCABULARY_BLOCK), target)
        elif layer.kind == "table" and layer.weight not in tied and layer.size < _MINOR_TABLE * total:
            grid = _grid_for(layer, 8, block_size, target)
        else:
            grid = _grid_for(tables[layer.weight] if is_tied else layer, bits, block_size, target)
        if grid is not None or layer.kind == "table":
            schemes[layer.key] = WeightOnly(grid or Grid())
    return schemes


def _has_own_op(layer: Layer, target: Target) -> bool:
    return layer.kind != "conv" and (_GATHER if layer.kind == "table" else _MATMUL) in target.quantized_ops


def _grid_for(layer: Layer, bits: int, block_size: int, target: Target) -> Grid | None:
    """Return the nearest grid that a target takes for a layer, or None if no block size fits its width."""
    has_own_op, width = _has_own_op(layer, target), layer.shape[1]
    if bits not in target.blocked_bits or not (layer.kind == "matrix" or has_own_op):
        return Grid()
    sizes = sorted(target.block_sizes, reverse=True)
    sizes = [size for size in sizes if size <= block_size] or sizes[-1:]
    block = next((size for size in sizes if width % size == 0), None)
    if block and layer.kind == "table" and bits == 4:
        # Half a byte of zero points at the end of a row is misread before ONNX Runtime 1.27, and refused by WebGPU.
        even = next((size for size in sizes if width % (2 * size) == 0), None)
        block, bits = (even, 4) if even else (block, 8)
    if block is None and has_own_op and layer.kind == "matrix":  # that op pads the last block
        block = next((size for size in sizes if size <= width), None)
    if block is None:
        return None if has_own_op else Grid()
    return Grid(bits, block, is_symmetric=bits == 8 or target.symmetric_weights)


def _write_own_op(layer: Layer, grid: Grid, weights: QuantizedWeights, constants: Constants) -> None:
    """Use ONNX Runtime's MatMulNBits or GatherBlockQuantized. A tied embedding has the same bytes for both."""
    packed, (count, width) = weights.packed(layer, grid), layer.shape
    codes = constants.add(layer, grid, "codes", packed.codes)
    scales = constants.add(layer, grid, "scales", packed.scales)
    # With AVX-512, ONNX Runtime 1.23 silently computes wrong values if the zero points are in an outer graph.
    zeros = constants.add(layer, grid, "zeros", packed.zeros, is_local=True)
    options = {"bits": grid.bits, "block_size": grid.block}
    if layer.kind == "matrix":
        sizes = {"K": width, "N": count, "accuracy_level": _INT8_ACTIVATIONS}
        replace_product(
            layer, lambda new, x: new.op("MatMulNBits", x, codes, scales, zeros, domain=_RUNTIME, **sizes, **options)
        )
        return
    new = NodeBuilder(layer.node.scope, layer.key)
    table = new.op("Reshape", codes, new.constant([count, -1]))
    axes, indices = {"gather_axis": 0, "quantize_axis": 1}, layer.node.inputs[1]
    rows = new.op("GatherBlockQuantized", table, indices, scales, zeros, domain=_RUNTIME, **axes, **options)
    new.replace(layer.node, rows)


def write_dequantized(
    layer: Layer, grid: Grid, weights: QuantizedWeights, constants: Constants, by_columns: bool
) -> None:
    """Put a DequantizeLinear before the weight. `by_columns` stores a matrix as [inputs, outputs]."""
    rounded, new = weights.rounded(layer, grid), NodeBuilder(layer.node.scope, layer.weight.name)
    scales, zeros = rounded.scales.astype(layer.dtype), (rounded.zeros - np.uint8(grid.middle)).view(np.int8)
    scales, zeros = (each[:, 0] if grid.block is None else each.T for each in (scales, zeros))
    role = "columns" if by_columns else "rows"
    inputs = [
        constants.add(layer, grid, f"codes_{role}", weights.signed(layer, grid, by_columns)),
        constants.add(layer, grid, "scales", scales),
        constants.add(layer, grid, "zeros", protos.clone(weights.integers(zeros, grid.bits))),
    ]
    weight = new.op("DequantizeLinear", *inputs, axis=int(by_columns and grid.block is None), block_size=grid.block)
    if layer.node.op == "Gemm":
        edits.set_attribute(layer.node, "transB", None if by_columns else 1)
    elif layer.kind == "matrix" and not by_columns:
        weight = new.op("Transpose", weight, perm=[1, 0])
    edits.set_input(layer.node, int(layer.kind != "table"), weight)
