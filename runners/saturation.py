"""Finding out whether this CPU multiplies 8-bit values without overflow."""

from __future__ import annotations

import functools

import numpy as np
from onnx import numpy_helper, parser

from onnxchain.loaders.graph import ort


@functools.cache
def cpu_saturates() -> bool:
    """Return whether the largest 8-bit products overflow here, as they do on x86 without VNNI."""
    graph = "g (uint8[4, 64] x) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {graph}')
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w"))
    sums = ort.run(ort.plain_session(model.SerializeToString()), {"x": np.full((4, 64), 255, np.uint8)})["y"]
    return bool((sums != 64 * 127 * 255).any())
