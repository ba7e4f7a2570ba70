"""What QuantizeStatic keeps in integers between convolutions, and what it keeps out of them."""

import itertools

import numpy as np
import pytest

import onnxchain as oc
from support import first_output, kernels, noise, ops, parse, relative_error, with_weight

FLOAT_KERNELS = {"Add", "Conv", "FusedConv", "HardSigmoid", "HardSwish", "Mul", "Sigmoid"}
BETWEEN = {
    "hard-swish": "b = HardSwish(a)",
    "its parts": "p = Add(a, three) c = Clip(p, zero, six) m = Mul(a, c) b = Div(m, six)",
    "a factor and a term": "h = HardSwish(a) m = Mul(factor, h) b = Add(m, term)",
    "a gate": "p = GlobalAveragePool(a) q = Conv(p, gate) g = HardSigmoid(q) b = Mul(a, g)",
    "silu": "s = Sigmoid(a) b = Mul(a, s)",
    "a concat": "s = Sigmoid(a) m = Mul(a, s) c = Concat<axis = 2>(m, a) b = Relu(c)",
}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(oc.QuantizeStatic, "_slowdown", lambda *arguments: None)


def between_convolutions(nodes, first=1, **more):
    text = f"""g (float[N, 3, H, W] x) => (float[N, 8, P, Q] y) {{
        [first] a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0) {nodes} [last] y = Conv<pads = [1, 1, 1, 1]>(b, w1, b1) }}"""
    numbers = {"three": 3, "zero": 0, "six": 6, "factor": 0.4, "term": -0.317} | more
    return parse(
        text,
        w0=noise(16, 3, 3, 3) * first / 2,
        b0=noise(16),
        w1=noise(8, 16, 3, 3, seed=1) / 8,
        b1=noise(8, seed=2),
        gate=noise(16, 16, 1, 1, seed=3),
        **{name: np.float32(value) if np.isscalar(value) else value for name, value in numbers.items()},
    )


def images(seed=0):
    return [{"x": noise(2, 3, 9 + i % 3, 12 - i % 2, seed=seed + i)} for i in range(8)]


def plainly_quantized(model):
    return oc.quantize_static(model, images(), target="reference", reduce_range=True)


def error(model, result):
    return max(relative_error(first_output(model, **feed), first_output(result, **feed)) for feed in images(50))


@pytest.mark.parametrize("between", BETWEEN)
def test_an_activation_needs_no_floats(between):
    model = between_convolutions(BETWEEN[between])
    result = oc.quantize_static(model, images())
    assert not FLOAT_KERNELS & set(kernels(result))
    assert error(model, result) < 0.05
    assert oc.compare(model, result, inputs=images(50))


@pytest.mark.parametrize("seed", range(24))
def test_any_factor_term_and_range_gives_the_error_of_plain_rounding(seed):
    random = np.random.default_rng(seed)
    factor, term = random.choice([-1, 1, 1], 2) * 10 ** random.uniform(-2, 1.5, 2)
    steps = ["HardSwish({})", "HardSigmoid<alpha = 0.3>({})", "Mul({}, factor)", "Add(term, {})", "Relu({})"]
    names = ["a", "s", "t", "b"]
    nodes = " ".join(f"{new} = {random.choice(steps).format(old)}" for old, new in itertools.pairwise(names))
    model = between_convolutions(nodes, first=10 ** random.uniform(-1, 2), factor=factor, term=term)
    edited, plain = oc.quantize_static(model, images()), plainly_quantized(model)
    assert error(model, edited) < 2 * error(model, plain) + 0.005


def test_the_rest_of_a_term_goes_into_the_bias():
    model = between_convolutions("h = HardSwish(a) b = Add(h, term)", term=-0.02)
    model = with_weight(model, "w1", np.full((8, 16, 3, 3), 0.1, np.float32))
    result, feed = oc.quantize_static(model, images(), method="minmax"), images()[0]
    gap = (first_output(result, **feed) - first_output(model, **feed))[..., 1:-1, 1:-1]
    assert abs(gap.mean()) < 0.2 * 0.02 * 0.1 * 16 * 9


@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel"])
@pytest.mark.parametrize("nearest", ["floor", "round_prefer_ceil", "round_prefer_floor"])
@pytest.mark.parametrize("given", ["whole scales", "other scales"])
def test_a_resize_takes_the_same_values_as_before(transform, nearest, given):
    options = f'<coordinate_transformation_mode = "{transform}", nearest_mode = "{nearest}">'
    scales = np.float32([1, 1, 2, 3 if given == "whole scales" else 2.5])
    model = between_convolutions(f'b = Resize{options}(a, "", scales)', scales=scales)
    result = oc.quantize_static(model, images())
    assert list(kernels(result)).count("QuantizeLinear") == 1
    plain = plainly_quantized(model)
    repeats = "half_pixel" in transform if nearest != "floor" else transform == "asymmetric"
    assert ("Tile" in ops(result)) == (repeats and given == "whole scales")
    assert error(plain, result) == 0


def test_a_fault_behind_edited_integers_is_found_and_placed():
    model = between_convolutions(BETWEEN["a factor and a term"])
    wrong = with_weight(model, "w1", noise(8, 16, 3, 3, seed=1) / 8 * 1.08)
    result = oc.quantize_static(wrong, images())
    assert not oc.compare(model, result, inputs=images(50))
    assert "'last'" in str(oc.locate(model, result, inputs=images(50)))


def test_for_openvino_only_the_inputs_of_layers_are_quantized():
    result = oc.quantize_static(between_convolutions(BETWEEN["silu"]), images(), target="openvino")
    assert [node.input[0] for node in result.graph.node if node.op_type == "QuantizeLinear"] == ["x", "b"]


def test_openvino_runs_the_form_for_onnx_runtime():
    pytest.importorskip("openvino")
    nodes = 'h = HardSwish(a) m = Mul(factor, h) r = Resize(m, "", scales) b = Add(r, term)'
    model = between_convolutions(nodes, scales=np.float32([1, 1, 2, 2]))
    assert oc.compare(model, oc.quantize_static(model, images()), inputs=images(50), candidate_runner="openvino")


@pytest.mark.parametrize("before", ["Identity(a)", "MaxPool<kernel_shape = [1, 1]>(a)"])
def test_onnx_runtime_does_not_round_a_layer_that_is_kept(before):
    model = between_convolutions(f"p = {before} [kept] b = Conv(p, gate)")
    result = oc.quantize_static(model, images(), keep_nodes=["kept"])
    assert list(kernels(result)).count("QLinearConv") == 2
