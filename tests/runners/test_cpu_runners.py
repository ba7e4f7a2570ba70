import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

from onnxchain import (
    BackendError,
    BaseRunner,
    InputError,
    Isolated,
    OnnxrtBackend,
    OnnxrtRunner,
    OpenVinoBackend,
    OpenVinoRunner,
    ReferenceRunner,
    TensorMetadata,
    compare,
)
from onnxchain._system import CAN_FORK
from onnxchain.runners.providers.settings import provider_settings
from support import DEMO, assert_same_value, noise, parse, save

RUNNERS = {
    "onnxruntime": OnnxrtRunner,
    "openvino": OpenVinoRunner,
    "reference": ReferenceRunner,
    "isolated": lambda model: Isolated(OnnxrtRunner(model)),
}
BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=RUNNERS)
def make(request):
    if request.param == "openvino":
        pytest.importorskip("openvino")
    return RUNNERS[request.param]


def test_external_weights_are_found_and_earlier_outputs_survive_a_later_run(make, tmp_path):
    w = noise(64, 64)
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=w)
    with make(save(model, tmp_path / "m.onnx", save_as_external_data=True)) as runner:
        first, _ = runner.infer({"x": noise(3, 64)}), runner.infer({"x": noise(3, 64, seed=1)})
        assert runner.infer({"x": noise(0, 64)})["y"].shape == (0, 64)
        with pytest.raises(InputError, match="must be float32"):
            runner.infer({"x": np.zeros((1, 64))})
    assert_same_value(first["y"], noise(3, 64) @ w, 1e-4, 1e-4)


def test_bfloat16_crosses_in_both_directions(make):
    model = parse(
        """g (bfloat16[N] a, float[N] b) => (float[N] wide, bfloat16[N] narrow)
        { wide = Cast<to=1>(a) narrow = Cast<to=16>(b) }"""
    )
    values = np.array([1.5, -(2.0**100), 0.25], np.float32)
    with make(model) as runner:
        outputs = runner.infer({"a": values.astype(BF16), "b": values})
    assert_same_value(outputs["wide"], values)
    assert_same_value(outputs["narrow"], values.astype(BF16))


def test_strings_cross(make):
    words = np.array([["naïve", ""], ["日本", "words enough to need memory of their own"]], object)
    with make(parse("g (string[2, 2] x) => (string[2, 2] y) { y = Identity(x) }")) as runner:
        assert_same_value(runner.infer({"x": words})["y"], words)


def test_sequences_cross_or_are_refused_by_name(make):
    model = parse("g (seq(float[N]) s, float[2] x) => (seq(float[N]) t) { t = SequenceInsert(s, x) }")
    if make is OpenVinoRunner:
        with pytest.raises(BackendError, match="only tensors, and 's' is not one"):
            make(model).activate()
        return
    with make(model) as runner:
        assert_same_value(runner.infer({"s": [noise(3)], "x": noise(2)})["t"], [noise(3), noise(2)])


@pytest.mark.parametrize("kind", ["onnxruntime", "reference", "isolated"])
def test_one_model_may_mix_bfloat16_strings_and_sequences(kind):
    model = parse(
        """g (bfloat16[2] h, string[2] s, seq(float[N]) q) => (seq(float[N]) q2, bfloat16[2] h2, string[2] s2)
        { h2 = Identity(h) s2 = Identity(s) q2 = Identity(q) }"""
    )
    feed = {"h": noise(2).astype(BF16), "s": np.array(["é", "b"], object), "q": [noise(1), noise(3)]}
    with RUNNERS[kind](model) as runner:
        outputs = runner.infer(feed)
    for name, value in feed.items():
        assert_same_value(outputs[f"{name}2"], value)


def test_aliased_outputs_unused_inputs_scalars_and_unsorted_nodes_keep_their_names(make):
    model = parse(
        """g (float[2] unused, float[2] x, float k, bool b)
        => (float[2] z, float[2] x, float[2] y, float[2] y2, float s, bool c)
        { y = Mul(x, k) y2 = Identity(y) z = Neg(y) s = Neg(k) c = Not(b) }"""
    )
    if make is not OpenVinoRunner:
        model.graph.node.reverse()
    x, k = noise(2), np.array(3, np.float32)
    with make(model) as runner:
        outputs = runner.infer({"unused": noise(2, seed=1), "x": x, "k": k, "b": np.array(True)})
    for name, wanted in {"z": -3 * x, "x": x, "y": 3 * x, "y2": 3 * x, "s": np.array(-k), "c": np.array(False)}.items():
        assert_same_value(outputs[name], wanted)


def test_an_input_with_a_default_may_be_fed_or_left_out(make):
    model = parse("g (float[2] k, float[2] x) => (float[2] y) { y = Sub(x, k) }", k=noise(2, seed=1))
    x = noise(2)
    with make(model) as runner:
        for feed in ({}, {"k": noise(2, seed=2)}, {}):
            assert_same_value(runner.infer({"x": x, **feed})["y"], x - feed.get("k", noise(2, seed=1)))


def test_local_functions_and_quantized_weights_of_an_older_opset_run(make):
    model = parse(
        """g (float[2] x) => (float[2] y) { w = DequantizeLinear(q, scale) y = local.Plus(x, w) }
        <domain: "local", opset_import: ["": 13]> Plus (a, b) => (c) { c = Add(a, b) }""",
        opset=13,
        domains=["local"],
        q=np.int8([4, -2]),
        scale=np.float32(0.5),
    )
    with make(model) as runner:
        assert_same_value(runner.infer({"x": noise(2)})["y"], noise(2) + np.float32([2, -1]))


