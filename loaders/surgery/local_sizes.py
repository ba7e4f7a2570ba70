"""Making a part of a model take its sizes from its own inputs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis, Dim, symbol_named, symbols_in
from onnxchain.loaders.graph.ir import Tensor, edits


def localize_sizes(analysis: Analysis, inputs: Sequence[Tensor]) -> None:
    """Where a size comes from outside the part and follows from those of its inputs, work it out from them.

    PyTorch's exporter takes a dynamic size from the model's own input, whichever tensor the code asked for it.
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
            fact = analysis[tensor]
            sizes = fact.elements if fact.dtype == TensorProto.INT64 else None
            if sizes and fact.value is not None and all(_follows(size, axes) for size in sizes):
                edits.set_output(node, position, edits.new_tensor(main, tensor.name))
                _define(tensor, sizes, fact.value.shape, axes)
            else:
                outside.add(tensor)


def _follows(size: Dim, axes: Collection[Dim]) -> bool:
    return size in axes or symbols_in(size).issubset(axes)


def _define(result: Tensor, sizes: list[Dim], shape: Sequence[int], axes: dict[Dim, tuple[Tensor, int]]) -> None:
    scope = result.scope

    def constant(values: Sequence[int]) -> Tensor:
        return edits.add_constant(
            scope, f"{result.name}_k", scope.index.weights.make_tensor(np.array(values, np.int64))
        )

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
