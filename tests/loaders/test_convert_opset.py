import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import assert_same_outputs, assert_same_value, infer, noise, parse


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


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
@pytest.mark.parametrize(
    "body",
    [
        "n = RMSNormalization(x, s) a = Attention<is_causal = 1>(n, n, n) l = LayerNormalization(a, s) y = Gelu(l)",
        "y = RotaryEmbedding(x, angles, angles)",
        "y = RotaryEmbedding<interleaved = 1>(x, angles, angles)",
        "y = GroupNormalization<num_groups = 2>(x, c, c)",
        "f = Flatten<axis = 0>(x) m = Softmax(f) z = Shape(x) y = Reshape<allowzero = 1>(m, z)",
        "a = Softmax<axis = 1>(x) b = Trilu(a) y = HardSwish(b)",
        'y = Pad<mode = "wrap">(x, pads, "", last)',
        "y, rest = Split<axis = 1, num_outputs = 2>(x)",
        """k = Constant<value = bool {1}>() y = If(k) <then_branch = t () => (float[] a) { a = ReduceMean(x, last) },
        else_branch = e () => (float[] b) { b = ReduceMax(x, last) }>""",
    ],
)
def test_newer_ops_are_spelt_out(body, opset):
    model = graph(body, 23, s=noise(6), c=noise(4), angles=noise(2, 6, 3), pads=[1, 2], last=[-1])
    converted = oc.convert_opset(model, opset)
    assert_same_outputs(model, converted, {"x": noise(2, 4, 6, 6)}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", ["[2, 3, n]", "[]"])
def test_a_softmax_of_an_empty_tensor(shape):
    model = parse(f"g (float{shape} x) => (float{shape} y) {{ y = Softmax<axis = 1>(x) }}", 11)
    converted = oc.convert_opset(model, 17)
    for x in (noise(2, 3, 0), noise(2, 3, 4)):
        assert_same_value(infer(converted, x=x)["y"], infer(model, x=x)["y"])


def test_literal_zeros_in_a_shape_of_any_length():
    model = parse("g (float[a, b] x, int64[n] sizes) => (float[] y) { y = Reshape<allowzero = 1>(x, sizes) }", 14)
    converted = oc.convert_opset(model, 13)
    for shape, sizes in [((0, 4), [2, 2, 0]), ((2, 3), [3, -1, 1]), ((1, 1), [])]:
        feed = {"x": noise(*shape), "sizes": np.array(sizes, np.int64)}
        assert_same_value(infer(converted, **feed)["y"], infer(model, **feed)["y"])


def test_branches_of_different_shapes_need_opset_11():
    model = parse(
        """g (float[2] x, bool c) => (float[?] y) { y = If(c) <
        then_branch = a () => (float[2] p) { p = Neg(x) },
        else_branch = b () => (float[4] q) { q = Concat<axis = 0>(x, x) }> }""",
        11,
    )
    with pytest.raises(oc.StepError, match="branches of different shapes"):
        oc.convert_opset(model, 10)


def test_the_broadcasting_of_opset_6():
    model, x = graph("y = Add<broadcast = 1, axis = 1>(x, b)", 6, b=noise(4)), noise(2, 4, 6, 6)
    np.testing.assert_allclose(infer(oc.convert_opset(model, 13), x=x)["y"], x + noise(4)[:, None, None])


@pytest.mark.parametrize("opset", [12, 17])
def test_the_layer_norm_that_onnx_runtime_writes_at_any_opset(opset):
    model = graph("y = LayerNormalization<axis = -1>(x, s, s)", 14, s=noise(6))
    assert_same_outputs(model, oc.convert_opset(model, opset), {"x": noise(2, 4, 6, 6)}, atol=1e-5)


def test_a_sparse_weight_is_carried_over():
    model = graph("y = Add(x, bias)", 17)
    parts = onnx.numpy_helper.from_array(noise(2), "bias"), onnx.numpy_helper.from_array(np.array([0, 3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [6]))
    assert oc.convert_opset(model, 18).graph.sparse_initializer == model.graph.sparse_initializer


@pytest.mark.parametrize(
    ("body", "old", "new", "reason"),
    [
        ('i = ArgMax(x) y = ScatterElements<reduction = "add">(x, i, x)', 17, 13, "sets reduction to add"),
        ("a = Shape(x) y = ReduceSum(x, a) ", 13, 12, "computes 'a' at run time"),
        ('y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [1, 1], strides = [3, 1]>(x)', 19, 18, "SAME"),
        ("y = DFT(x)", 17, 16, "cannot be spelt out"),
        ("h = Cast<to = 16>(x) y = Cast<to = 1>(h)", 13, 12, "does not take the type bfloat16"),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(body, old, new, reason):
    model = parse(f"g (float[n, 4, 6, 2] x) => (float[?, ?, ?, ?] y) {{ {body} }}", old)
    with pytest.raises(oc.StepError, match=f"node that makes '[hy]' .*{reason}"):
        oc.convert_opset(model, new)


def test_the_ir_version_is_the_lowest_that_fits():
    model = graph("y = Relu(x)", 20)
    model.ir_version = 10
    assert [oc.convert_opset(model, opset).ir_version for opset in (11, 17, 20, 21)] == [6, 8, 9, 10]
    assert oc.convert_opset(model, 17, ir_version=9).ir_version == 9
    with pytest.raises(oc.InputError, match="from 8 to"):
        oc.convert_opset(model, 17, ir_version=7)
