import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from onnxchain import Pipeline, Verdict
from support import DEMO, ROOT, command, parse, save

GOLDEN = Path(__file__).with_name("goldens") / "super_resolution"


def super_resolution():
    """Convolutions and a pixel shuffle, from 224 to 672 pixels. The weights are a formula, so they never change."""

    def weight(*shape):
        return (np.sin(np.arange(np.prod(shape)) ** 2 % 1009) / np.prod(shape[1:]) ** 0.5).reshape(shape).astype("f")

    return parse(
        """g (float[1, 1, 224, 224] image) => (float[1, 1, 672, 672] large) {
            a = Conv<pads=[2, 2, 2, 2]>(image, w1)  b = Relu(a)
            c = Conv<pads=[1, 1, 1, 1]>(b, w2)  d = Relu(c)
            e = Conv<pads=[1, 1, 1, 1]>(d, w3)
            large = DepthToSpace<blocksize=3, mode="CRD">(e)
        }""",
        w1=weight(8, 1, 5, 5),
        w2=weight(8, 8, 3, 3),
        w3=weight(9, 8, 3, 3),
    )


def picture():
    """A tiled pattern, so that the stored golden packs small."""
    return np.tile((np.arange(49) ** 2 % 53 / 53).reshape(7, 7), (32, 32)).astype("f")[None, None]


def run_against_golden(folder, model, runner):
    save(model, folder / "m.onnx")
    np.savez(folder / "picture.npz", image=picture())
    check = f"{{golden: g, candidate: m.onnx@{runner}, inputs: {{files: picture.npz}}}}"
    (folder / "p.yaml").write_text(f"checks: [{check}]")
    shutil.copytree(GOLDEN, folder / "g")
    return Pipeline.from_yaml(folder / "p.yaml").run().checks[0]


@pytest.mark.parametrize("runner", ["onnxruntime", "openvino", "reference"])
def test_super_resolution_matches_its_stored_golden(tmp_path, runner):
    if runner == "openvino":
        pytest.importorskip("openvino")
    result = run_against_golden(tmp_path, super_resolution(), runner)
    assert (result.verdict, result.warnings) == (Verdict.PASS, ())
    assert result.outputs["large"].rel_l2 < 1e-5


def test_super_resolution_with_its_pixels_in_another_order_does_not(tmp_path):
    model = super_resolution()
    last = model.graph.initializer[-1]
    last.raw_data = last.raw_data[288:] + last.raw_data[:288]
    assert run_against_golden(tmp_path, model, "onnxruntime").verdict is Verdict.MISMATCH


def test_the_example_passes_minilm_on_every_cpu_backend(minilm, tmp_path):
    pytest.importorskip("openvino")
    config = ROOT / "configs" / "backends.yaml"
    result = command("run", config, "--set", f"source={minilm}", "--json", tmp_path / "r.json")
    checks = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert result.exit_code == 0, result.stdout + result.stderr
    assert [check["versions"]["candidate"].split()[0] for check in checks] == ["onnxruntime", "openvino", "onnx"]


def test_any_runner_can_be_asked_to_build(tmp_path):
    save(parse("g (float[2] x) => (float[2] y) { y = a.Mystery(x) }", domains=["a"]), tmp_path / "bad.onnx")
    (tmp_path / "p.yaml").write_text(f"checks: [builds: [{DEMO}, bad.onnx]]")
    assert "building bad.onnx@onnxruntime" in command("run", tmp_path / "p.yaml", "--plan").stdout
    result = command("run", tmp_path / "p.yaml")
    assert result.exit_code == 3
    assert "it builds; it was not run" in result.stdout
    assert "Mystery" in result.stderr


@pytest.mark.parametrize("runner", ["mine", "{type: onnxruntime, providers: absent}"])
def test_a_step_takes_a_runner_as_a_check_does(tmp_path, runner):
    (tmp_path / "p.yaml").write_text(f"""
        runners: {{mine: {{type: onnxruntime, providers: absent}}}}
        models: {{m: {{from: {DEMO}, steps: [FoldConstants, Verify: {{runner: {runner}}}]}}}}
    """)
    assert "has no provider 'absent'" in command("run", tmp_path / "p.yaml").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("checks: [{golden: g, reference: m, candidate: m}]", "`reference` cannot have `golden`"),
        ("checks: [{golden: g, candidate: m, max_slowdown: 2}]", "`golden` cannot have `max_slowdown`"),
        ("checks: [{builds: m, tolerance: fp16}]", "`builds` cannot have `tolerance`"),
        ("checks: [{golden: g}]", "needs a candidate"),
        ("checks: [{reference: m, candidate: m, max_slowdown: -1}]", "max_slowdown must be"),
        ("runners: {openvino: {timeout: -1}}", "timeout must be"),
        ("runners: {tensorrt: {optimization_level: 9}}", "from 0 to 5"),
        ("runners: {reference: {isolated: true}}", "Did you mean 'isolate'"),
    ],
)
def test_a_fault_in_the_config_is_found_with_its_line(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(f"models: {{m: {DEMO}}}\n{text}")
    result = command("run", tmp_path / "p.yaml", "--plan")
    assert result.exit_code == 2
    assert "p.yaml:2: " in result.stderr
    assert message in result.stderr
