"""Feeds reach the steps that take them, and a step's warnings reach the user."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

import onnxchain as oc
from support import command, noise, parse, save

LAYER = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(parse(LAYER, w=noise(64, 64)), "model.onnx")
    for folder, seeds in ("calib", range(8)), ("test", range(6, 10)):
        Path(folder).mkdir()
        for seed in seeds:
            np.savez(f"{folder}/{seed}.npz", x=noise(64, 4, seed=seed) @ noise(4, 64))


def run(config, *arguments):
    Path("c.yaml").write_text(config)
    return command("run", "c.yaml", *arguments)


def saved(step, *options):
    assert command("apply", "model.onnx", "out.onnx", step, *options).exit_code == 0
    return Path("out.onnx").read_bytes()


@pytest.mark.parametrize("step", ["QuantizeWeights", "QuantizeStatic", "AutoFp16"])
def test_the_feeds_of_a_command_and_of_a_config_reach_a_step(step):
    own = saved(f"{step}: {{inputs: {{files: calib}}}}")
    assert saved(step, "--inputs", "calib") == own
    config = f"inputs: {{files: calib}}\nmodels: {{q: {{from: model.onnx, steps: [{step}, SaveOnnx: q.onnx]}}}}"
    assert run(config).exit_code == 0
    assert Path("q.onnx").read_bytes() == own


def test_a_step_keeps_feeds_of_its_own_and_null_means_none():
    plain, tuned = saved("QuantizeWeights"), saved("QuantizeWeights", "--inputs", "calib")
    assert plain != tuned
    assert saved("QuantizeWeights: {inputs: {files: calib}}", "--inputs", "test") == tuned
    assert saved("QuantizeWeights: {inputs: null}", "--inputs", "calib") == plain
    assert saved("QuantizeWeights", "--tolerance", "int4") == plain


def test_verify_takes_the_shared_inputs_without_the_hints_for_other_models():
    config = "inputs: {count: 5, dims: {N: 2, other: 3}}\nmodels: {q: {from: model.onnx, steps: [Simplify, Verify]}}"
    assert "passed on 5 feeds" in run(config).stdout


@pytest.mark.parametrize(("folder", "count"), [("calib", "8 of these 8"), ("test", "2 of these 4")])
def test_a_check_says_which_of_its_feeds_a_step_has_tuned_on(folder, count):
    config = f"""
        inputs: {{files: calib}}
        models: {{q: {{from: model.onnx, steps: [QuantizeStatic, Simplify]}}}}
        checks: [{{reference: model.onnx, candidate: q, inputs: {{files: {folder}}}, tolerance: ${{limit}}}}]
        vars: {{limit: 0.1}}"""
    for limit in "0.1", "0.2":  # the second run takes the model from the cache
        assert f"tuned the candidate on {count} feeds" in run(config, "--set", f"limit={limit}").output
    assert not oc.compare("model.onnx", oc.QuantizeStatic("model.onnx", "test/9.npz"), inputs="calib").warnings


def test_python_takes_inputs_as_yaml_does_and_still_tells_a_feed():
    assert oc.quantize_static("model.onnx", {"files": "calib/*.npz"}) == oc.quantize_static("model.onnx", "calib")
    assert len(oc.compare("model.onnx", "model.onnx", inputs={"count": 2, "dims": {"N": 3}}).feeds) == 2
    model = parse("g (float[2] images, float[2] state) => (float[2] y) { y = Add(images, state) }")
    assert oc.compare(model, model, inputs={"images": noise(2), "state": noise(2)}).feeds == (
        {"images": (2,), "state": (2,)},
    )


def test_a_warning_reaches_a_python_caller(caplog):
    Path("c.yaml").write_text("models: {q: {from: model.onnx, steps: [QuantizeStatic: {inputs: {count: 4}}]}}")
    for call in lambda: oc.quantize_static("model.onnx", oc.Inputs(count=4)), oc.Pipeline.from_yaml("c.yaml").run:
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            call()
        (message,) = caplog.messages
        assert "generated feeds" in message


def test_every_report_tells_a_warning_from_a_note():
    config = """
        models: {q: {from: model.onnx, steps: [QuantizeStatic: {inputs: {count: 4}}]}}
        checks: [{reference: model.onnx, candidate: q, inputs: {files: test}, tolerance: 0.9}]"""
    reports = [word for kind in ("json", "junit", "markdown", "html") for word in (f"--{kind}", f"report.{kind}")]
    for _ in "made", "cached":
        printed = run(config, *reports).output
        assert printed.count("QuantizeStatic warns: calibrates on generated") == 1
        assert "QuantizeStatic quantized 1 layer" in printed
        step = json.loads(Path("report.json").read_text())["models"][0]["steps"][0]
        assert step["warnings"] == step["notes"][:1] != step["notes"]
        for kind in "junit", "markdown", "html":
            assert "calibrates on generated" in Path(f"report.{kind}").read_text("utf-8").partition("warns")[2], kind


def test_a_limit_is_never_taken_for_the_output_of_its_name():
    text = "g (float[N, 64] x) => (float[N, 10] top1) { z = MatMul(x, w) top1 = Softmax(z) }"
    model, other = (parse(text, w=noise(64, 10) / 40 + noise(64, 10, seed=9) * size) for size in (0, 0.02))
    result = oc.compare(model, other, inputs="calib", tolerance={"top1": 0.99})
    assert "top-1 agreement" in result.reason
    assert "'top1' is read as the limit" in result.warnings[0]
    assert oc.compare(model, other, inputs="calib", tolerance={"top1": {"rel_l2": 9}})


def test_profile_and_inspect_are_functions_that_take_any_model():
    chain = oc.QuantizeWeights("model.onnx")
    profile = oc.profile(chain, inputs={"dims": {"N": 2}}, against="model.onnx")
    assert (profile.multiply_adds, profile.against.model) == (2 * 64 * 64, "model.onnx")
    assert [node.is_quantized for node in profile.nodes] == [True]
    assert oc.inspect("model.onnx").ops == {"MatMul": 1}
    assert [each.op for each in oc.inspect(chain, target="reference").unsupported] == ["com.microsoft::MatMulNBits"]
