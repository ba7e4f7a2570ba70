"""Finding out whether this CPU can multiply by 8-bit weights without overflow."""

from __future__ import annotations

import functools

import numpy as np
from onnx import numpy_helper, parser

from onnxchain.loaders.graph import ort
from onnxchain.loaders.graph.graph import Graph

_PROBE = (
    """<ir_version: 8, opset_import: ["": 13]> g (uint8[4, 64] x) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"""
)


def reduces_range(graph: Graph, wanted: bool | None, target: str) -> bool:
    """Return whether weights that meet 8-bit activations get only 7 bits. By default, this CPU decides, with a note."""
    if wanted is not None or target == "tensorrt" or not cpu_saturates():
        return bool(wanted)
    graph.notes.append("uses 7 bits of each int8 weight, since this CPU lacks VNNI and overflows on 8 (reduce_range)")
    return True


@functools.cache
def cpu_saturates() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which the largest values exceed."""
    model = parser.parse_model(_PROBE)
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w"))
    sums = ort.run(ort.plain_session(model.SerializeToString()), {"x": np.full((4, 64), 255, np.uint8)})["y"]
    return bool((sums != 64 * 127 * 255).any())
