"""What a user can ask of a `Graph`, also while editing it."""

import random

import numpy as np
import pytest
from onnx import TensorProto

from onnxchain import Graph, InputError, edit_graph
from onnxchain.loaders.graph.analysis.shape_inference import Analysis
from random_graphs import random_model
from support import infer, names, noise, parse

LAYER = """g (float[batch, ?, 4] x, float[1] gain) => (float[batch, ?, 8] y) <float[1] gain = {2}> {
    [product] p = MatMul(x, w)  twice = Concat<axis=0>(p, p)  k = Constant<value_int=3>()  y = Mul(p, gain) }"""


@pytest.fixture
def graph():
    return Graph.from_onnx(parse(LAYER, w=noise(4, 8)))


def test_inputs_are_what_a_caller_can_feed(graph):
    assert (names(graph.inputs), names(graph.outputs)) == (["x", "gain"], ["y"])
    assert names(Graph.from_onnx(parse(LAYER, ir=3, w=noise(4, 8))).inputs) == ["x"]


def test_shapes_and_types_are_inferred(graph):
    shapes = [graph.get_shape(name) for name in ("x", "w", "twice", "k")]
    assert shapes == [["batch", None, 4], [4, 8], ["2*batch", None, 8], []]
    assert (graph.get_dtype(graph.outputs[0]), graph.get_dtype("k")) == (TensorProto.FLOAT, TensorProto.INT64)
    with pytest.raises(InputError, match="Did you mean 'twice'"):
        graph.get_shape("twic")


def test_of_a_custom_op_only_what_is_declared_is_known(graph):
    graph.get_shape("x")
    unknown = graph.make_node("Op", ["x"], domain="mine").outputs[0]
    declared = graph.make_node("Op", ["x"], domain="mine", dtypes=[TensorProto.INT8], shapes=[[-1, 5]]).outputs[0]
    assert (graph.get_shape(unknown), graph.get_dtype(unknown)) == (None, None)
    assert (graph.get_shape(declared), graph.get_dtype(declared)) == ([None, 5], TensorProto.INT8)


def test_shapes_and_types_follow_edits(graph):
    assert graph.get_shape("y")[-1] == 8
    graph.set_tensor_value("w", noise(4, 2000))
    assert graph.get_shape("y")[-1] == 2000
    cast = graph.insert_new_node_on_output("Cast", "twice", to=TensorProto.INT32)
    assert graph.get_dtype(cast.outputs[0]) == TensorProto.INT32
    cast.attrs["to"] = TensorProto.BOOL
    assert graph.get_dtype(cast.outputs[0]) == TensorProto.BOOL


def test_an_edit_in_a_branch_reaches_the_shape_behind_it():
    branch = "{0}_branch = {0} () => (float[?] {0}_y) {{ {0}_y = Relu(x) }}".format
    graph = Graph.from_onnx(
        parse(f"g (bool c, float[3] x) => (float[?] y) {{ i = If<{branch('then')}, {branch('else')}>(c) y = Neg(i) }}")
    )
    assert graph.get_shape("y") == [3]
    for name in ("then_y", "else_y"):
        graph.insert_new_node_on_output("Concat", name, inputs=[name, name], axis=0)
    assert graph.get_shape("y") == graph.get_shape("then_y") == [6]


@pytest.mark.parametrize("seed", range(20))
def test_answers_between_edits_are_those_of_a_fresh_graph(seed):
    def known(graph, name):
        shape = graph.get_shape(name)
        return graph.get_dtype(name), shape and [size if isinstance(size, int) else None for size in shape]

    graph, rng = Graph.from_onnx(random_model(seed)), random.Random(seed)
    for _ in range(6):
        tensors = [tensor for node in graph.get_nodes() for tensor in node.outputs if tensor]
        graph.get_shape(rng.choice(tensors))
        op, attrs = rng.choice([("Transpose", {}), ("Flatten", {}), ("Cast", {"to": TensorProto.DOUBLE})])
        graph.insert_new_node_on_output(op, rng.choice(tensors), **attrs)
    edited = {tensor.name: known(graph, tensor) for node in graph.get_nodes() for tensor in node.outputs if tensor}
    fresh = graph.copy()
    assert edited == {name: known(fresh, name) for name in edited}


def test_asking_between_edits_does_not_analyse_the_whole_graph_each_time(monkeypatch):
    count, visits, visit = 200, [], Analysis.visit
    chain = " ".join(f"t{i + 1} = Relu(t{i})" for i in range(count))
    graph = Graph.from_onnx(parse(f"g (float[2] t0) => (float[2] t{count}) {{ {chain} }}"))
    monkeypatch.setattr(Analysis, "visit", lambda self, node: visits.append(node) or visit(self, node))
    for node in graph.get_nodes():
        assert graph.get_shape(node.outputs[0]) == [2]
        graph.insert_new_node_on_output("Neg", node.outputs[0])
    assert len(visits) <= 4 * count


@pytest.mark.parametrize("ir", [3, 8])
def test_a_new_weight_changes_the_result_and_the_declared_shape(ir):
    inputs = "float[2, 4] x" + ", float[4, 8] w" * (ir == 3)
    model = parse(f"g ({inputs}) => (float[2, 8] y) {{ y = MatMul(x, w) }}", opset=8, ir=ir, w=noise(4, 8))
    x, w = noise(2, 4), noise(4, 500, seed=1)
    edited = edit_graph(model, lambda graph: graph.set_tensor_value("w", w))
    np.testing.assert_allclose(infer(edited, x=x)["y"], x @ w, rtol=1e-5, atol=1e-6)
    assert edited.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 500


def test_python_numbers_take_the_type_of_the_constant(graph):
    graph.set_tensor_value("w", [[0.1] * 8] * 4)
    graph.set_tensor_value("k", [1.0, 2.0])
    assert (graph.get_dtype("w"), graph.get_tensor_value("k")) == (TensorProto.FLOAT, [1, 2])
    graph.set_tensor_value("k", np.float16(1.5))
    assert (graph.get_dtype("k"), graph.get_tensor_value("k")) == (TensorProto.FLOAT16, 1.5)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("k", 1.5, "int64, which cannot hold"),
        ("k", 2**63, "int64, which cannot hold"),
        ("w", 1e60, "float32, which cannot hold"),
        ("w", None, "cannot set the value of 'w'"),
        ("w", [[1], [1, 2]], "cannot set the value of 'w'"),
        ("p", 1, "not a dense constant"),
        ("gain", [1], "not a dense constant"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(graph, name, value, cause):
    before = graph.to_onnx()
    with pytest.raises(InputError, match=cause):
        graph.set_tensor_value(name, value)
    assert graph.to_onnx() == before
