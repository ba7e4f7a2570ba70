import numpy as np
import pytest

import onnxchain as oc
from support import assert_same_outputs, noise, parse


def graph(body, opset, **weights):
    return parse(f"g (float[2, 4, 6, 6] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    ("model", "opset"),
    [
        (graph("y = Softmax<axis = 1>(x)", 11), 13),
        (graph("y = Softmax(x)", 13), 11),
        (graph("y = ReduceMean<axes = [1]>(x)", 11), 18),
        (graph('y = Upsample<mode = "linear">(x, s)', 9, s=np.float32([1, 1, 2, 1.5])), 13),
        (graph("y = Resize(x, s)", 10, s=np.float32([1, 1, 0.6, 0.7])), 18),
        (graph("y = GroupNormalization<num_groups = 2>(x, s, s)", 18, s=noise(2)), 21),
        (graph("y = Conv(x, w)", 11, w=noise(64, 4, 3, 3)), 21),
    ],
)
def test_the_results_stay_the_same(model, opset):
    converted = oc.convert_opset(model, opset)
    assert converted.opset_import[0].version == opset
    assert_same_outputs(model, converted, {"x": noise(2, 4, 6, 6)}, atol=1e-5)


def test_descriptions_survive():
    model = graph("y = Relu(x)", 13)
    model.graph.node[0].metadata_props.add(key="source", value="line 3")
    model.graph.doc_string = "kept"
    assert oc.convert_opset(model, 21).graph == model.graph


@pytest.mark.parametrize("body", ["y = Softmax<axis = 1>(x)", "y = LayerNormalization(x, s)"])
def test_what_the_other_opset_cannot_say_is_an_error(body):
    with pytest.raises(oc.StepError, match=r"Softmax|LayerNormalization"):
        oc.convert_opset(graph(body, 17, s=noise(6)), 11)
