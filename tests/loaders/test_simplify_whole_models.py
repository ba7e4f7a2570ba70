"""What Simplify does beyond single patterns: layouts, functions, tied weights and a user's rules."""

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import assert_same_outputs, command, noise, ops, parse, save

TWICE = """g (float[N, 4] x) => (float[N, 4] y) { y = local.Twice<slope = 0.5>(x) }
    <domain: "local", opset_import: ["": 18]> Twice <slope> (i) => (o) { a = Neg(i) b = Neg(a)
    one = Constant<value_float = 1.0>() two = Add(one, one) c = Mul(b, two) o = LeakyRelu<alpha: float = @slope>(c) }"""
SWAP_ABS = {"pattern": "y = Abs(x)", "replacement": "y = Neg(x)"}


def test_the_transposes_of_an_nhwc_network_cancel():
    model = parse(
        """g (float[b, 8, 8, 4] x) => (float[b, 16, 16, 4] y, float[b, 4] z) {
        a = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(a, w) d = Transpose<perm = [0, 2, 3, 1]>(c)
        e = Mul(d, k) m = ReduceMean(e, spatial) s = Sigmoid(m) f = Mul(e, s) j = Concat<axis = 3>(f, d)
        p = Pad(j, pads) g = Transpose<perm = [0, 3, 1, 2]>(p) h = Conv(g, v) i = Transpose<perm = [0, 2, 3, 1]>(h)
        r = Add(i, f) y = Resize<mode = "linear">(r, "", scales) z = ReduceMax<keepdims = 0>(r, spatial) }""",
        w=noise(4, 4, 1, 1),
        v=noise(4, 8, 3, 3),
        k=noise(4),
        pads=[0, 1, 1, 0, 0, 1, 1, 0],
        spatial=[1, 2],
        scales=np.float32([1, 2, 2, 1]),
    )
    simple = oc.simplify(model)
    assert ops(simple).count("Transpose") == 2
    assert_same_outputs(model, simple, {"x": noise(2, 8, 8, 4)}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("step", "left"),
    [
        (oc.simplify, "Constant Mul LeakyRelu"),
        (oc.fold_constants, "Constant Neg Neg Mul LeakyRelu"),
        (
            lambda model: oc.rewrite(model, [{"pattern": "y = Neg(x)", "replacement": "y = Sum(x)", "expect": 2}]),
            "Sum Sum Constant Add Mul LeakyRelu",
        ),
    ],
)
def test_steps_work_inside_a_function(step, left):
    model = parse(TWICE, domains=["local"])
    result = step(model)
    assert sorted(node.op_type for node in result.functions[0].node) == sorted(left.split())
    assert_same_outputs(model, result, {"x": noise(2, 4)})


@pytest.mark.parametrize("step", [oc.simplify, oc.fold_constants])
def test_the_rank_after_unbind_is_that_of_the_backends(step):
    model = parse(
        """g (float[b, 5, 8] x) => (int64 y) { rows = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        row = SequenceAt(rows, zero) s = Shape(row) y = Gather(s, one) }""",
        one=np.int64(1),
        zero=np.int64(0),
    )
    assert_same_outputs(model, step(model), {"x": noise(2, 5, 8)})


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_embedding_is_stored_once(is_tied, tmp_path):
    table = noise(300, 16)
    head = table.T.copy()
    head[7, 100] += not is_tied
    text = "g (int64[n] ids) => (float[n, 300] y) { e = Gather(table, ids) y = MatMul(e, head) }"
    model = parse(text, table=table, head=head)
    assert ("transposed copy" in command("inspect", save(model, tmp_path / "m.onnx")).stdout) == is_tied
    simple = oc.simplify(model)
    assert len(simple.graph.initializer) == 2 - is_tied
    assert oc.simplify(simple) == simple
    assert_same_outputs(model, simple, {"ids": np.arange(300)})


def test_ones_own_rules_take_turns_with_the_built_in_ones():
    model = parse("g (float[n] x) => (float[n] y) { a = Abs(x) b = Identity(a) c = Neg(b) d = Exp(c) y = Log(d) }")
    cancel = {"pattern": "e = Exp(x) y = Log(e)", "replacement": "y = Relu(x)", "expect": 1}
    assert ops(oc.simplify(model, rules=[SWAP_ABS, cancel])) == ["Relu"]
    with pytest.raises(oc.StepError, match="still applies"):
        oc.simplify(model, rules=[SWAP_ABS, {"pattern": "y = Neg(x)", "replacement": "y = Abs(x)"}])


def test_harmless_flaws_are_mended(caplog):
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) y = com.microsoft.Gelu(a) }", w=noise(64, 64)
    )
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.INT8, ["N", 64]))
    with caplog.at_level("INFO"):
        onnx.checker.check_model(oc.simplify(model), full_check=True)
    assert "kept one copy of 'w'" in caplog.text
    assert "imported the domain 'com.microsoft'" in caplog.text
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(noise(64, 64, seed=1), "w"))
    with pytest.raises(oc.InputError, match="defined twice"):
        oc.simplify(model)
