"""locate, its ranking and diff, between a float model and its quantized form."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from onnxchain import QuantizeDynamic, QuantizeStatic, QuantizeWeights, compare, diff, locate
from support import command, noise, parse, save

FEEDS = [{"r0": noise(1, 8, 16, 16, seed=seed)} for seed in range(8)]
ROWS = [{"r0": noise(16, 64, seed=seed)} for seed in range(4)]


def convolutions():
    weights = {f"w{i}": noise(8, 8, 3, 3, seed=i) / 6 for i in range(8)} | {f"b{i}": noise(8, seed=i) for i in range(8)}
    layers = " ".join(
        f"[conv{i}] c{i} = Conv<pads=[1,1,1,1]>(r{i}, w{i}, b{i}) r{i + 1} = Relu(c{i})" for i in range(8)
    )
    return parse(f"g (float[1,8,16,16] r0) => (float[1,8,16,16] y) {{ {layers} y = Identity(r8) }}", **weights)


def dense(outliers=()):
    """Six layers. One huge weight, on an input that is always zero, spoils the rounding of the others in its layer."""
    weights = {f"w{i}": noise(64, 64, seed=i) / 8 for i in range(6)}
    for layer, size in outliers:
        weights[f"w{layer - 1}"][:, ::16] = 0
        weights[f"w{layer}"][::16] = size
    layers = " ".join(f"[fc{i}] c{i} = MatMul(r{i}, w{i}) r{i + 1} = Tanh(c{i})" for i in range(6))
    return parse(f"g (float[16,64] r0) => (float[16,64] r6) {{ {layers} }}", **weights)


def by_onnxruntime(model, folder):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter(FEEDS)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        save(model, folder / "a.onnx"), folder / "b.onnx", Reader(), activation_type=quantization.QuantType.QUInt8
    )
    return onnx.load(folder / "b.onnx")


def scale_of(model, node, position, factor):
    """Multiply the scale with which an input of a node is dequantized."""
    source = next(n for n in model.graph.node if n.name == node).input[position]
    name = next(n for n in model.graph.node if source in n.output).input[1]
    scale = next(t for t in model.graph.initializer if t.name == name)
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(factor), name))
    return source


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("layer", [0, 3, 6])
def test_a_wrong_weight_scale_is_told_from_rounding(ours, layer, tmp_path):
    model = convolutions()
    quantized = QuantizeStatic(model, FEEDS)() if ours else by_onnxruntime(model, tmp_path)
    scale_of(quantized, f"conv{layer}", 1, 4)
    culprit = locate(model, quantized, inputs=FEEDS).culprit
    assert (culprit.node, culprit.kind) == (f"conv{layer}", "node")
    assert "far more than rounding" in culprit.reason
    assert ours or f"the weight 'w{layer}' dequantizes to 4 times" in culprit.differences[0]


def test_a_scale_that_clips_an_activation(tmp_path):
    quantized = by_onnxruntime(model := convolutions(), tmp_path)
    tensor = scale_of(quantized, "conv5", 0, 0.05)
    culprit = locate(model, quantized, inputs=FEEDS).culprit
    assert (culprit.op_type, culprit.tensor) == ("DequantizeLinear", tensor)


def test_plain_rounding_is_drift():
    result = locate(model := dense(), QuantizeWeights(model), inputs=ROWS, tolerance=1e-3)
    assert result.culprit.kind == "drift"


@pytest.mark.parametrize("step", [QuantizeDynamic, lambda model, **keep: QuantizeStatic(model, ROWS, **keep)])
def test_the_ranking_names_the_layers_to_keep(step):
    model = dense(outliers=[(4, 40), (2, 15)])
    result = locate(model, step(model), inputs=ROWS, tolerance={"mean_cosine": 0.1}, rank=3)
    assert result
    first, second, third = result.ranking
    assert first.metric == "mean_cosine"
    assert first.value <= second.value <= third.value < 1
    kept = compare(
        model, step(model, keep_nodes=[first.node, second.node]), inputs=ROWS, tolerance={"mean_cosine": 0.1}
    )
    assert kept.outputs["r6"].rel_l2 < result.outputs["r6"].rel_l2
    if step is QuantizeDynamic:
        assert (first.node, second.node) == ("fc4", "fc2")


def test_rank_on_the_command_line(tmp_path):
    model = dense(outliers=[(4, 40)])
    paths = save(model, tmp_path / "a.onnx"), save(QuantizeDynamic(model)(), tmp_path / "b.onnx")
    result = command("locate", *paths, "--rank", 1, "--json", tmp_path / "r.json")
    assert 'keep_nodes: ["fc4"]' in result.stdout
    assert json.loads((tmp_path / "r.json").read_text())["checks"][0]["ranking"][0]["share"] > 0.5


def test_diff_summarizes_quantization_and_keeps_other_changes(tmp_path):
    quantized = by_onnxruntime(model := convolutions(), tmp_path)
    next(n for n in quantized.graph.node if n.name == "conv2").attribute[0].ints[:] = [0, 0, 2, 2]
    lines = [change.detail for change in diff(model, quantized, summary=True)]
    assert "Conv with int8 weights and a scale for each tensor: 8" in lines
    assert any("'pads' of Conv node 'conv2'" in line for line in lines)
    assert len(lines) < 8 < 40 < len(diff(model, quantized))
    assert "B is quantized" in command("diff", tmp_path / "a.onnx", tmp_path / "b.onnx").stdout
    lines = [c.detail for c in diff(dense(), QuantizeWeights(dense(), block_size=32, keep_nodes=["fc1"]), summary=True)]
    assert "MatMul with 4-bit weights in blocks of 32, as MatMulNBits: 5" in lines
    assert "layers with weights in floats: 1, which are 'fc1'" in lines
