"""Making random ops draw the same numbers on both sides of a check."""

from __future__ import annotations

import zlib

from onnx import NodeProto, helper

from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import RANDOM_OPS


def noise_sources(graph: Graph) -> frozenset[str]:
    """The tensors that random ops make."""
    return frozenset(node.output[0] for node in protos.all_nodes(graph.snapshot()) if _draws(node))


def seeded(graph: Graph, seed: int) -> Graph:
    """The model with a seed on each random op that has none. It follows from the name of what the op makes."""
    if not noise_sources(graph):
        return graph
    skeleton = graph.skeleton()
    for node in filter(_draws, protos.all_nodes(skeleton)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            # Small enough to be exact as the float that most of these ops take.
            number = zlib.crc32(f"{seed} {node.output[0]}".encode()) % 2**24
            node.attribute.append(helper.make_attribute("seed", number if node.op_type == "Dropout" else float(number)))
    return Graph(skeleton, graph.weights, graph.origin)


def _draws(node: NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    return (node.op_type in RANDOM_OPS or may_train) and node.domain in ("", "ai.onnx")
