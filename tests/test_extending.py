"""A target and a metric each take one file, which CONTRIBUTING.md describes."""

import logging
import sys

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import command, load_script, noise, ops, parse, save

NPU = """
from dataclasses import dataclass

from onnxchain import OnnxrtBackend, Target


@dataclass(frozen=True)
class NpuBackend(OnnxrtBackend):
    "An NPU, which ONNX Runtime stands in for."

    block: int = 64

    def target(self):
        return Target(
            name="npu",
            device="other",
            fused_ops=["Gelu"],
            block_sizes=[self.block],
            symmetric_weights=True,
            activation_type="int8",
            dynamic=None,
        )
"""
METRIC = """
from onnxchain import Metric


class FirstColumns(Metric):
    "The mean error of the columns that matter."

    key = "first_columns"

    def __init__(self, limit):
        self.limit, self.total, self.count = limit, 0.0, 0

    def fits(self, output):
        return output.kind == "float"

    def update(self, observation):
        self.total += abs(observation.reference - observation.candidate)[:, :64].mean()
        self.count += 1

    def value(self):
        return self.total / self.count
"""
FEEDS = [{"x": noise(32, 128, seed=seed)} for seed in range(8)]


def two_heads():
    """`quiet` makes the first 64 columns. `loud` makes the others, and nearly all of the L2 error."""
    text = """g (float[N, 128] x) => (float[N, 128] y, int64[2] size) {
        [quiet] a = MatMul(x, v) [loud] b = MatMul(x, w) y = Concat<axis = 1>(a, b) size = Shape(x) }"""
    return parse(text, v=noise(128, 64) / 11, w=noise(128, 64, seed=1) * 10)


@pytest.fixture
def npu(tmp_path, monkeypatch):
    (tmp_path / "npu_plugin.py").write_text(NPU)
    (info := tmp_path / "npu_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: npu_plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxchain.runners]\nnpu = npu_plugin:NpuBackend\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("npu_plugin", None)


def block_sizes(model):
    return {each.i for node in model.graph.node for each in node.attribute if each.name == "block_size"}


def test_every_step_writes_the_forms_of_a_new_target(npu):
    weights = oc.quantize_weights(two_heads(), target="npu")
    assert (ops(weights).count("DequantizeLinear"), block_sizes(weights)) == (2, {64})
    static = oc.quantize_static(two_heads(), FEEDS, target="npu")
    stored = {tensor.name: tensor.data_type for tensor in static.graph.initializer}
    types = [stored[node.input[2]] for node in static.graph.node if node.op_type == "QuantizeLinear"]
    assert types == [onnx.TensorProto.INT8]
    for result in weights, static, oc.auto_quantize(two_heads(), FEEDS, 0.05, "size", "npu"):
        assert oc.compare(two_heads(), result, inputs=FEEDS, candidate_runner="npu")
    gelu = """g (float[N] x) => (float[N] y)
        { d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    assert ops(oc.fuse(parse(gelu, **numbers), "npu")) == ["Gelu"]
    with pytest.raises(oc.InputError, match="npu cannot run dynamic"):
        oc.quantize_dynamic(two_heads(), target="npu")


def test_a_target_is_given_as_any_runner_is(npu, tmp_path):
    assert block_sizes(oc.quantize_weights(two_heads(), target={"type": "npu", "block": 16})) == {16}
    save(two_heads(), "m.onnx")
    (tmp_path / "c.yaml").write_text(
        "runners: {wide: {type: npu, block: 128}}\n"
        "models: {q: {from: m.onnx, steps: [QuantizeWeights: {target: wide}, SaveOnnx: q.onnx]}}"
    )
    assert command("run", "c.yaml").exit_code == 0
    assert block_sizes(onnx.load("q.onnx")) == {128}
    assert "cached" in command("run", "c.yaml").stdout
    with pytest.raises(oc.InputError, match="Did you mean 'block'"):
        oc.quantize_weights(two_heads(), target={"type": "npu", "blocks": 16})


def test_auto_quantize_steers_by_a_new_metric(tmp_path, caplog):
    (tmp_path / "first_columns.py").write_text(METRIC)
    metric = load_script(tmp_path / "first_columns.py").FirstColumns(0.02)
    with caplog.at_level(logging.INFO, "onnxchain"):
        result = oc.auto_quantize(two_heads(), FEEDS, metric, goal="size")
    assert "kept 'quiet' with 8-bit weights: it causes 100% of the error" in caplog.text
    assert "chose 4-bit weights for 1 of 2" in caplog.text
    check = oc.compare(two_heads(), result, inputs=FEEDS, tolerance=metric)
    assert check.not_judged == ("size",)
    assert check.outputs["y"].usage == pytest.approx(check.outputs["y"].figures["first_columns"] / 0.02)
    failed = oc.compare(two_heads(), oc.QuantizeWeights(two_heads()), inputs=FEEDS, tolerance=metric)
    assert "the first_columns is 0.0" in failed.reason


def test_auto_quantize_steers_by_detections(caplog):
    text = """g (float[N, 128] x) => (float[N, 4] boxes, float[N] scores) {
        [corner] c = MatMul(x, v) far = Add(c, one) boxes = Concat<axis = 1>(c, far)
        [score] s = MatMul(x, w) m = ReduceMean<keepdims = 0>(s, last) scores = Sigmoid(m) }"""
    model = parse(text, v=noise(128, 2), w=noise(128, 8, seed=1) / 11, one=np.float32(3), last=[1])
    detections = {"boxes": "boxes", "scores": "scores"}
    with caplog.at_level(logging.INFO, "onnxchain"):
        oc.auto_quantize(model, FEEDS, goal="size", detections=detections)
    assert "kept 'corner' with 8-bit weights" in caplog.text
    assert "chose 4-bit weights for 1 of 2" in caplog.text
