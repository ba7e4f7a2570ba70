"""An error passes only as far as rounding explains it."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnxchain as oc
from decoders import causal_decoder, prompts
from support import command, first_output, noise, parse, save, twins, with_weight

LAYERS = """g (float[N, 64] x) => (float[N, 96] y)
    { a = MatMul(x, w) b = Add(a, bias) r = Relu(b) c = MatMul(r, v) y = Mul(c, k) }"""
CONVOLUTIONS = """g (float[N, 8, 12, 12] x) => (float[N, 32, 10, 10] y)
    { a = Conv<pads = [1, 1, 1, 1]>(x, w, bias) r = Relu(a) c = Conv(r, v) y = Mul(c, k) }"""


def rows(count, size=16, first=10):
    return [{"x": noise(size, 64, seed=first + seed)} for seed in range(count)]


def layers(k=1.0, seed=0):
    weights = {"w": noise(64, 128, seed=seed) / 8, "v": noise(128, 96, seed=seed + 1) / 8, "bias": noise(128)}
    return parse(LAYERS, opset=21, ir=10, k=np.float32(np.broadcast_to(k, 96)), **weights)


def convolutions(k=1.0):
    return parse(CONVOLUTIONS, w=noise(32, 8, 3, 3) / 8, v=noise(32, 32, 3, 3) / 16, bias=noise(32), k=np.float32(k))


FORMS = {
    "float16": (oc.ConvertToFp16, 1.004),
    "8-bit": (lambda model: oc.QuantizeWeights(model, bits=8), 1.04),
    "4-bit": (lambda model: oc.QuantizeWeights(model, bits=4), 1.3),
    "dynamic": (oc.QuantizeDynamic, 1.05),
    "static": (lambda model: oc.QuantizeStatic(model, rows(16, first=100)), 1.08),
}
"""Each step, with a factor on the output that its preset alone would let through."""


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_a_fault_below_the_preset_is_told_from_rounding(form, seed):
    step, factor = FORMS[form]
    sound = oc.compare(layers(seed=seed), step(layers(seed=seed)), inputs=rows(8))
    assert sound, sound.reason
    assert 0.6 < sound.outputs["y"].explained / sound.outputs["y"].rel_l2 <= 1
    faulty = oc.compare(layers(seed=seed), step(layers(factor, seed)), inputs=rows(8))
    assert faulty.verdict == "mismatch"
    assert "of which rounding explains" in faulty.reason
    assert faulty.outputs["y"].rel_l2 < faulty.outputs["y"].tolerance.rel_l2


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_other_quantizers_forms_are_measured(form, tmp_path):
    feeds = [{"x": noise(4, 8, 12, 12, seed=seed)} for seed in range(8)]

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(feeds)

        def get_next(self):
            return next(self.feeds, None)

    def quantized(model):
        source, result = save(model, tmp_path / "float.onnx"), tmp_path / "int8.onnx"
        if form == "dynamic":
            quantization.quantize_dynamic(source, result, weight_type=quantization.QuantType.QUInt8)
        else:
            types = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
            quantization.quantize_static(source, result, Reader(), quantization.QuantFormat[form], **types)
        return onnx.load(result)

    assert oc.compare(convolutions(), quantized(convolutions()), inputs=feeds)
    assert "rounding explains" in oc.compare(convolutions(), quantized(convolutions(1.12)), inputs=feeds).reason


def test_a_fault_in_one_column_is_named():
    factors = np.where(np.arange(96) == 70, 1.15, 1)
    result = oc.compare(layers(), oc.QuantizeWeights(layers(factors), bits=8), inputs=rows(8))
    assert "in column 70" in result.reason


def test_your_own_limit_replaces_the_measurement():
    assert oc.compare(layers(), oc.QuantizeDynamic(layers(1.05)), inputs=rows(8), tolerance=0.1)


def test_two_forms_of_one_quantized_model_have_no_rounding_between_them():
    model = oc.quantize_dynamic(layers())
    assert oc.compare(model, oc.Simplify(model), inputs=rows(8))
    assert not oc.compare(model, with_weight(model, "k", [1.02] * 96), inputs=rows(8))


def test_a_quantized_decoder_may_not_swap_its_cache():
    swapped = causal_decoder(cache="present_key = Identity(values) present_value = Identity(keys)")
    assert oc.compare(causal_decoder(), oc.QuantizeWeights(causal_decoder(), bits=8), inputs=prompts(8, 24))
    assert not oc.compare(causal_decoder(), oc.QuantizeWeights(swapped, bits=8), inputs=prompts(8, 24))


def test_a_channel_that_rounding_wipes_out_is_no_pass():
    reference, candidate = twins(
        "g (float[N,5,20,20] x) => (float[N,5,20,20] y) { m = Mul(x, k)  @ }",
        "y = Identity(m)",
        "q = QuantizeLinear(m, step, middle)  y = DequantizeLinear(q, step, middle)",
        k=np.float32([320, 320, 320, 320, 1]).reshape(5, 1, 1),
        step=np.float32(12),
        middle=np.uint8(128),
    )
    feeds = [{"x": noise(2, 5, 20, 20, seed=seed)} for seed in range(4)]
    assert not first_output(candidate, **feeds[0])[:, 4].any()
    assert oc.compare(reference, candidate, inputs=feeds).verdict != "pass"


def test_logits_may_not_be_shifted():
    text = "g (float[N,64] x) => (float[N,3] logits) { a = MatMul(x, w)  logits = Add(a, b) }"
    model = parse(text, w=noise(64, 3), b=np.zeros(3, np.float32))
    wrong = with_weight(oc.quantize_dynamic(model), "b", [1000] * 3)
    assert not oc.compare(model, wrong, inputs=rows(8))


def test_a_wrong_class_in_the_only_row_is_no_pass():
    text = "g (float[N,64] x) => (float[N,10] logits) { logits = MatMul(x, w) }"
    model, other = (parse(text, w=noise(64, 10, seed=seed) / 20) for seed in (0, 5))
    assert not oc.compare(model, oc.quantize_dynamic(other), inputs=rows(1, size=1))


def test_too_few_rows_are_inconclusive():
    text = "g (float[N, 64] x) => (float[N, 10] p) { z = MatMul(x, w) p = Softmax(z) }"
    model = parse(text, w=noise(64, 10) / 4)
    assert oc.compare(model, oc.QuantizeDynamic(model), inputs=rows(1, size=1)).verdict == "inconclusive"
    assert oc.compare(model, oc.QuantizeDynamic(model), inputs=rows(4))


def test_an_overflow_that_the_cpu_hides_is_a_mismatch():
    text = "g (float[N, 64] x) => (float[N, 64] y) { h = Mul(x, k) q = Mul(h, h) r = Sqrt(q) y = Div(r, k) }"
    model = parse(text, k=np.float32(300))
    half = oc.convert_to_fp16(model)
    assert np.isfinite(first_output(half, **rows(1)[0])).all()
    culprit = oc.locate(model, half).culprit
    assert (culprit.op_type, culprit.tensor, culprit.among) == ("Mul", "q", ())
    assert oc.compare(with_weight(model, "k", 3), oc.ConvertToFp16(with_weight(model, "k", 3)))


def test_a_saturated_sigmoid_is_no_mismatch():
    text = "g (float[1, 3, 32, 32] x) => (float[1, 1, 32, 32] y) { c = Conv(x, w, b) m = Mul(k, c) y = Sigmoid(m) }"
    model = parse(text, w=noise(1, 3, 1, 1) / 4, b=np.float32([-12]), k=np.float32(1.3))
    assert oc.compare(model, oc.Simplify(model)).verdict in ("pass", "inconclusive")


def test_float_noise_in_the_scores_of_absent_classes_is_no_mismatch():
    model, same = twins(
        """g (float[1,4,64] x) => (float[1,22,64] y) {
          boxes = Mul(x, side)  m = MatMul(w, x)  z = Add(m, b)  @  y = Concat<axis=1>(boxes, s)
        }""",
        "s = Sigmoid(z)",
        "n = Neg(z)  e = Exp(n)  d = Add(e, one)  s = Reciprocal(d)",
        side=np.float32(320),
        one=np.float32(1),
        w=noise(18, 4) / 4,
        b=np.float32([0, -1] + [-12] * 16)[:, None],
    )
    feeds = [{"x": noise(1, 4, 64, seed=seed)} for seed in range(3)]
    assert abs(first_output(model, **feeds[0]) - first_output(same, **feeds[0])).max() < 1e-6
    result = oc.compare(model, same, inputs=feeds)
    assert result, result.reason


def test_a_model_may_amplify_float_noise_but_not_hide_a_fault_in_it():
    text = "g (float[N, 64] x) => (float[N, 64] y) { @ y = Sin(m) }"
    factors = {"a": np.float32(41.3), "b": np.float32(97.7), "both": np.float32(41.3 * 97.7)}
    model, same = twins(text, "h = Mul(x, a) m = Mul(h, b)", "m = Mul(x, both)", **factors)
    result = oc.compare(model, same, inputs=rows(3), reference_runner=oc.OnnxrtBackend(optimization_level="none"))
    assert result
    assert result.outputs["y"].rel_l2 > 1e-4
    assert not oc.compare(model, with_weight(same, "both", 41.3 * 97.71), inputs=rows(3))


def test_locate_blames_no_node_for_rounding(tmp_path):
    model, small = save(layers(), tmp_path / "a.onnx"), save(oc.quantize_dynamic(layers()), tmp_path / "b.onnx")
    result = oc.locate(model, small, inputs=rows(8), tolerance="fp16")
    assert (result.verdict, result.culprit) == ("mismatch", None)
    assert "of which rounding explains" in command("compare", model, small).stdout
