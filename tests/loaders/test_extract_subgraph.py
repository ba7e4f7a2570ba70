import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import onnxchain as oc
from onnxchain.loaders.graph.protos import declared_shape
from support import infer, names, noise, ops, parse

MODEL = parse(
    """g (float[n, 4] x, float[n, 2] other) => (float[n, 2] y) {
    h = Relu(x) left, right = Split<axis = 1, num_outputs = 2>(h) m = Mul(left, right)
    s = Add(m, other) y = Mul(s, w) }""",
    w=noise(2),
)


def test_types_and_dynamic_shapes_are_inferred():
    part = oc.extract_subgraph(MODEL, ["h"], ["m"])
    onnx.checker.check_model(part, full_check=True)
    assert (ops(part), names(part.graph.initializer)) == (["Split", "Mul"], [])
    assert [declared_shape(info) for info in (*part.graph.input, *part.graph.output)] == [("n", 4), ("n", 2)]


def test_one_output_of_a_node_or_a_weight_can_become_an_input():
    part = oc.extract_subgraph(MODEL, ["x", "left", "other", "w"])
    feed = {"x": noise(3, 4), "left": noise(3, 2), "other": noise(3, 2, seed=1), "w": noise(2, seed=2)}
    wanted = (feed["left"] * np.maximum(feed["x"][:, 2:], 0) + feed["other"]) * feed["w"]
    np.testing.assert_allclose(infer(part, **feed)["y"], wanted, rtol=1e-6)


def test_metadata_is_chained_changed_and_followed():
    inputs = oc.TensorMetadata().add("h", np.float32, (1, 1)).add("other", None, None)
    inputs["h"].shape, inputs["h"].dtype = (8, 4), np.float64
    del inputs["other"]
    output = oc.extract_subgraph(MODEL, inputs, oc.TensorMetadata().add("m", None, None)).graph.output[0]
    assert (output.type.tensor_type.elem_type, declared_shape(output)) == (onnx.TensorProto.DOUBLE, (8, 2))


def test_a_surgeon_graph_comes_back_as_one_and_is_not_changed():
    graph = oc.gs_from_onnx(MODEL)
    part = oc.extract_subgraph(graph, ["h"], ["m"])
    assert isinstance(part, gs.Graph)
    assert (len(part.nodes), len(graph.nodes)) == (2, 5)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["h"], None, "output 'y' depends on 'other', which is not among the inputs"),
        (["lefty"], None, "Did you mean 'left'?"),
        ({"m": {"dtype": "int64"}, "other": None}, None, "do not fit the model"),
        (None, {"m": {"dtype": "int64"}}, "do not fit the model"),
        ({"h": {"dtype": "flaot32"}}, ["m"], "Did you mean 'float32'?"),
        ({"h": {"type": "float32"}}, ["m"], "must be a dtype and a shape"),
    ],
)
def test_a_bad_cut_is_an_error(inputs, outputs, message):
    with pytest.raises(oc.InputError, match=message):
        oc.extract_subgraph(MODEL, inputs, outputs)


def test_a_type_that_cannot_be_inferred_has_to_be_given():
    model = parse("g (float[2] x) => (float[2] y) { h = custom.Op(x) y = Neg(h) }", domains=["custom"])
    with pytest.raises(oc.InputError, match="the type of 'h' cannot be inferred"):
        oc.extract_subgraph(model, ["h"])
    assert ops(oc.extract_subgraph(model, {"h": ("float32", [2])})) == ["Neg"]
