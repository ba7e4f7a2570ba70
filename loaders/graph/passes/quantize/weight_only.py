"""The forms in which each target takes quantized weights with float activations."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import Tensor, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid
from onnxchain.loaders.graph.passes.quantize.weight_store import Constants, QuantizedWeights

_RUNTIME = "com.microsoft"
_INT8_ACTIVATIONS = 4
"""The accuracy level at which ONNX Runtime rounds activations by block. Without that, it is no faster than floats."""


def grid_for(layer: Layer, bits: int, block_size: int, target: str) -> Grid | None:
    """Return the nearest grid that a target takes for a layer, or None if no block size fits its width."""
    if layer.kind == "conv" or (
        target != "onnxruntime" and (layer.kind == "table" or (bits, target) == (8, "tensorrt"))
    ):
        return Grid()
    sizes = [size for size in (block_size >> shift for shift in range(9)) if size >= 16]
    block = next((size for size in sizes if layer.shape[1] % size == 0), None)
    if block is None and (target, layer.kind) == ("onnxruntime", "matrix") and layer.shape[1] >= 16:
        block = next(size for size in sizes if size <= layer.shape[1])  # its op pads the last block
    return None if block is None else Grid(bits, block, is_symmetric=bits == 8 or target == "tensorrt")


def replace_product(layer: Layer, multiply: Callable[[NodeBuilder, Tensor], Tensor]) -> None:
    """Replace a MatMul or a Gemm with the nodes that `multiply` adds for its input, and with its bias."""
    node, new = layer.node, NodeBuilder(layer.node.scope, layer.key)
    result = multiply(new, new.op("Transpose", node.inputs[0]) if node.attribute("transA") else node.inputs[0])

    def scaled(tensor: Tensor, name: str) -> Tensor:
        factor = node.attribute(name, 1.0)
        return tensor if factor == 1 else new.op("Mul", tensor, new.constant(factor, layer.dtype))

    result = scaled(result, "alpha")
    if node.op == "Gemm" and len(node.inputs) > 2 and node.inputs[2]:
        result = new.op("Add", result, scaled(node.inputs[2], "beta"))
    new.replace(node, result)


def write_for_runtime(layer: Layer, grid: Grid, weights: QuantizedWeights, constants: Constants) -> None:
    """Use ONNX Runtime's MatMulNBits or GatherBlockQuantized. A tied embedding has the same bytes for both."""
    packed, (count, width) = weights.packed(layer, grid), layer.shape
    codes, scales = (
        constants.add(layer, grid, role, value) for role, value in (("codes", packed.codes), ("scales", packed.scales))
    )
    zeros = None if packed.zeros is None else constants.add(layer, grid, "zeros", packed.zeros)
    options = {"bits": grid.bits, "block_size": grid.block}
    if layer.kind == "matrix":
        sizes = {"K": width, "N": count, "accuracy_level": _INT8_ACTIVATIONS}
        replace_product(
            layer, lambda new, x: new.op("MatMulNBits", x, codes, scales, zeros, domain=_RUNTIME, **sizes, **options)
        )
        return
    new = NodeBuilder(layer.node.scope, layer.key)
    table = new.op("Reshape", codes, new.constant([count, -1]))
    new.replace(
        layer.node,
        new.op(
            "GatherBlockQuantized",
            table,
            layer.node.inputs[1],
            scales,
            zeros,
            domain=_RUNTIME,
            gather_axis=0,
            quantize_axis=1,
            **options,
        ),
    )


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
