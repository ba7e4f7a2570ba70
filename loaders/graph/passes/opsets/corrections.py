"""Changes of meaning between opsets that ONNX's converter passes over in silence."""

from __future__ import annotations

import numpy as np

from onnxchain.errors import StepError
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, edits


def fix_before_conversion(graph: Graph, old: int, new: int) -> None:
    """Prepare nodes for the converter, or refuse those that it would get wrong."""
    analysis = Analysis(graph.index)
    for node in graph.nodes():
        if node.op in ("Softmax", "LogSoftmax") and new < 13 <= old:
            _require_last_axis(analysis, node)
        elif node.op in ("Softmax", "LogSoftmax") and old < 13 <= new:
            _shield_from_subgraphs(node)
        elif node.op == "GroupNormalization" and old < 21 <= new:
            _spread_over_channels(analysis, node)


def fix_after_conversion(graph: Graph, old: int, new: int) -> None:
    """Correct what the converter made."""
    if old <= 10 < new:
        analysis = Analysis(graph.index)
        for node in (node for node in graph.nodes() if node.op == "Resize"):
            # The defaults changed in opset 11.
            edits.set_attribute(node, "coordinate_transformation_mode", "asymmetric")
            if node.attribute("mode", "nearest") == "nearest":
                edits.set_attribute(node, "nearest_mode", "floor")
                if old == 10:
                    _round_as_before(analysis, node, graph.notes)


def _require_last_axis(analysis: Analysis, node: Node) -> None:
    """Before opset 13 these ops ran over all axes from `axis` on."""
    axis, shape = node.attribute("axis", -1), analysis[node.inputs[0]].shape
    if axis != -1 and (shape is None or any(size != 1 for size in shape[axis + 1 :])):
        raise StepError(f"{node} runs over axis {axis} alone, which no opset before 13 can say.")


def _shield_from_subgraphs(node: Node) -> None:
    """The converter puts a Reshape after these ops, and fails to tell a reader in a subgraph."""
    result = node.outputs[0]
    if any(reader.scope is not node.scope for reader in result.readers):
        edits.set_output(node, 0, edits.new_tensor(node.scope, result.name))
        edits.add_node(node.scope, "Identity", node.outputs, [result])


def _spread_over_channels(analysis: Analysis, node: Node) -> None:
    """Opset 21 wants a scale and a bias for each channel, where there was one for each group."""
    channels = (analysis[node.inputs[0]].shape or (None, None))[1]
    if not isinstance(channels, int) or not all(analysis[tensor].constant for tensor in node.inputs[1:]):
        raise StepError(f"{node} needs a fixed number of channels, scale and bias to pass opset 21.")
    for position, tensor in enumerate(node.inputs[1:], 1):
        value = analysis.value(tensor)
        spread = analysis.index.weights.make_tensor(np.repeat(value, channels // value.size))
        edits.set_input(node, position, edits.add_constant(node.scope, tensor.name, spread))


def _round_as_before(analysis: Analysis, node: Node, notes: list[str]) -> None:
    """In opset 10, backends round up where they shrink an image and down where they enlarge it."""
    scales = analysis[node.inputs[2]]
    if not scales.constant or scales.value is None:
        notes.append(f"took {node} to enlarge. If it shrinks, it now picks other pixels")
    elif scales.value.min() < 1 < scales.value.max():
        raise StepError(f"{node} both shrinks and enlarges, and no later opset rounds that as opset 10 does.")
    elif scales.value.min() < 1:
        edits.set_attribute(node, "nearest_mode", "ceil")
