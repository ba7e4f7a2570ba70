"""Corrections for changes of semantics between opsets that ONNX's version converter silently ignores."""

from __future__ import annotations

import numpy as np

from onnxchain.errors import StepError
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, edits


def fix_before_conversion(graph: Graph, old: int, new: int) -> None:
    """Prepare nodes for ONNX's version converter, and raise `StepError` for those that it would get wrong."""
    analysis = Analysis(graph.index)
    for node in graph.nodes():
        if node.op in ("Softmax", "LogSoftmax") and new < 13 <= old:
            _require_last_axis(analysis, node)
        elif node.op in ("Softmax", "LogSoftmax") and old < 13 <= new:
            _shield_from_subgraphs(node)
        elif node.op == "GroupNormalization" and old < 21 <= new:
            _repeat_per_channel(analysis, node)


def fix_after_conversion(graph: Graph, old: int, new: int) -> None:
    """Correct the Resize nodes in the output of ONNX's version converter."""
    if old <= 10 < new:
        analysis = Analysis(graph.index)
        for node in (node for node in graph.nodes() if node.op == "Resize"):
            # The defaults changed in opset 11.
            edits.set_attribute(node, "coordinate_transformation_mode", "asymmetric")
            if node.attribute("mode", "nearest") == "nearest":
                edits.set_attribute(node, "nearest_mode", "floor")
                if old == 10:
                    _keep_opset10_rounding(analysis, node, graph.notes)


def _require_last_axis(analysis: Analysis, node: Node) -> None:
    """Refuse a Softmax or LogSoftmax that is not over the last axis: before opset 13 they span all later axes too."""
    axis, shape = node.attribute("axis", -1), analysis[node.inputs[0]].shape
    if axis != -1 and (shape is None or any(size != 1 for size in shape[axis + 1 :])):
        raise StepError(f"{node} runs over axis {axis} alone, which no opset before 13 can express.")


def _shield_from_subgraphs(node: Node) -> None:
    """Put an Identity between a Softmax or LogSoftmax and its consumers if one of them is in a subgraph.

    The converter inserts a Reshape after these ops, but does not update consumers in subgraphs.
    """
    result = node.outputs[0]
    if any(reader.scope is not node.scope for reader in result.readers):
        edits.set_output(node, 0, edits.new_tensor(node.scope, result.name))
        edits.add_node(node.scope, "Identity", node.outputs, [result])


def _repeat_per_channel(analysis: Analysis, node: Node) -> None:
    """Repeat a GroupNormalization's per-group scale and bias for each channel, as opset 21 requires."""
    channels = (analysis[node.inputs[0]].shape or (None, None))[1]
    if not isinstance(channels, int) or not all(analysis[tensor].constant for tensor in node.inputs[1:]):
        raise StepError(f"{node} needs a fixed number of channels and a constant scale and bias for opset 21 or later.")
    for position, tensor in enumerate(node.inputs[1:], 1):
        value = analysis.value(tensor)
        repeated = analysis.index.weights.make_tensor(np.repeat(value, channels // value.size))
        edits.set_input(node, position, edits.add_constant(node.scope, tensor.name, repeated))


def _keep_opset10_rounding(analysis: Analysis, node: Node, notes: list[str]) -> None:
    """Keep the rounding of a nearest Resize of opset 10, where backends round up to shrink and down to enlarge."""
    scales = analysis[node.inputs[2]]
    if not scales.constant or scales.value is None:
        notes.append(f"assumed that {node} enlarges its input. If it shrinks it, it now picks different pixels")
    elif scales.value.min() < 1 < scales.value.max():
        raise StepError(f"{node} both shrinks and enlarges, and no later opset rounds that as opset 10 does.")
    elif scales.value.min() < 1:
        edits.set_attribute(node, "nearest_mode", "ceil")
