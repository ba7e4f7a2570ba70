import re
import unittest

import numpy as np
import pytest
from onnx import helper

from onnxchain import BackendError, InputError, OnnxBackend, ReferenceRunner, run_node
from support import assert_same_value, noise, parse

REDUCTIONS = {
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceMean": np.mean,
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
}


@pytest.fixture(params=["onnxruntime", "openvino", "reference"])
def runner(request):
    if request.param == "openvino":
        pytest.importorskip("openvino")
    return request.param


@pytest.mark.parametrize("op", [*REDUCTIONS, "Squeeze"])
def test_axes_as_an_attribute_choose_an_older_opset(runner, op):
    x = noise(3, 1, 4)
    if op == "Squeeze":
        node, wanted = helper.make_node(op, ["x"], ["y"], axes=[1]), x[:, 0]
    else:
        node, wanted = helper.make_node(op, ["x"], ["y"], axes=[2], keepdims=0), REDUCTIONS[op](x, axis=2)
    (got,) = run_node(node, [x], runner)
    assert_same_value(got, wanted)


def test_the_newest_opset_is_the_default_and_another_can_be_chosen():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert run_node(node, {"x": x})[0][0, 0, 0] == 1 / 4
    assert run_node(node, {"x": x}, opset=11)[0][0, 0, 0] == 1 / 8


def test_inputs_may_be_left_out_repeated_or_sequences():
    x = noise(4)
    (clipped,) = run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, np.float32(0)])
    assert_same_value(clipped, np.minimum(x, 0))
    assert_same_value(run_node(helper.make_node("Add", ["x", "x"], ["y"]), [x], ReferenceRunner)[0], 2 * x)
    (joined,) = run_node(helper.make_node("ConcatFromSequence", ["s"], ["y"], axis=0), [[x, x[:2]]])
    assert joined.shape == (6,)


def test_ops_of_other_domains_and_with_subgraphs_run():
    gelu = helper.make_node("Gelu", ["x"], ["y"], domain="com.microsoft")
    assert run_node(gelu, [np.array([0, 10], np.float32)])[0].tolist() == [0, 10]
    choice = parse(
        """g (bool c, float[2] x) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) },
        else_branch = b () => (float[2] q) { q = Abs(x) }> }"""
    ).graph.node[0]
    assert_same_value(run_node(choice, {"c": np.array(True), "x": noise(2)})[0], -noise(2))


@pytest.mark.parametrize(
    ("node", "inputs", "opset", "message"),
    [
        (helper.make_node("Relu", ["x"], ["y"]), [], None, "1 inputs .* but 0 are given"),
        (helper.make_node("Reloo", ["x"], ["y"]), [noise(2)], None, "not valid in any opset"),
        (helper.make_node("Squeeze", ["x"], ["y"], axes=[0]), [noise(1)], 13, "not valid in opset 13.*axes"),
    ],
)
def test_a_bad_node_is_bad_input(node, inputs, opset, message):
    with pytest.raises(InputError, match=message):
        run_node(node, inputs, opset=opset)


def test_a_runner_that_lacks_the_op_says_so():
    with pytest.raises(BackendError, match=r"Det at opset \d+: .*implementation"):
        run_node(helper.make_node("Det", ["x"], ["y"]), [np.eye(2, dtype=np.float16).astype("bfloat16")])


def test_a_prepared_model_gives_outputs_by_position_and_by_name():
    prepared = OnnxBackend().prepare(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    outputs = prepared.run([noise(2)])
    assert_same_value(outputs[0], -noise(2))
    assert_same_value(outputs["y"], -noise(2))


@pytest.mark.filterwarnings("ignore")
def test_onnxs_own_backend_tests_pass(runner):
    from onnx.backend.test import BackendTest

    ops = "abs|add|and|argmax|concat|equal|gather|gemm|matmul|relu|reshape|sigmoid|slice|softmax|transpose|where"
    chosen = re.compile(rf"test_({ops})(_(example|bcast|2d|default|axis|negative)\w*)?_cpu")
    cases = BackendTest(OnnxBackend(runner), __name__).test_cases["OnnxBackendNodeModelTest"]
    names = [name for name in dir(cases) if chosen.fullmatch(name) and "expanded" not in name]
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, names)).run(result)
    # The cases use each op's newest opset, which a backend may not have yet.
    too_new = [case for case, trace in result.errors if "official support for domain" in trace]
    assert [f"{case}: {trace[-300:]}" for case, trace in result.errors + result.failures if case not in too_new] == []
    assert result.testsRun - len(result.skipped) - len(too_new) > 25
