"""Rewriting size computations so that an extracted part of a model depends only on its own inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis, Dim, symbol_named, symbols_in
from onnxchain.loaders.graph.ir import Tensor, edits


def localize_sizes(analysis: Analysis, inputs: Sequence[Tensor]) -> None:
    """Recompute sizes from the shapes of `inputs`, where they depend on other model inputs but do not have to.

    PyTorch's exporter reads a dynamic size from a model input, even if the code took it from an intermediate tensor.
    Without this rewrite, a part that starts at `inputs` would still need that model input.
    """
    main = analysis.index.main
    axes = {dim: (tensor, axis) for tensor in inputs for axis, dim in enumerate(analysis[tensor].shape or ())}
    outside = {tensor for tensor in main.inputs if tensor.is_fed}.difference(inputs)
    for node in main.sorted_nodes():
        if outside.isdisjoint(node.dependencies()):
            continue
        for position, tensor in enumerate(node.outputs):
            if not tensor or tensor in inputs:
                continue
            info = analysis[tensor]
            sizes = info.elements if info.dtype == TensorProto.INT64 else None
            if sizes and info.value is not None and all(n in axes or symbols_in(n).issubset(axes) for n in sizes):
                edits.set_output(node, position, edits.new_tensor(main, tensor.name))
                _compute_from_shapes(tensor, sizes, info.value.shape, axes)
            else:
                outside.add(tensor)


def _compute_from_shapes(
    result: Tensor, sizes: list[Dim], shape: Sequence[int], axes: dict[Dim, tuple[Tensor, int]]
) -> None:
    """Add nodes that compute `result`, with these elements and shape, from the tensor dimensions in `axes`."""
    scope = result.scope

    def constant(values: Sequence[int]) -> Tensor:
        stored = scope.index.weights.make_tensor(np.array(values, np.int64))
        return edits.add_constant(scope, f"{result.name}_k", stored)

    def apply(op: str, *operands: Tensor, **attributes: int) -> Tensor:
        return edits.add_node(scope, op, operands, [edits.new_tensor(scope, result.name)], attributes).outputs[0]

    def compute(size: Dim) -> Tensor:
        if isinstance(size, int):
            return constant([size])
        if size in axes:
            return apply("Gather", apply("Shape", axes[size][0]), constant([axes[size][1]]))
        products: list[list[Dim]] = [[factor, *map(symbol_named, names)] for names, factor in size.terms.items()]
        terms = [functools.reduce(functools.partial(apply, "Mul"), map(compute, factors)) for factors in products]
        return functools.reduce(functools.partial(apply, "Add"), terms)

    pieces = map(compute, sizes)
    edits.add_node(scope, "Reshape", [apply("Concat", *pieces, axis=0), constant(shape)], [result])
