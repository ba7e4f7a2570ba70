"""Write demo.onnx: a tiny attention block with seeded weights, as unfolded as an exporter would leave it."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
demo (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
  => (float[batch, tokens, 16] hidden, float[batch, tokens, tokens] attention) {
    embedded = Gather(table, input_ids)
    query_weight = Transpose(query_rows)
    key_weight = Transpose(key_rows)
    query = MatMul(embedded, query_weight)
    key = MatMul(embedded, key_weight)
    key_columns = Transpose<perm = [0, 2, 1]>(key)
    scores = MatMul(query, key_columns)

    shape = Shape(query)
    last = Constant<value_int = -1>()
    width = Gather(shape, last)
    float_width = Cast<to = 1>(width)
    scale = Sqrt(float_width)
    scaled = Div(scores, scale)

    axis = Constant<value_ints = [1]>()
    mask_rows = Unsqueeze(attention_mask, axis)
    keep = Cast<to = 9>(mask_rows)
    never = Constant<value_float = -10000.0>()
    masked = Where(keep, scaled, never)
    attention = Softmax(masked)
    mixed = MatMul(attention, embedded)
    hidden = Add(embedded, mixed)
}
"""


def build() -> onnx.ModelProto:
    model, rng = parser.parse_model(GRAPH), np.random.default_rng(0)
    for node in model.graph.node:
        node.name = f"{node.output[0]}/{node.op_type}"
    for name, shape, scale in (("table", (100, 16), 1), ("query_rows", (16, 16), 0.25), ("key_rows", (16, 16), 0.25)):
        model.graph.initializer.append(numpy_helper.from_array(scale * rng.standard_normal(shape, np.float32), name))
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_name("demo.onnx"))
