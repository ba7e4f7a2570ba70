"""Seed random ops, so that they generate the same numbers on both sides of a check."""

from __future__ import annotations

import zlib

from onnx import NodeProto, helper

from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import op_traits


def noise_sources(graph: Graph) -> frozenset[str]:
    """Return the name of the first output of each random op, including those in subgraphs and local functions."""
    return frozenset(node.output[0] for node in protos.all_nodes(graph.snapshot()) if _is_random(node))


def seeded(graph: Graph, seed: int) -> Graph:
    """Return the model with a `seed` attribute on each random op that has none. `graph` is not modified.

    Each op's seed is derived from `seed` and the name of the op's first output.
    """
    if not noise_sources(graph):
        return graph
    skeleton = graph.skeleton()
    for node in filter(_is_random, protos.all_nodes(skeleton)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            # Most of these ops take the seed as a float32, which is exact below 2**24.
            number = zlib.crc32(f"{seed} {node.output[0]}".encode()) % 2**24
            node.attribute.append(helper.make_attribute("seed", number if node.op_type == "Dropout" else float(number)))
    return Graph(skeleton, graph.weights, graph.origin)


def _is_random(node: NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    return (node.op_type in op_traits.RANDOM or may_train) and node.domain in ("", "ai.onnx")
