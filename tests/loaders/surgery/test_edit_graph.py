import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxchain import (
    EditGraph,
    Graph,
    InputError,
    SaveOnnx,
    StepError,
    Transform,
    are_shapes_compatible,
    are_shapes_equal,
    edit_graph,
    fold_constants,
    merge_shapes,
)
from onnxchain.loaders.graph.weights import Span
from support import command, infer, names, noise, ops, parse, save

X = np.array([-1, 2], np.float32)
DIAMOND = """g (float[2] x) => (float[2] y) {
    [n1] a = Abs(x)  [n2] b = Neg(a)  [n3] c = Exp(a)  [n4] y = Add(b, c) }"""
BRANCHES = """g (float[2] x, bool flag) => (float[2] y) {
    [outer] a = Abs(x)
    [choice] y = If(flag) <then_branch = t () => (float[2] r) { [inner] r = Neg(a) },
                           else_branch = e () => (float[2] r) { r = Identity(a) }> }"""


def checked(graph):
    model = graph.to_onnx() if isinstance(graph, Graph) else graph
    onnx.checker.check_model(model, full_check=True)
    return model


def wiring(node):
    return names(node.inputs), names(node.outputs)


def test_a_graph_that_was_only_looked_at_comes_back_unchanged():
    model = parse(BRANCHES, w=noise(64, 64))
    graph = Graph.from_onnx(model)
    assert names(graph.get_nodes()) == ["outer", "choice"]
    assert ops(model).count("Neg") == 1 == sum(node.op_type == "Neg" for node in graph.get_nodes(subgraphs=True))
    assert wiring(graph.get_node_by_name("inner")) == (["a"], ["r"])
    assert graph.get_node_by_name("absent") is None
    assert graph.to_onnx() == model


def test_a_node_on_an_input_affects_that_reader_alone():
    graph = Graph.from_onnx(parse(DIAMOND))
    new = graph.insert_new_node_on_input(graph.get_node_by_name("n2"), "LeakyRelu", "a", name="n7", alpha=1)
    assert wiring(new) == (["a"], ["n7:0"])
    assert new.attrs == {"alpha": 1.0}
    assert [names(graph.get_node_by_name(name).inputs) for name in ("n2", "n3")] == [["n7:0"], ["a"]]
    assert names(checked(graph).graph.node) == ["n1", "n7", "n2", "n3", "n4"]


def test_a_node_on_an_output_reaches_readers_in_subgraphs():
    graph = Graph.from_onnx(parse(BRANCHES))
    two = graph.make_const("two", np.float32(2))
    graph.insert_new_node_on_output("Mul", "a", inputs=["a", two.outputs[0]])
    model = checked(graph)
    assert [infer(model, x=X, flag=np.array(flag))["y"].tolist() for flag in (True, False)] == [[-2, -4], [2, 4]]


def test_a_graph_output_keeps_its_name_and_gets_its_new_type():
    graph = Graph.from_onnx(parse(DIAMOND))
    graph.insert_new_node_on_output("Cast", "y", to=TensorProto.INT32)
    graph.insert_new_node_on_output("ReduceSum", "y", keepdims=0)
    model = checked(graph)
    assert ops(model)[-3:] == ["Add", "Cast", "ReduceSum"]
    assert infer(model, x=X) == {"y": 6}


def test_a_node_can_be_put_on_the_output_of_a_branch():
    graph = Graph.from_onnx(parse(BRANCHES))
    with pytest.raises(InputError, match="2 subgraphs have a tensor 'r'"):
        graph.insert_new_node_on_output("Relu", "r")
    graph.insert_new_node_on_output("Relu", graph.get_node_by_name("inner").outputs[0])
    assert infer(checked(graph), x=X, flag=np.array(True))["y"].tolist() == [0, 0]