def test_an_unknown_op_is_named_in_one_line(make):
    model = parse("g (float[2] x) => (float[2] y) { y = mine.Mystery(x) }", domains=["mine"])
    with pytest.raises(BackendError, match="Mystery") as caught:
        make(model).activate()
    assert "\n" not in str(caught.value)


def test_openvino_computes_in_float32_unless_told_otherwise():
    pytest.importorskip("openvino")
    assert compare(DEMO, DEMO, candidate_runner="openvino").outputs["hidden"].rel_l2 < 1e-5
    assert OpenVinoBackend(precision="bf16").preset() == "bf16"
    with pytest.raises(InputError, match="give `precision`"):
        OpenVinoBackend(properties={"INFERENCE_PRECISION_HINT": "bf16"})


@pytest.mark.parametrize(("precision", "name"), [("fp16", "f16"), ("bf16", "bf16")])
def test_openvino_computes_in_the_precision_asked_for_or_refuses(precision, name):
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(DEMO, "CPU", {"INFERENCE_PRECISION_HINT": name})
    used, backend = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(), OpenVinoBackend("CPU", precision)
    if used == name:
        assert compare(DEMO, DEMO, candidate_runner=backend)
    else:
        with pytest.raises(BackendError, match=f"cannot compute in {precision} on this CPU, and would use {used}"):
            compare(DEMO, DEMO, candidate_runner=backend)


def test_openvino_runs_on_a_device_that_does_not_tell_its_precision():
    pytest.importorskip("openvino")
    assert compare(DEMO, DEMO, candidate_runner=OpenVinoBackend("HETERO:CPU"))


def test_openvino_takes_long_long_for_int64():
    pytest.importorskip("openvino")
    with OpenVinoRunner(parse("g (int64[2] x) => (int64[2] y) { y = Neg(x) }")) as runner:
        assert runner.infer({"x": np.array([1, 2], np.longlong)})["y"].tolist() == [-1, -2]


def test_openvino_gives_float8e8m0_as_numbers_and_not_as_their_bits():
    if pytest.importorskip("openvino").__version__ < "2026.5":
        pytest.skip("an older OpenVINO may not read the type")
    model = parse(
        "g (float[2] a, float8e8m0[2] b) => (float8e8m0[2] x, float[2] y) { x = Cast<to=24>(a) y = Cast<to=1>(b) }", 24
    )
    values = np.float32([0.5, 4])
    with OpenVinoRunner(model) as runner:
        outputs = runner.infer({"a": values, "b": values.astype(ml_dtypes.float8_e8m0fnu)})
    assert [outputs[name].astype(np.float32).tolist() for name in "xy"] == [[0.5, 4]] * 2


def test_openvino_narrowing_int64_is_a_mismatch_and_not_hidden():
    pytest.importorskip("openvino")
    model = parse("g (int64[2] x) => (int64[2] y) { y = Add(x, x) }")
    feed = {"x": np.array([2**40, 1])}
    with OpenVinoRunner(model) as runner:
        is_right = runner.infer(feed)["y"].tolist() == [2**41, 2]
    assert bool(compare(model, model, inputs=feed, candidate_runner="openvino")) == is_right


def test_a_missing_provider_is_an_error_and_not_the_cpu():
    with pytest.raises(BackendError, match="no provider 'rocm'"):
        compare(DEMO, DEMO, candidate_runner=OnnxrtBackend(providers=["ROCMExecutionProvider", "cpu"]))


def test_the_tolerance_follows_the_settings_of_providers():
    assert provider_settings(["cuda", {"CPUExecutionProvider": {"a": 1}}]) == {"cuda": {"use_tf32": 0}, "cpu": {"a": 1}}
    assert OnnxrtBackend(["cuda"]).preset() == "fp32"
    assert OnnxrtBackend([{"cuda": {"use_tf32": 1}}]).preset() == "fp16"
    assert OnnxrtBackend([{"tensorrt": {"trt_int8_enable": True}}, "cuda"]).preset() == "int8"


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_custom_op_library_is_asked_to_register_its_ops(tmp_path, monkeypatch):
    source = '#include <stdio.h>\nvoid* RegisterCustomOps(void* o, void* a) { fclose(fopen("seen", "w")); return 0; }'
    monkeypatch.chdir(tmp_path)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "ops.so"], input=source, text=True, check=True)
    assert compare(DEMO, DEMO, candidate_runner=OnnxrtBackend(custom_op_libraries=[tmp_path / "ops.so"], threads=1))
    assert (tmp_path / "seen").exists()
    with pytest.raises(BackendError, match=r"absent\.so"):
        compare(DEMO, DEMO, candidate_runner=OnnxrtBackend(custom_op_libraries=[tmp_path / "absent.so"]))


def test_a_users_runner_needs_only_the_methods_that_polygraphy_asks_for():
    class Doubler(BaseRunner):
        def get_input_metadata_impl(self):
            return TensorMetadata().add("x", np.float32, ["N"])

        def infer_impl(self, feed_dict):
            feed_dict["x"] *= 2
            buffer[:] = feed_dict["x"]
            return {"y": buffer}

    buffer = np.empty(2, np.float32)

    for runner in (Doubler(), *([Isolated(Doubler())] if CAN_FORK else [])):
        with runner:
            assert runner.get_input_metadata()["x"].shape == ("N",)
            feed = {"x": noise(2)}
            first, _ = runner.infer(feed), runner.infer({"x": noise(2, seed=1)})
            assert_same_value(first["y"], 2 * feed["x"])
            assert runner.last_inference_time() > 0
