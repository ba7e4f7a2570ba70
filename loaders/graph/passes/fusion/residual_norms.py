"""Joining a norm with the residual Add before it, as ONNX Runtime's ops."""

from __future__ import annotations

from collections.abc import Collection

from onnxchain.loaders.graph.analysis import Analysis, Assumptions
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder


def fuse_residual_norms(graph: Graph, ops: Collection[str]) -> None:
    """Write those of SkipLayerNormalization and SkipSimplifiedLayerNormalization that are among `ops`."""
    main, analysis = graph.index.main, Analysis(graph.index, Assumptions(names_are_sizes=True))
    for norm in [node for node in main.sorted_nodes() if f"com.microsoft::Skip{node.op}" in ops]:
        add, shape = norm.inputs[0].made_by("Add"), analysis[norm.inputs[0]].shape or ()
        if not add or len(shape) != 3 or norm.attribute("axis", -1) not in (-1, 2) or any(norm.outputs[1:]):
            continue
        weights = [tensor for tensor in norm.inputs[1:] if tensor]
        if any(analysis[t].shape != shape for t in add.inputs) or any(analysis[t].shape != shape[2:] for t in weights):
            continue
        if len({analysis[t].dtype for t in (*add.inputs, *weights)}) > 1 or not all(t.is_stored for t in weights):
            continue
        inputs, total = [*add.inputs, *weights], add.outputs[0]
        outputs = [norm.outputs[0]]
        edits.remove_node(norm)
        edits.remove_node(add)
        outputs += [graph.index.omitted, graph.index.omitted, total] if total.is_used else []
        epsilon = norm.attribute("epsilon", 1e-5)
        joined = NodeBuilder(main, "").node(f"Skip{norm.op}", inputs, outputs, "com.microsoft", epsilon=epsilon)
        joined.name = norm.name