def test_replacing_a_graph_output_keeps_its_name():
    graph = Graph.from_onnx(parse(DIAMOND))
    graph.make_node("Sub", ["b", "c"], outputs=["difference"])
    graph.replace_all_inputs("y", "difference")
    graph.remove_node("n4")
    assert graph.make_node("Abs", ["difference"]).inputs[0].name == "y"
    np.testing.assert_allclose(infer(checked(graph), x=X)["y"], -abs(X) - np.exp(abs(X)), rtol=1e-6)


def test_an_output_that_is_replaced_by_an_input_gets_an_identity():
    graph = Graph.from_onnx(parse("g (float[2] x) => (float[2] y) { [n] y = Abs(x) }"))
    graph.replace_all_inputs("y", "x")
    graph.remove_node("n")
    assert infer(checked(graph), x=X)["y"].tolist() == X.tolist()


def test_replacing_for_some_nodes_includes_their_subgraphs():
    graph = Graph.from_onnx(parse(BRANCHES))
    graph.replace_all_inputs("a", "x", ops=[graph.get_node_by_name("outer")])
    assert names(graph.get_node_by_name("inner").inputs) == ["a"]
    graph.replace_all_inputs("a", "x", ops=[graph.get_node_by_name("choice")])
    assert infer(checked(graph), x=X, flag=np.array(True))["y"].tolist() == [1, -2]


def test_a_removed_node_can_be_made_again_under_its_names():
    graph = Graph.from_onnx(parse(DIAMOND))
    graph.remove_node("n1")
    with pytest.raises(InputError, match="'a' is read by Neg node 'n2', but its node was removed"):
        graph.to_onnx()
    graph.make_node("Relu", ["x"], outputs=["a"], name="n1")
    graph.topological_sort(graph.get_nodes())
    assert [node.op_type for node in graph.get_nodes()] == ops(checked(graph)) == ["Relu", "Neg", "Exp", "Add"]


def test_removing_an_input_keeps_the_place_of_later_optional_ones():
    text = "g (float[2] x, float lo, float hi) => (float[2] y) { [s] s = Sum(x, lo, x) [c] y = Clip(s, lo, hi) }"
    graph = Graph.from_onnx(parse(text))
    with pytest.raises(InputError, match="more than once"):
        graph.remove_input("s", "x")
    graph.remove_input("s", "lo")
    graph.remove_input("s", "x", 1)
    graph.remove_input("c", "lo")
    assert [list(node.input) for node in checked(graph).graph.node] == [["x"], ["s", "", "hi"]]


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (np.array("text", object), "text"),
        (np.array([["A", "B"], ["C", "é"]]), [["A", "B"], ["C", "é"]]),
        (np.array([b"A", b"B"], object), ["A", "B"]),
        (b"\xff\x00", b"\xff\x00"),
        (np.array([], object), []),
        (np.zeros((0, 3), np.float32), []),
        (np.int8(-3), -3),
        (np.arange(5000).reshape(50, 100).T, np.arange(5000).reshape(50, 100).T.tolist()),
    ],
)
def test_a_constant_reads_back(value, read):
    graph = Graph.from_onnx(parse(DIAMOND))
    assert graph.make_const("k", value).get_tensor_value() == read
    again = Graph.from_onnx(checked(graph))
    assert again.get_tensor_value("k") == read
    assert again.get_tensor_value("k", as_list=False).shape == np.shape(value)


def test_attributes_and_op_type_can_be_assigned():
    graph = Graph.from_onnx(parse(DIAMOND))
    node = graph.get_node_by_name("n1")
    node.op_type, node.name = "LeakyRelu", "leaky"
    node.attrs["alpha"] = 2
    node.attrs["note"] = "x"
    del node.attrs["note"]
    assert graph.get_node_by_name("leaky") is node
    assert checked(graph).graph.node[0] == helper.make_node("LeakyRelu", ["x"], ["a"], "leaky", alpha=2.0, domain="")


