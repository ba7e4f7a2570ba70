"""Finding out whether a batch that is declared as dynamic works at only one size."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, forget_shapes, refresh_outputs
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.passes.checker import type_conflict

_TRIAL_SIZE = 13
"""A prime, which a built-in shape is unlikely to have room for."""
_MAX_TRIALS = 4


def pinned_batch(graph: Graph, axes: Mapping[str, int]) -> int | None:
    """Return the size that a model has built in, or None if it takes any, or none that can be found."""
    if _fits(graph, axes, _TRIAL_SIZE):
        return None
    analysis = Analysis(graph.index)
    targets = (analysis[node.inputs[1]].elements for node in graph.nodes() if node.op == "Reshape" and node.inputs[1:])
    sizes = dict.fromkeys([1, *(each[0] for each in targets if each and isinstance(each[0], int) and each[0] > 0)])
    return next((size for size in list(sizes)[:_MAX_TRIALS] if _fits(graph, axes, size)), None)


def fix_batch(graph: Graph, axes: Mapping[str, int], size: int) -> None:
    for port in graph.index.main.input_ports:
        if port.tensor.name in axes:
            port.info.type.tensor_type.shape.dim[axes[port.tensor.name]].dim_value = size
    graph.index.edited = True
    forget_shapes(graph.index)
    refresh_outputs(graph.index)


def _fits(graph: Graph, axes: Mapping[str, int], size: int) -> bool:
    """Return whether all shapes fit at a batch size, and the outputs have that size where they declare it."""
    shapes = {port.tensor.name: protos.declared_shape(port.info) or () for port in graph.index.main.input_ports}
    names = {shapes[name][axis] for name, axis in axes.items()} - {None}
    declared = [protos.declared_shape(port.info) or () for port in graph.index.main.output_ports]
    fix_batch(fixed := graph.copy(), axes, size)
    analysis = Analysis(fixed.index, Assumptions(names_are_sizes=True))
    for output, stated in zip(fixed.index.main.outputs, declared, strict=True):
        pairs = zip(stated, analysis[output].shape or (), strict=False)
        if any(name in names and isinstance(real, int) and real != size for name, real in pairs):
            return False
    for node in (node for node in fixed.index.main.nodes if node.op == "Reshape"):
        before, after = (analysis[tensor].static_shape for tensor in (node.inputs[0], node.outputs[0]))
        if before is not None and after is not None and math.prod(before) != math.prod(after):
            return False
    return not type_conflict(fixed)
