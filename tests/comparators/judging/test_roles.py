"""What an output means decides how it is judged."""

import json

import numpy as np
import pytest

import onnxchain as oc
from support import command, first_output, noise, parse, save, twins

CLASSIFIER = "g (float[N, 64] x) => (float[N, 24] @) { z = MatMul(x, w) # }"


def rows(count, size=16):
    return [{"x": noise(size, 64, seed=10 + seed)} for seed in range(count)]


def classifier(name, last="Identity"):
    return parse(CLASSIFIER.replace("#", f"@ = {last}(z)").replace("@", name), w=noise(64, 24) / 4)


@pytest.mark.parametrize(
    ("name", "last", "role"),
    [
        ("y", "Softmax", "probabilities:-1"),
        ("y", "LogSoftmax", "classes:-1"),
        ("probabilities", "Sigmoid", "independent_scores"),
        ("logits", "Identity", "classes:-1"),
        ("y", "Identity", "classes:-1 or values"),
        ("y", "LpNormalization", "embeddings"),
    ],
)
def test_the_graph_gives_a_role(name, last, role):
    model = classifier(name, last)
    assert str(oc.compare(model, oc.QuantizeDynamic(model), inputs=rows(8)).roles[name]) == role


def test_the_config_outranks_the_name_and_the_user_outranks_both(tmp_path):
    path = save(classifier("logits"), tmp_path / "onnx" / "model.onnx")
    settings = {"id2label": dict.fromkeys(range(24), ""), "problem_type": "multi_label_classification"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert "independent_scores (config.json says multi_label_classification)" in command("inspect", path).stdout
    result = oc.compare(path, oc.QuantizeDynamic(path), inputs=rows(8), roles={"logits": "embeddings"})
    assert (result.roles["logits"].kind, result.outputs["logits"].top1) == ("embeddings", None)


@pytest.mark.parametrize(
    ("role", "message"),
    [("y=clases", "Did you mean 'classes'"), ("y=classes:3", "its shape is"), ("z=classes", "neither an input nor")],
)
def test_a_wrong_role_is_refused(role, message, tmp_path):
    path = save(classifier("y"), tmp_path / "m.onnx")
    result = command("compare", path, path, "--role", role)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_the_classes_of_a_volume_are_its_channels():
    text = "g (float[N,64] x) => (float[N,3,2,4,4] logits) { a = MatMul(x, w)  r = Reshape(a, s)  logits = @ }"
    bias = np.float32([50, 0, 0]).reshape(3, 1, 1, 1)
    right, wrong = twins(text, "Identity(r)", "Add(r, b)", w=noise(64, 96), s=[-1, 3, 2, 4, 4], b=bias)
    assert oc.compare(right, oc.quantize_dynamic(right), inputs=rows(8))
    assert not oc.compare(right, oc.quantize_dynamic(wrong), inputs=rows(8))


def test_top1_does_not_fit_sorted_scores():
    text = """g (float[N,8] x) => (float[N,3] top_scores, int64[N,3] top_ids) {
      z = MatMul(x, w)  p = Softmax(z)  top_scores, top_ids = TopK(p, k)
    }"""
    w = noise(8, 10)
    model, wrong = parse(text, w=w, k=[3]), parse(text, w=np.roll(w, 1, axis=1), k=[3])
    feeds = [{"x": noise(8, 8, seed=seed)} for seed in range(4)]
    with pytest.raises(oc.InputError, match="top1 needs"):
        oc.compare(model, wrong, inputs=feeds, tolerance={"top1": 0.99})


def test_top1_of_a_map_is_by_pixel():
    text = "g (float[1,3,24,32] x) => (float[1,4,24,32] out) { out = Conv(x, w, b) }"
    model, wrong = (parse(text, w=noise(4, 3, 1, 1), b=np.float32([0, 0, 0, bias])) for bias in (0, 9))
    feeds = [{"x": noise(1, 3, 24, 32, seed=seed)} for seed in range(4)]
    assert (first_output(model, **feeds[0]).argmax(1) == first_output(wrong, **feeds[0]).argmax(1)).mean() < 0.5
    assert not oc.compare(model, wrong, inputs=feeds, tolerance={"top1": 0.99, "kl": 0.01})


def test_a_search_names_the_outputs_that_it_does_not_judge(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 10] logits, float[N, 4] boxes)
        { logits = MatMul(x, w) boxes = MatMul(x, v) }"""
    path = save(parse(text, w=noise(64, 10) / 10, v=noise(64, 4)), tmp_path / "m.onnx")
    for number, feed in enumerate(rows(8)):
        np.savez(tmp_path / f"{number}.npz", **feed)
    step = "AutoQuantize: {tolerance: {kl: 0.035}, goal: size}"
    result = command("apply", path, tmp_path / "small.onnx", step, "--inputs", tmp_path)
    assert "did not judge 'boxes'" in result.output


def test_roles_reach_goldens_and_reproducers(tmp_path):
    model, roles = classifier("y"), {"y": "embeddings"}
    oc.compare_golden(tmp_path / "golden", model, update=True, inputs=rows(4))
    result = oc.compare_golden(tmp_path / "golden", oc.QuantizeDynamic(model), roles=roles)
    assert (result.verdict, result.roles["y"].kind) == ("pass", "embeddings")
    oc.reduce(model, classifier("y", "Relu"), tmp_path / "small", roles=roles)
    assert command("run", tmp_path / "small" / "config.yaml").exit_code == 1