def test_only_a_standard_op_loses_unknown_attributes():
    graph = Graph.from_onnx(parse(DIAMOND))
    values = {"data_format": "NHWC", "group": 2, "table": noise(40, 40)}
    conv, custom = (graph.make_node("Conv", ["a", "b"], values, domain=domain) for domain in ("", "my.ops"))
    assert (conv.data_format, conv.is_nhwc()) == ("NHWC", True)
    assert not graph.get_node_by_name("n1").is_nhwc()
    assert list(conv.get_onnx_attrs()) == ["group"]
    assert list(custom.get_onnx_attrs()) == list(values)
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(custom.get_onnx_attrs()["table"].t), values["table"])
    assert graph.to_onnx().opset_import[-1].domain == "my.ops"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.make_node("Abs", ["aa"]), "unknown tensor 'aa'. Did you mean 'a'"),
        (lambda g: g.make_node("Abs", ["a"], name="n1"), "already has a node 'n1'"),
        (lambda g: g.make_node("Abs", ["a"], outputs=["b"]), "already has a tensor 'b'"),
        (lambda g: g.make_node("Concat", ["a"], {"axis": 0.5}), "'axis' cannot take 0.5"),
        (lambda g: g.remove_node("n5"), "unknown node 'n5'"),
        (lambda g: g.insert_new_node_on_input("n2", "Abs", "x"), "has no input 'x'"),
        (lambda g: g.get_tensor_value("a"), "not a dense constant"),
        (lambda g: g.replace_all_inputs("x", "b"), "has a cycle"),
        (lambda g: g.get_nodes()[0].inputs.clear(), "were changed in place"),
        (lambda g: setattr(g.get_nodes()[0].outputs[0], "name", "z"), "graph.rename"),
        (lambda g: parse(DIAMOND), "returned another model"),
    ],
)
def test_a_bad_edit_is_named(edit, message):
    with pytest.raises(InputError, match=message):
        edit_graph(parse(DIAMOND), edit)


def test_an_error_of_the_function_names_the_step():
    with pytest.raises(StepError, match="EditGraph: ZeroDivisionError"):
        edit_graph(parse(DIAMOND), lambda graph: 1 / 0)


def test_editing_reads_no_weight(tmp_path, monkeypatch):
    path = save(
        parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=noise(64, 64)), tmp_path / "m.onnx"
    )
    step = EditGraph(path, lambda graph: graph.insert_new_node_on_output("Relu", "y"))
    with monkeypatch.context() as patch:
        patch.setattr(Span, "read", lambda span: pytest.fail("a weight was read"))
        step.run()
    SaveOnnx(step, tmp_path / "out.onnx").run()
    x = noise(1, 64)
    np.testing.assert_allclose(
        infer(onnx.load(tmp_path / "out.onnx"), x=x)["y"], np.maximum(x @ noise(64, 64), 0), 1e-4
    )


def test_a_config_names_a_function_in_a_script(tmp_path):
    save(parse(DIAMOND), tmp_path / "m.onnx")
    steps = "[EditGraph: {func: clamp, script: edits.py}, SaveOnnx: out.onnx]"
    (tmp_path / "c.yaml").write_text(f"models:\n  edited: {{from: m.onnx, steps: {steps}}}\n")
    for op in ("Relu", "Sigmoid"):
        (tmp_path / "edits.py").write_text(f"def clamp(graph):\n    graph.insert_new_node_on_output('{op}', 'y')\n")
        assert command("run", tmp_path / "c.yaml").exit_code == 0
        assert ops(onnx.load(tmp_path / "out.onnx"))[-1] == op


def test_the_drawing_has_subgraphs_and_keeps_names_as_text():
    model = parse(BRANCHES)
    model.graph.node[0].name = 'a"]; evil -> \\N &lt;\n'
    dot = Graph.from_onnx(model).to_dot()
    assert '[label="Abs\\na\\"]; evil -> \\\\N &amp;lt; "];' in dot
    assert dot.count("subgraph cluster_") == 2
    assert dot.count('[label="a"]') == 2
    assert '"x\\nfloat32[2]"' in dot
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=dot, text=True, check=True, capture_output=True)


