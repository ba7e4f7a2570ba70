"""Models on which plain quantization goes wrong."""

import numpy as np
import pytest

import onnxchain as oc
from support import command, first_output, noise, ops, parse, relative_error, save


def rows(count, size=16):
    return [{"x": noise(size, 64, seed=10 + seed)} for seed in range(count)]


def test_smoothing_leaves_the_residual_of_a_gemm_alone():
    model = parse("g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  y = Add(a, x) }", w=noise(64, 64) / 20)
    loud = np.where(np.isin(np.arange(64), [3, 9]), 10, 1).astype(np.float32)
    feeds = [{"x": noise(32, 64, seed=seed) * loud} for seed in range(10, 18)]
    small = oc.quantize_static(oc.simplify(model), inputs=feeds)
    assert relative_error(first_output(small, **feeds[0]), first_output(model, **feeds[0])) < 0.05


@pytest.mark.parametrize("last", ["Identity(h)", "Relu(h)", "Tanh(h) y2 = Conv(y, v)"])
def test_a_small_channel_survives_beside_a_large_one(last):
    model = parse(
        f"""g (float[N, 8, 8, 8] x) => (float[N, 2, 8, 8] {"y2" if "y2" in last else "y"})
        {{ c = Conv(x, u) r = Relu(c) h = Conv(r, w, b) y = {last} }}""",
        u=noise(64, 8, 1, 1) * 0.3,
        w=noise(2, 64, 1, 1, seed=1) / 10 * np.float32([200, 1]).reshape(2, 1, 1, 1),
        b=np.float32([300, 0]),
        v=np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
    )
    feeds = [{"x": noise(2, 8, 8, 8, seed=seed)} for seed in range(10, 18)]
    small = oc.quantize_static(model, inputs=feeds)
    assert relative_error(first_output(model, **feeds[0])[:, 1], first_output(small, **feeds[0])[:, 1]) < 0.06
    assert oc.compare(model, small, inputs=feeds)


def test_padded_rows_may_hold_nan():
    model = parse(
        """g (float[N,64] x, float[N,1] count) => (float[N,64] y) {
          sum = Mul(x, count)  mean = Div(sum, count)  h = MatMul(mean, w)  real = Greater(count, zero)
          y = Where(real, h, zero)
        }""",
        w=noise(64, 64) / 8,
        zero=np.float32(0),
    )
    count = np.float32([3] * 30 + [0] * 2).reshape(32, 1)
    feeds = [{"x": noise(32, 64, seed=seed), "count": count} for seed in range(10, 18)]
    small = oc.quantize_static(model, inputs=feeds)
    assert relative_error(first_output(small, **feeds[0]), first_output(model, **feeds[0])) < 0.05


@pytest.mark.parametrize("step", ["QuantizeDynamic", "QuantizeWeights", "QuantizeStatic: {inputs: {count: 2}}"])
def test_a_large_weight_that_stays_in_floats_is_named(step, tmp_path):
    text = "g (float[8, N, 64] x) => (float[8, N, 64] y) { h = MatMul(x, w) y = MatMul(h, stacked) }"
    path = save(parse(text, w=noise(64, 64), stacked=noise(8, 64, 64)), tmp_path / "m.onnx")
    said = command("apply", path, tmp_path / "small.onnx", step).stdout
    assert ("89% of the weights stay in floats" in said, "'stacked'" in said) == (True, True)


@pytest.mark.parametrize("product", ["MatMul(x, rates)", "Mul(x, rates)", 'Einsum<equation = "ij,jk->ijk">(x, rates)'])
@pytest.mark.parametrize(
    "step",
    [oc.convert_to_fp16, oc.quantize_dynamic, oc.quantize_weights, lambda m: oc.quantize_static(m, {"count": 2})],
)
def test_positions_times_frequencies_stay_exact(step, product):
    model = parse(
        f"g (float[N, 1] x) => (float[N, 512] y) {{ a = {product} f = Flatten(a) y = Cos(f) }}",
        rates=np.float32(1e4 ** (-np.arange(512) / 512))[None],
    )
    x = np.arange(1000, dtype=np.float32)[:, None]
    np.testing.assert_allclose(first_output(step(model), x=x), first_output(model, x=x), atol=1e-3)


def test_a_table_of_cosines_is_no_embedding():
    text = """g (float[N, 64] x, int64[N] positions) => (float[N, 64] y)
        { h = MatMul(x, w) c = Gather(table, positions) y = Mul(h, c) }"""
    table = np.float32(np.cos(np.arange(128)[:, None] * 1e4 ** (-np.arange(64) / 64)))
    assert set(ops(oc.quantize_weights(parse(text, w=noise(64, 64), table=table)))) == {"MatMulNBits", "Gather", "Mul"}


def test_loud_channels_go_around_the_rounding():
    w = noise(64, 48)
    w[[0, 32]] = 0
    model = parse("g (float[N,64] x) => (float[N,48] y) { y = MatMul(x, w) }", w=w)
    feeds = rows(4)
    for feed in feeds:
        feed["x"][:, [0, 32]] = 300
    small = oc.quantize_weights(model, bits=8, inputs=feeds)
    assert relative_error(first_output(model, **feeds[0]), first_output(small, **feeds[0])) < 0.05


def test_loud_channels_are_found_without_feeds():
    weight = noise(64, 48)
    weight[7] /= 300
    text = "g (float[N, 64] x) => (float[N, 48] y) { h = Add(x, b) y = Gemm<alpha = 2.0>(h, w, c) }"
    model, feed = parse(text, w=weight, b=np.float32(np.arange(64) == 7) * 300, c=noise(48)), rows(1)[0]
    assert relative_error(first_output(model, **feed), first_output(oc.quantize_weights(model, bits=8), **feed)) < 0.02


def test_one_stream_is_enough_to_tune_on():
    text = """g (float[1, 64] x, float[1, 64] h) => (float[1, 64] y, float[1, 64] h_out)
        { a = MatMul(x, w) s = Add(a, h) h_out = Tanh(s) y = MatMul(h_out, v) }"""
    model = parse(text, w=noise(64, 64, seed=1) / 8, v=noise(64, 64, seed=2) / 8)
    small = oc.auto_quantize(model, oc.Inputs(feeds=rows(32, size=1), state={"h": "h_out"}), 0.1, "size")
    assert small.ByteSize() < model.ByteSize() / 2
