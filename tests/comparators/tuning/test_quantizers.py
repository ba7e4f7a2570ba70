"""QuantizeWeights, QuantizeStatic and QuantizeDynamic, on each kind of model and each target."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxchain as oc
from decoders import decoder, prompts
from support import infer, kernels, noise, ops, parse


def mlp(opset=18):
    return parse(
        """g (float[N, 64] x) => (float[N, 32] y) {
            [first] a = MatMul(x, w) b = Add(a, c) h = Relu(b) [head] y = Gemm<transB = 1, alpha = 0.5>(h, v, d) }""",
        opset,
        w=noise(64, 96) / 8,
        c=noise(96, seed=1),
        v=noise(32, 96, seed=2) / 8,
        d=noise(32, seed=3),
    )


def convnet():
    return parse(
        """g (float[N, 8, 12, 12] x) => (float[N, 10] y) {
            [c0] a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0) r0 = Relu(a)
            [c1] b = Conv<pads = [1, 1, 1, 1], group = 2>(r0, w1) s = Add(b, r0) r1 = Relu(s)
            m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1) [c2] c = Conv(m, w2) r2 = Relu(c)
            p = GlobalAveragePool(r2) f = Flatten(p) [head] y = Gemm<transB = 1>(f, w3, b3) }""",
        w0=noise(16, 8, 3, 3) / 8,
        b0=noise(16),
        w1=noise(16, 8, 3, 3, seed=1) / 8,
        w2=noise(32, 16, 1, 1, seed=2) / 4,
        w3=noise(10, 32, seed=3) / 4,
        b3=noise(10),
    )


def rows(count=16, seed=0):
    """Feeds whose channels are correlated, as real activations are."""
    return [{"x": noise(8, 8, seed=seed + i) @ noise(8, 64, seed=99) / 3} for i in range(count)]


def images(count=16, seed=0):
    return [{"x": noise(2, 8, 12, 12, seed=seed + i)} for i in range(count)]


def error(model, result, feeds):
    onnx.checker.check_model(result, full_check=True)
    wanted, got = (np.concatenate([infer(m, **feed)["y"].ravel() for feed in feeds]) for m in (model, result))
    return np.linalg.norm(wanted.astype(float) - got) / np.linalg.norm(wanted.astype(float))


def float_weights(model):
    tensors = oc.Graph.from_onnx(model).index.main.walk()
    stored = (tensor.initializer for scope in tensors for tensor in scope.stored)
    return [t.name for t in stored if t.data_type in (1, 10) and np.prod(t.dims) >= 1024]


STEPS = {
    "4 bits": (lambda model, feeds, **more: oc.quantize_weights(model, inputs=feeds, **more), 0.15),
    "8 bits": (lambda model, feeds, **more: oc.quantize_weights(model, bits=8, **more), 0.02),
    "static": (lambda model, feeds, **more: oc.quantize_static(model, feeds, **more), 0.04),
    "dynamic": (lambda model, feeds, **more: oc.quantize_dynamic(model, **more), 0.04),
}
PLACES = {
    "if": """{ s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero) y = If(c) <
        then_branch = a () => (float[N, 64] p) { p = MatMul(x, w) },
        else_branch = b () => (float[N, 64] q) { n = Neg(x) q = MatMul(n, w) }> }""",
    "loop": """{ y = Loop(two, "", x) <body = b (int64 i, bool c, float[N, 64] v) => (bool d, float[N, 64] u) {
        d = Identity(c) m = MatMul(v, w) u = Tanh(m) }> }""",
    "scan": """{ y = Scan(x) <num_scan_inputs = 1, body = b (float[64] v) => (float[64] u) { u = MatMul(v, w) }> }""",
    "function": """{ y = local.Linear(x, w) }
        <domain: "local", opset_import: ["": 18]> Linear (a, k) => (b) { b = MatMul(a, k) }""",
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("step", STEPS)
def test_layers_are_quantized_wherever_they_are(step, place):
    text = f"g (float[N, 64] x) => (float[N, 64] y) {PLACES[place]}"
    model = parse(text, domains=["local"], w=noise(64, 64) / 8, zero=np.float32(0), two=np.int64(2))
    quantize, limit = STEPS[step]
    result = quantize(model, rows())
    assert not float_weights(result)
    assert 0 < error(model, result, rows(seed=50)) < 2 * limit


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt"])
@pytest.mark.parametrize("step", STEPS)
def test_each_target_takes_its_form(step, target, opset):
    if (step, target) == ("dynamic", "tensorrt"):
        with pytest.raises(oc.InputError, match="tensorrt cannot run dynamic"):
            oc.quantize_dynamic(mlp(), target=target)
        return
    pytest.importorskip(target.replace("tensorrt", "tensorrt_rtx"))
    quantize, limit = STEPS[step]
    result, feeds = quantize(mlp(opset), rows(), target=target), rows(4, seed=50)
    assert not float_weights(result)
    assert error(mlp(), result, feeds) < limit
    if target == "tensorrt":
        assert oc.TrtBackend().check_build(oc.Graph.from_onnx(result), feeds)
    else:
        assert oc.compare(mlp(), result, inputs=feeds, candidate_runner=target, tolerance=2 * limit)


def test_a_convolutional_network_runs_in_integers_from_end_to_end():
    result = oc.quantize_static(convnet(), images())
    assert error(convnet(), result, images(seed=50)) < 0.02
    run = kernels(result)
    assert (run.count("QLinearConv"), run.count("QLinearAdd"), run.count("QGemm")) == (3, 1, 1)
    assert not {"Conv", "FusedConv", "Gemm", "Relu"} & set(run)


def test_openvino_runs_integer_convolutions():
    pytest.importorskip("openvino")
    result = oc.quantize_static(convnet(), images(), target="openvino")
    run = oc.OpenVinoBackend().profile(oc.Graph.from_onnx(result), images(1), 1)
    assert sum(kernel.is_quantized and "Conv" in kernel.op_type for kernel in run) == 3
    assert oc.compare(convnet(), result, inputs=images(seed=50), candidate_runner="openvino", tolerance=0.05)


def test_tensorrt_builds_a_convolutional_network():
    pytest.importorskip("tensorrt_rtx")
    result = oc.quantize_static(convnet(), images(), target="tensorrt")
    assert error(convnet(), result, images(seed=50)) < 0.03
    assert oc.TrtBackend().check_build(oc.Graph.from_onnx(result), images(1))


def test_real_inputs_lower_the_error_of_4_bits():
    plain, compensated = oc.quantize_weights(mlp()), oc.quantize_weights(mlp(), inputs=rows(64))
    assert error(mlp(), compensated, rows(seed=100)) < error(mlp(), plain, rows(seed=100)) / 2


def test_a_few_rows_do_not_overfit():
    feeds, fresh = [{"x": noise(2, 64, seed=i)} for i in range(4)], [{"x": noise(200, 64, seed=9)}]
    plain, compensated = oc.quantize_weights(mlp()), oc.quantize_weights(mlp(), inputs=feeds)
    assert error(mlp(), compensated, fresh) < 1.25 * error(mlp(), plain, fresh)


def test_an_outlier_channel_moves_into_the_weights():
    factors = np.float32([200] + [1] * 63)
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=noise(64, 64) / factors[:, None])
    feeds = [{"x": noise(8, 64, seed=i) * factors} for i in range(32)]
    assert error(model, oc.quantize_static(model, feeds[:24]), feeds[24:]) < 0.05


@pytest.mark.parametrize("step", ["4 bits", "8 bits", "dynamic"])
def test_a_tied_embedding_is_stored_once(step):
    table = noise(500, 64)
    text = "g (int64[N] ids) => (float[N, 500] y) { e = Gather(table, ids) y = MatMul(e, head) }"
    model, feeds = parse(text, table=table, head=table.T), [{"ids": np.arange(0, 500, 3)}]
    result = STEPS[step][0](model, feeds)
    assert sum(np.prod(tensor.dims) >= 16000 for tensor in result.graph.initializer) == 1
    assert error(model, result, feeds) < STEPS[step][1]


@pytest.mark.parametrize("step", ["4 bits", "8 bits", "dynamic"])
def test_a_float16_model_is_quantized(step):
    result = STEPS[step][0](oc.ConvertToFp16(mlp()), rows())
    assert not float_weights(result)
    assert error(mlp(), result, rows(seed=50)) < STEPS[step][1]


@pytest.mark.parametrize("merged", [False, True])
def test_a_decoder_is_calibrated_on_tokens_alone(merged):
    result = oc.quantize_weights(decoder(merged=merged), block_size=16, inputs=prompts(8))
    assert "MatMulNBits" in ops(result)
    assert oc.compare(decoder(merged=merged), result, inputs=prompts(8), tolerance={"kl": 0.2})


def test_an_lstm_is_quantized_dynamically():
    text = "g (float[T, 1, 32] x) => (float[T, 1, 1, 32] y) { y = LSTM<hidden_size = 32>(x, w, r) }"
    model = parse(text, w=noise(1, 128, 32) / 6, r=noise(1, 128, 32, seed=1) / 6)
    result = oc.quantize_dynamic(model)
    assert ops(result) == ["DynamicQuantizeLSTM"]
    assert error(model, result, [{"x": noise(5, 1, 32)}]) < 0.03


@pytest.mark.parametrize("step", STEPS)
def test_a_kept_node_stays_in_floats(step):
    assert float_weights(STEPS[step][0](mlp(), rows(), keep_nodes=["head"])) == ["v"]
    assert float_weights(STEPS[step][0](mlp(), rows(), keep_ops=["MatMul"])) == ["w"]


@pytest.mark.parametrize("step", STEPS)
def test_a_quantized_model_is_left_alone_with_a_note(step, caplog):
    once = STEPS[step][0](mlp(), rows())
    with caplog.at_level(logging.INFO, "onnxchain"):
        assert ops(STEPS[step][0](once, rows())) == ops(once)
    assert "quantized already" in caplog.text


@pytest.mark.parametrize(("target", "note"), [("onnxruntime", "used other blocks"), ("openvino", "or 8 bits")])
def test_a_width_that_the_block_does_not_divide_gets_a_note(target, note, caplog):
    model = parse("g (float[N, 70] x) => (float[N, 20] y) { y = MatMul(x, w) }", w=noise(70, 20))
    with caplog.at_level(logging.INFO, "onnxchain"):
        result = oc.quantize_weights(model, target=target)
    assert note in caplog.text
    assert error(model, result, [{"x": noise(4, 70)}]) < 0.15


def test_dynamic_convolutions_get_a_warning(caplog):
    with caplog.at_level(logging.INFO, "onnxchain"):
        assert error(convnet(), oc.quantize_dynamic(convnet()), images(2)) < 0.03
    assert "slower than float" in caplog.text


def test_standard_attention_and_a_missing_import_do_not_confuse_it():
    text = "g (float[1, 1, 3, 64] x) => (float[1, 1, 3, 64] y) { q = MatMul(x, w) y = Attention(q, x, x) }"
    assert "Attention" in kernels(oc.quantize_dynamic(parse(text, 23, 11, w=noise(64, 64))))
    text = "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) y = com.microsoft.FastGelu(a) }"
    assert "DynamicQuantizeMatMul" in kernels(oc.quantize_dynamic(parse(text, w=noise(64, 64))))


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        (lambda: oc.quantize_static(mlp()), "give inputs"),
        (lambda: oc.quantize_static(mlp(), [*rows(2), {"x": np.full((1, 64), np.nan, "f")}]), "feed 2.*NaN"),
        (lambda: oc.quantize_static(mlp(), rows(), method="entropy"), "method must be"),
        (lambda: oc.quantize_static(mlp(), rows(), target="tvm"), "unknown runner type 'tvm'"),
        (lambda: oc.quantize_weights(mlp(), bits=3), "bits must be"),
        (lambda: oc.quantize_weights(mlp(), block_size=48), "power of two"),
        (lambda: oc.quantize_weights(mlp(), keep_nodes=["haed"]), "Did you mean 'head'"),
        (lambda: oc.quantize_weights(mlp(), inputs=[{"z": noise(1, 64)}]), "'x'"),
    ],
)
def test_bad_input_names_its_cause(quantize, message):
    with pytest.raises(oc.InputError, match=message):
        quantize()


def test_a_channel_with_tiny_weights_keeps_its_bias():
    weight = noise(8, 4, 3, 3)
    weight[:3] *= 1e-9
    model = parse(
        "g (float[1, 4, 12, 12] x) => (float[1, 4, 8, 8] y) { a = Conv(x, w, b) r = Relu(a) y = Conv(r, v) }",
        w=weight / 6,
        b=np.full(8, 2, np.float32),
        v=noise(4, 8, 3, 3, seed=1),
    )
    feeds = [{"x": noise(1, 4, 12, 12, seed=seed)} for seed in range(8)]
    assert oc.compare(model, oc.QuantizeStatic(model, feeds), inputs=feeds, tolerance=0.08)


def test_a_split_between_convolutions_stays_in_integers():
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 12, 12] y, float[1, 8, 12, 12] c) {
        a = Conv(x, wide) b, c = Split<axis = 1, num_outputs = 2>(a) d = Conv(b, narrow) y = Conv(d, narrow) }"""
    model = parse(text, wide=noise(16, 8, 1, 1) / 3, narrow=noise(8, 8, 1, 1, seed=1) / 3)
    feeds = [{"x": noise(1, 8, 12, 12, seed=seed)} for seed in range(4)]
    result = oc.quantize_static(model, feeds)
    assert list(kernels(result)).count("QuantizeLinear") == 1
    assert oc.compare(model, result, inputs=feeds)


@pytest.mark.parametrize("ratio", [0.5, 2.0])
def test_a_static_result_that_is_slower_gets_a_warning(monkeypatch, caplog, ratio):
    latency = SimpleNamespace(ratio=ratio, low=ratio, candidate_seconds=1)
    monkeypatch.setattr("onnxchain.comparators.tuning.quantize_static.measure_latency", lambda *_, **__: latency)
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=noise(8, 8))
    oc.quantize_static(model, [{"x": noise(4, 8, seed=1)}])
    assert ("2.0 times as long" in caplog.text) == (ratio > 1)
