"""Models whose float16 form is easily made wrong, invalid or slow."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import ML, kernels, noise, parse


@pytest.mark.parametrize("eps", [1e-12, 1e-10])
@pytest.mark.parametrize(
    "inverse", ["s = Sqrt(d) i = Reciprocal(s)", "s = Sqrt(d) i = Div(one, s)", "i = Pow(d, power)"]
)
def test_an_epsilon_still_guards_a_row_of_zeros(inverse, eps):
    text = f"""g (float[N, 4] x) => (float[N, 4] y)
        {{ q = Mul(x, x) n = ReduceSum(q, axes) d = Max(n, eps) {inverse} y = Mul(x, i) }}"""
    model = parse(text, axes=[1], eps=np.float32(eps), one=np.float32(1), power=np.float32(-0.5))
    feed = {"x": np.float32([[0, 0, 0, 0], [1, 2, 3, 4]])}
    assert oc.compare(model, oc.ConvertToFp16(model), inputs=feed, candidate_runner="reference")


def test_a_quantized_group_still_fuses():
    weights = np.random.default_rng(0).integers(-8, 7, (64, 32)).astype(ml_dtypes.int4)
    text = """g (float[B, S, 64] x) => (float[B, S, 32] y)
        { d = DequantizeLinear<axis = 0, block_size = 32>(w, scale) y = MatMul(x, d) }"""
    assert "MatMulNBits" in kernels(oc.convert_to_fp16(parse(text, 21, 10, w=weights, scale=abs(noise(2, 32)))))


def test_a_scatter_with_a_reduction_still_runs():
    text = 'g (float[4] x, float[2] u) => (float[4] y) { h = Neg(x) y = ScatterElements<reduction = "add">(h, i, u) }'
    model = parse(text, i=[1, 1])
    assert oc.compare(model, oc.ConvertToFp16(model))


def test_the_result_is_valid_without_the_standard_domain_and_with_a_shadowed_weight():
    scaler = parse("g (float[N, 1] x) => (float[N, 1] y) { y = ai.onnx.ml.Scaler<scale = [2.0]>(x) }", domains=[ML])
    del scaler.opset_import[0]
    onnx.checker.check_model(oc.convert_to_fp16(scaler, keep_io_types=False), full_check=True)
    loop = """g (float[N, 4] x) => (float[N, 4] y) { y = Loop(n, go, x) <body = b (int64 i, bool c, float[N, 4] p)
        => (bool d, float[N, 4] o) <float[4] w = {1, 2, 3, 4}> { d = Identity(c) o = Mul(p, w) }> }"""
    onnx.checker.check_model(oc.convert_to_fp16(parse(loop, n=np.int64(3), go=True, w=noise(4))), full_check=True)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_to_bfloat16_and_from_it(keep_io_types):
    text = "g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) b = Mul(h, k) y = Relu(b) }"
    model = parse(text, w=noise(64, 64) / 8, k=np.float32(3))
    brain = oc.convert_to_fp16(model, dtype="bfloat16", keep_io_types=keep_io_types)
    half = oc.convert_to_fp16(brain)
    for each, dtype in (brain, onnx.TensorProto.BFLOAT16), (half, onnx.TensorProto.FLOAT16):
        onnx.checker.check_model(each, full_check=True)
        assert {tensor.data_type for tensor in each.graph.initializer} == {dtype}
        assert oc.compare(model, each, candidate_runner="reference", tolerance="bf16")
    assert half.graph.input == brain.graph.input


def test_auto_fp16_may_keep_everything_if_asked_to():
    text = "g (float[1, 300000] x) => (float[1, 1] y) { s = ReduceSum(x) y = Div(s, count) }"
    model, feeds = parse(text, count=np.float32(3e5)), [{"x": abs(noise(1, 300000, seed=seed))} for seed in range(2)]
    half = oc.auto_fp16(model, feeds, min_fp16_share=0)
    assert oc.compare(model, half, inputs=feeds, candidate_runner="reference")