def test_shapes_merge_to_what_is_known():
    assert merge_shapes(None, None) is None
    assert merge_shapes([], None) == []
    assert merge_shapes(None, (1, 2)) == [1, 2]
    assert merge_shapes([1, None, 3, None, 0], (-1, 2, "unk", "n", -1)) == [1, 2, 3, "n", 0]
    with pytest.raises(InputError, match="contradict"):
        merge_shapes([1, 2], [1, 3])


@pytest.mark.parametrize(
    ("one", "other", "compatible", "equal"),
    [
        (None, None, True, True),
        (None, [], True, False),
        ([1, 2], (1, 2), True, True),
        ([1, None], [1, -1], True, True),
        ([1, None, 3], (-1, 2, "unk"), True, False),
        (["n"], ["m"], True, False),
        ([1, 2, 3], [2, 3], False, False),
        ([0], [1], False, False),
    ],
)
def test_shapes_compare(one, other, compatible, equal):
    for pair in ((one, other), (other, one)):
        assert (are_shapes_compatible(*pair), are_shapes_equal(*pair)) == (compatible, equal)


def test_the_next_step_sees_all_that_a_users_step_has_changed():
    class ToCosine(Transform):
        def transform(self, graph):
            graph.get_nodes()[0].op_type = "Cos"
            graph.insert_new_node_on_output("Cast", "y", to=TensorProto.DOUBLE)

    model = parse("g (float[2] x) => (float[2] y) { a = Sin(k) y = Add(a, x) }", k=np.zeros(2, np.float32))
    assert infer(fold_constants(ToCosine(model)), x=X)["y"].tolist() == [0, 3]


def test_a_node_can_be_moved_to_another_domain():
    model = edit_graph(parse(DIAMOND), lambda graph: setattr(graph.get_node_by_name("n2"), "domain", "my.ops"))
    assert [node.domain for node in model.graph.node] == ["", "my.ops", "", ""]
    onnx.checker.check_model(model)


def test_a_tensor_is_renamed_in_subgraphs_too_but_not_to_a_name_in_use():
    graph = Graph.from_onnx(parse(BRANCHES))
    graph.rename("a", "size")
    assert [tensor.name for tensor in graph.get_node_by_name("inner").inputs] == ["size"]
    with pytest.raises(InputError, match="that name is taken"):
        graph.rename(graph.get_node_by_name("outer").outputs[0], "r")
    assert infer(graph.to_onnx(), x=X, flag=np.array(True))["y"].tolist() == [-1, -2]


def test_named_sizes_that_an_edit_made_wrong_are_corrected():
    model = parse(
        "g (float[N, M] x) => (float[N, M] y) <float[N, M] a, float[N, M] b> { a = Abs(x) b = Neg(a) y = Exp(b) }"
    )
    result = edit_graph(model, lambda graph: graph.insert_new_node_on_output("Transpose", "a"))
    assert [size.dim_param for size in result.graph.output[0].type.tensor_type.shape.dim] == ["M", "N"]
    assert names(result.graph.value_info) == ["a"]


def test_names_of_sizes_that_cannot_be_worked_out_stay():
    model = parse("g (float[N] x, float[M] z) => (int64[1, hits] y, float[N] s) { y = NonZero(x) s = Add(x, z) }")
    assert (
        edit_graph(model, lambda graph: graph.insert_new_node_on_output("Neg", "x")).graph.output == model.graph.output
    )


def test_the_type_of_a_sequence_follows_an_edit():
    model = parse("g (float[2] x) => (seq(float[2]) y) { a = Abs(x) y = SequenceConstruct(a, a) }")
    result = edit_graph(model, lambda graph: graph.insert_new_node_on_output("Cast", "a", to=TensorProto.INT64))
    assert [item.tolist() for item in infer(result, x=X)["y"]] == [[1, 2], [1, 2]]


def test_a_numpy_scalar_serves_as_a_tensor_attribute():
    model = parse("g () => (float y) { [k] y = Constant<value = float {1}>() }")
    result = edit_graph(model, lambda graph: graph.get_node_by_name("k").attrs.update(value=np.float32(3)))
    assert infer(result)["y"] == 3
