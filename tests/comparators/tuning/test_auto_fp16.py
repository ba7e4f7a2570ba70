import logging

import numpy as np
import onnx
import pytest

from onnxchain import (
    AutoFp16,
    ConvertToFp16,
    InconclusiveError,
    InputError,
    Inputs,
    MismatchError,
    SaveOnnx,
    auto_fp16,
    compare,
)
from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.tolerance import parse_tolerances
from onnxchain.comparators.rounding.fp16_simulation import simulation
from onnxchain.loaders.sources import to_graph
from onnxchain.runners.base import as_backend
from onnxchain.runners.side import ModelSide
from support import DEMO, noise, parse

W = noise(32, 32) / 6
# No rule can tell that this product is a square.
NORM = """a = MatMul(x, w) b = Mul(a, k) c = Mul(k, a) s = Mul(b, c) m = ReduceMean<axes = [1]>(s) r = Sqrt(m)
    n = Div(b, r) y = MatMul(n, w)"""
CANCELLING = "a = MatMul(x, w) b = Add(a, k) c = Sub(b, k) d = Tanh(c) y = MatMul(d, w)"


def model(body, k):
    return parse(f"g (float[N, 32] x) => (float[N, 32] y) {{ {body} }}", opset=17, w=W, k=np.float32(k))


def in_true_fp16(source, converted, **options):
    """The reference evaluator computes in the types that a model states."""
    options.setdefault("inputs", Inputs(seed=99))
    return compare(source, converted, candidate_runner="reference", **options)


def kept(converted):
    """The float32 tensors that are made by something other than a Cast."""
    inferred = onnx.shape_inference.infer_shapes(converted).graph
    floats = {info.name for info in inferred.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    return {node.output[0] for node in inferred.node if node.op_type != "Cast" and node.output[0] in floats}


@pytest.mark.parametrize(
    ("body", "k", "names", "why"),
    [
        (NORM, 1000, {"s", "m", "r"}, "the float16 maximum is 65504"),
        (CANCELLING, 1000, {"b", "c"}, "rounding error"),
        (NORM, 1e-4, {"s", "m", "r"}, "too small"),
    ],
)
def test_keeps_only_what_plain_conversion_breaks(body, k, names, why, caplog):
    source = model(body, k)
    assert not in_true_fp16(source, ConvertToFp16(source))
    with caplog.at_level(logging.INFO, "onnxchain"):
        converted = auto_fp16(source)
    assert in_true_fp16(source, converted)
    assert names <= kept(converted) <= names | {"b", "c"}
    assert why in caplog.text
    assert "100.0% of the weight bytes" in caplog.text


def test_a_check_shows_what_the_cpu_hides():
    source = model(NORM, 1000)
    assert not compare(source, ConvertToFp16(source))
    assert compare(source, AutoFp16(source))


def test_a_model_that_needs_nothing_is_converted_as_usual():
    assert auto_fp16(DEMO) == ConvertToFp16(DEMO)()


def test_keeps_what_leads_to_a_boolean_that_differs(caplog):
    source = model("b = Add(x, k) up = Greater(b, k) a = MatMul(x, w) n = Neg(a) y = Where(up, a, n)", 1000)
    with caplog.at_level(logging.INFO, "onnxchain"):
        converted = auto_fp16(source)
    assert in_true_fp16(source, converted)
    assert kept(converted) == {"b"}
    assert "it leads to 'up'" in caplog.text


def test_a_held_back_feed_that_fails_is_tuned_on():
    source, x = model(NORM, 10), noise(4, 32)
    assert not kept(auto_fp16(source, [{"x": x}, {"x": x[::-1] * 2}]))
    converted = auto_fp16(source, [{"x": x}, {"x": x * 100}])
    assert "s" in kept(converted)
    assert in_true_fp16(source, converted, inputs={"x": x * 100})


def test_keeps_a_weight_only_if_it_must_and_may():
    body = "a = MatMul(x, w) b = MatMul(x, near) c = Sub(a, b) y = MatMul(c, wide)"
    weights = {"w": W, "near": W + noise(32, 32, seed=1) / 1000, "wide": noise(32, 128)}
    source = parse(f"g (float[N, 32] x) => (float[N, 128] y) {{ {body} }}", **weights)
    converted = auto_fp16(source)
    assert in_true_fp16(source, converted)
    types = {tensor.name: tensor.data_type for tensor in converted.graph.initializer}
    assert types == {"w": onnx.TensorProto.FLOAT, "near": onnx.TensorProto.FLOAT, "wide": onnx.TensorProto.FLOAT16}
    with pytest.raises(MismatchError, match="cannot reach the tolerance"):
        auto_fp16(source, min_fp16_share=0.9)


def test_fails_and_saves_nothing_if_the_tolerance_is_out_of_reach(tmp_path):
    with pytest.raises(MismatchError, match=r"AutoFp16: cannot reach the tolerance.*is above 1e-06"):
        SaveOnnx(AutoFp16(DEMO, tolerance=1e-6), tmp_path / "m.onnx").run()
    assert not list(tmp_path.iterdir())


def test_a_check_that_shows_nothing_is_no_confirmation():
    with pytest.raises(InconclusiveError):
        auto_fp16(model("a = MatMul(x, w) y = Mul(a, k)", 0))


def test_takes_the_options_of_plain_conversion():
    converted = auto_fp16(model(CANCELLING, 1), keep_io_types=False, keep_ops=["Tanh"])
    assert converted.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert kept(converted) == {"d"}


@pytest.mark.parametrize("options", [{"min_fp16_share": 2}, {"mask": "none"}, {"tolerance": {"none": "fp16"}}])
def test_refuses_bad_options(options):
    with pytest.raises(InputError):
        auto_fp16(DEMO, **options)


def test_the_simulation_rounds_around_contrib_ops_too():
    body = "a = com.microsoft.FusedMatMul<alpha = 1e5>(x, w) y = com.microsoft.FusedMatMul<alpha = 1e-5>(a, w)"
    source = parse(f"g (float[N, 32] x) => (float[N, 32] y) {{ {body} }}", domains=["com.microsoft"], w=W)
    reference, half = (
        ModelSide("", to_graph(source), as_backend(None)),
        simulation(ModelSide("", to_graph(ConvertToFp16(source)()), as_backend(None))),
    )
    assert not compare_sides(reference, half, Criteria(tolerances=parse_tolerances("fp16")))
    assert compare_sides(
        reference,
        simulation(ModelSide("", to_graph(auto_fp16(source)), as_backend(None))),
        Criteria(tolerances=parse_tolerances("fp16")),
    )


def test_survives_a_model_on_which_the_full_optimizer_crashes():
    body = "t = Transpose<perm = [1, 0, 2]>(x) y = MatMul(t, w)"
    source = parse(f"g (float[4, 4, 32] x) => (float[4, 4, 32] y) {{ {body} }}", w=W)
    assert in_true_fp16(source, auto_fp16(source))


def test_one_real_feed_serves_with_a_warning_where_none_can_be_generated(caplog):
    body = "n = Cast<to = 7>(key) r = Reshape(x, n) y = MatMul(r, w)"
    source = parse(f"g (float[N] x, float[2] key) => (float[M, 32] y) {{ {body} }}", w=W)
    feed = {"x": noise(32 * 77), "key": np.float32([77, 32])}
    with caplog.at_level(logging.INFO, "onnxchain"):
        assert in_true_fp16(source, auto_fp16(source, [feed]), inputs=feed)
    assert "not validated on other feeds" in caplog.text
