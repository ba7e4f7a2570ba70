"""A real GPU provider. `make test-webgpu` gives it a software driver."""

import sys

import numpy as np
import pytest

import onnxchain as oc
import small_models
from support import DEMO, command, noise, ops, parse, python, save, with_weight

pytestmark = pytest.mark.webgpu
FEEDS = small_models.feeds("encoder", 2)


def on_gpu(reference, candidate, **options):
    return oc.compare(reference, candidate, candidate_runner="webgpu", **options)


def product(width):
    graph = f"g (float[8, {width}] x) => (float[8, 64] y) {{ y = MatMul(x, w) }}"
    return parse(graph, w=noise(width, 64) / np.float32(width**0.5))


def test_the_plugin_is_registered_in_a_new_process_and_in_a_worker():
    for runner in "webgpu", "webgpu: {isolate: true}", "onnxruntime: {providers: [webgpu, cpu]}":
        done = python("-m", "onnxchain", "compare", DEMO, f"{DEMO}@{runner}")
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_plugin_without_a_device_is_one_error(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    done = python("-m", "onnxchain", "compare", DEMO, f"{DEMO}@webgpu")
    assert (done.returncode, "Traceback" in done.stderr) == (3, False), done.stderr


@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"python": sys.executable}])
def test_a_fallback_is_named_and_shape_arithmetic_is_not(options):
    model = parse("""g (float[N, 4, 4] x) => (float[N, 1] y) {
        n = Shape<end = 1>(x) one = Constant<value_ints = [1]>() to = Concat<axis = 0>(n, one)
        a = Tanh(x) d = Det(a) e = Exp(d) y = Reshape(e, to) }""")
    (warning,) = oc.compare(model, model, candidate_runner={"type": "webgpu", **options}).warnings
    assert "fell back from WebGpuExecutionProvider to the CPU (1 Det): 'Det for d'" in warning
    assert oc.inspect(model, {"type": "webgpu", **options}).fallbacks[0] in warning


def test_a_model_that_would_run_on_the_cpu_alone_is_an_error():
    model = parse("g (float[4, 4] x) => (float y) { y = Det(x) }")
    with pytest.raises(oc.BackendError, match="takes no node"):
        on_gpu(model, model)


def test_an_overflow_in_float16_is_found_and_located():
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { a = Mul(x, k) b = Mul(a, a) y = Sqrt(b) }", k=np.float32(99))
    feeds = [{"x": 9 * noise(4, 8, seed=seed)} for seed in range(2)]
    result = oc.locate(model, oc.ConvertToFp16(model), inputs=feeds, candidate_runner="webgpu")
    assert (result.verdict, result.culprit.tensor) == ("mismatch", "b")


def test_the_limit_follows_sums_in_float16_and_a_fault_still_shows():
    model = product(8192)
    sound = on_gpu(model, oc.ConvertToFp16(model))
    assert sound, sound.reason
    assert sound.outputs["y"].rel_l2 > 0.005
    wrong = with_weight(model, "w", noise(8192, 64) / (8192**0.5 * 1.03))
    assert on_gpu(model, oc.ConvertToFp16(wrong)).verdict == "mismatch"


@pytest.mark.parametrize("step", [lambda model: model, oc.ConvertToFp16])
def test_locate_names_the_attention_that_the_provider_gets_wrong(step):
    model = small_models.encoder(1)
    result = oc.locate(model, step(oc.Fuse(model, "onnxruntime")), inputs=FEEDS, candidate_runner="webgpu")
    assert (result.verdict, result.culprit.op_type) == ("mismatch", "MultiHeadAttention")


def test_fused_minilm_agrees_with_no_warning_in_float32_and_float16(minilm):
    fused, inputs = oc.fuse(minilm, "webgpu"), oc.Inputs(dims={"batch_size": 1, "sequence_length": 40}, count=2)
    assert "Gelu" in ops(fused)
    for candidate in fused, oc.ConvertToFp16(fused):
        result = on_gpu(minilm, candidate, inputs=inputs)
        assert (result.verdict, result.warnings) == ("pass", ()), result.reason


def test_profile_and_latency(tmp_path):
    path = save(product(64), tmp_path / "m.onnx")
    assert {(node.op_type, node.device) for node in oc.profile(path, runner="webgpu").nodes} >= {("MatMul", "WebGpu")}
    assert on_gpu(path, path, max_slowdown=1e6).latency.candidate_seconds > 0
    assert command("inspect", path, "--target", "webgpu").exit_code == 0
