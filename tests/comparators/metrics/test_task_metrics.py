import json

import numpy as np
import pytest

import onnxchain as oc
from support import command, noise, parse, save

TEXT = """g (float[b, 16] x) => (float[b, 10] logits, float[b, 10] embedding, int64[b] label)
    { logits = MatMul(x, w) embedding = Tanh(logits) label = ArgMax<axis = 1, keepdims = 0>(logits) }"""
W, V = noise(16, 10), noise(16, 10) + noise(16, 10, seed=1) / 5
RIGHT, ROUGH = parse(TEXT, w=W), parse(TEXT, w=V)
X = noise(96, 16, seed=2)
A, B = (X @ W).astype(float), (X @ V).astype(float)
TRUTH = A.argmax(1)
FEEDS = [{"x": X[part], "y": TRUTH[part]} for part in np.split(np.arange(96), [1, 10, 20, 30, 40, 50])]
SAME = (B.argmax(1) == TRUTH).mean()


def check(tolerance, **options):
    return oc.compare(RIGHT, ROUGH, inputs=oc.Inputs(feeds=FEEDS, labels="y"), tolerance=tolerance, **options)


def kl(a, b):
    p, q = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in (a, b))
    return (np.exp(p) * (p - q)).sum(1).mean()


def cosine(a, b):
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).mean()


@pytest.mark.parametrize(
    ("key", "output", "value", "looser"),
    [
        ("top1", "logits", SAME, 0.99),
        ("kl", "logits", kl(A, B), 1.01),
        ("mean_cosine", "embedding", cosine(np.tanh(A), np.tanh(B)), 0.99),
        ("agree", "label", SAME, 0.99),
        ("psnr", "embedding", 10 * np.log10(np.ptp(np.tanh(A)) ** 2 / np.mean((np.tanh(A) - np.tanh(B)) ** 2)), 0.99),
        ("accuracy_drop", "logits", 1 - SAME, 1.01),
    ],
)
def test_a_figure_holds_over_all_feeds_together(key, output, value, looser):
    result = check({key: value * looser})
    assert result, result.reason
    assert getattr(result.outputs[output], key) == pytest.approx(value, rel=1e-4)
    assert set(result.outputs) | set(result.not_judged) == {"logits", "embedding", "label"}
    assert check({key: value / looser}).outputs[output].verdict == "mismatch"


def test_class_scores_always_show_their_figures_and_what_backs_them():
    logits = check(None).outputs["logits"]
    assert (logits.top1, logits.basis["top1"]) == (SAME, f"{round(SAME * 96)} of 96 rows")


@pytest.mark.parametrize(
    ("tolerance", "message"),
    [
        ({"label": {"kl": 1}}, "kl needs class scores"),
        ({"label": {"rel_l2": 0.1}}, "for labels use agree"),
        ({"logits": {"agree": 0.9}}, "agree needs integers"),
        ({"perplexity_ratio": 1.1}, "fits no output"),
        ({"top_1": 0.9}, "Did you mean 'top1'"),
        ({"top1": 99}, "at most 1"),
    ],
)
def test_a_limit_that_cannot_apply_is_an_error(tolerance, message):
    with pytest.raises(oc.InputError, match=message):
        check(tolerance)


def test_patterns_choose_outputs_tolerances_and_ranges():
    assert list(check({"l*": {"accuracy_drop": 0.5}}, outputs=["l*"]).outputs) == ["logits", "label"]
    assert oc.generate_feeds(RIGHT, oc.Inputs(ranges={"*": (5, 6)}))[0]["x"].min() >= 5
    with pytest.raises(oc.InputError, match="z"):
        check(None, outputs=["z*"])


METRIC = """
from onnxchain import Metric, OutputResult


class LargestGap(Metric):
    def __init__(self, limit):
        self.limit, self.gap = limit, 0.0

    def update(self, observation):
        self.gap = max(self.gap, abs(observation.reference - observation.candidate).max())

    def result(self):
        return OutputResult(verdict="pass" if self.gap <= self.limit else "mismatch", figures={"gap": self.gap})
"""


@pytest.mark.parametrize("options", [[], ["--jobs", 2]])
def test_a_config_takes_all_of_it(tmp_path, options):
    if options:
        pytest.importorskip("distributed")
    save(RIGHT, tmp_path / "a.onnx"), save(ROUGH, tmp_path / "b.onnx")
    (tmp_path / "feeds").mkdir()
    for number, feed in enumerate(FEEDS):
        np.savez(tmp_path / "feeds" / f"{number}.npz", **feed)
    (tmp_path / "gap.py").write_text(METRIC)
    (tmp_path / "p.yaml").write_text("""
        inputs: {files: feeds, labels: y}
        checks:
          - {reference: a.onnx, candidate: b.onnx, tolerance: {top1: 0.5, accuracy_drop: 0.5}, outputs: [logits]}
          - reference: a.onnx
            candidate: b.onnx
            outputs: [logits]
            tolerance: {metrics: [{script: gap.py, name: LargestGap, args: {limit: 0.1}}]}
    """)
    for is_cached in False, True:
        assert command("run", tmp_path / "p.yaml", "--json", tmp_path / "r.json", *options).exit_code == 1
        first, second = json.loads((tmp_path / "r.json").read_text())["checks"]
        assert (first["verdict"], first["cached"], first["outputs"]["logits"]["top1"]) == ("pass", is_cached, SAME)
        assert second["outputs"]["logits"]["figures"]["gap"] == pytest.approx(np.abs(A - B).max(), rel=1e-4)
