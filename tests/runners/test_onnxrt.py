import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import onnxchain as oc
from support import noise, parse, save

GRAPH = "g (float[n, 1024] x) => (float[n, 1024] y) { t = Transpose(w) y = MatMul(x, t) }"


@pytest.mark.parametrize("external", [False, True])
def test_weights_reach_the_backend_without_passing_through_python(tmp_path, external):
    weight, x = noise(1024, 1024), noise(2, 1024)
    path = save(parse(GRAPH, w=weight), tmp_path / "m.onnx", save_as_external_data=external)
    oc.session_from_onnx(path)  # so that no import is counted
    tracemalloc.start()
    with oc.OnnxrtRunner(oc.SessionFromOnnx(oc.OnnxFromPath(path))) as runner:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(runner.infer({"x": x})["y"], x @ weight.T, atol=1e-3)
    assert peak < weight.nbytes / 8


def test_weights_that_a_step_made_reach_the_backend():
    weight, x = noise(1024, 1024), noise(2, 1024)
    with oc.OnnxrtRunner(oc.FoldConstants(parse(GRAPH, w=weight))) as runner:
        np.testing.assert_allclose(runner.infer({"x": x})["y"], x @ weight.T, atol=1e-3)


def test_bfloat16_crosses():
    x = noise(3).astype(ml_dtypes.bfloat16)
    with oc.OnnxrtRunner(parse("g (bfloat16[3] x) => (bfloat16[3] y) { y = Identity(x) }")) as runner:
        np.testing.assert_array_equal(runner.infer({"x": x})["y"], x, strict=True)


def test_a_missing_provider_is_an_error():
    with pytest.raises(oc.BackendError, match="no provider 'nonesuch'"):
        oc.session_from_onnx(parse(GRAPH, w=noise(1024, 1024)), providers=["nonesuch", "cpu"])


def test_a_runner_checks_its_feed_and_its_state():
    runner = oc.OnnxrtRunner(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    with runner, pytest.raises(oc.InputError, match="the feed lacks 'x'"):
        runner.infer({})
    with pytest.raises(oc.BackendError, match="not active"):
        runner.infer({"x": noise(2)})


@pytest.mark.parametrize("shift", range(8))
def test_a_weight_may_start_at_any_byte_of_its_file(tmp_path, shift):
    weight, x = noise(64, 64), noise(64, 64, seed=1)
    model = parse("g (float[64, 64] x) => (float[64, 64] y) { a = Mul(x, w) y = MatMul(w, a) }", w=weight)
    model.producer_name = "x" * (shift + 1)
    with oc.OnnxrtRunner(save(model, tmp_path / "m.onnx")) as runner:
        np.testing.assert_allclose(runner.infer({"x": x})["y"], weight @ (x * weight), atol=1e-4)
