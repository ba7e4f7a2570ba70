"""Detections are matched as sets, be they boxes and scores or a raw head."""

import json

import numpy as np
import pytest

import onnxchain as oc
from support import command, noise, parse, save

NAMES = {"boxes": "boxes", "scores": "scores", "min_score": 0.3}
SHIFTS = [{"x": np.float32([shift])} for shift in (0, 0.1, 0.2)]


def detector(boxes, scores, extra=None):
    text = """g (float[1] x) => (float[K, 4] boxes, float[K] scores, float[K] extra)
        { boxes = Add(b, x) scores = Identity(s) extra = Identity(e) }"""
    return parse(text, b=np.float32(boxes), s=np.float32(scores), e=np.float32(extra or [1] * len(scores)))


def head(shift=0):
    """A head like YOLO's, with 5 classes and 400 anchors."""
    return parse(
        """g (float[1, 3, 160, 160] images) => (float[1, 9, 400] output0) {
        a = Conv<strides = [8, 8]>(images, w, bias) r = Reshape(a, rows) p = Sigmoid(r)
        xy, wh, classes = Split<axis = 1>(p, parts) cell = Add(xy, grid) centre = Mul(cell, stride)
        size = Mul(wh, largest) output0 = Concat<axis = 1>(centre, size, classes) }""",
        w=noise(9, 3, 8, 8) / np.float32([14] * 4 + [4] * 5).reshape(9, 1, 1, 1),
        bias=np.float32([0] * 4 + [-9] * 5),
        rows=[0, 9, 400],
        parts=[2, 2, 5],
        grid=np.float32(np.indices((20, 20)).reshape(2, 400)) + shift,
        stride=np.float32(8),
        largest=np.float32(30),
    )


def test_a_box_of_low_score_does_not_decide_the_format():
    model, moved = (detector([[at, at, at + 20, at + 20], [10, 10, 9, 20]], [0.9, 0.01]) for at in (500, 540))
    result = oc.compare(model, moved, inputs=SHIFTS, detections=NAMES)
    assert (result.verdict, result.roles["boxes"].form) == ("mismatch", "corners")
    assert oc.compare(model, moved, inputs=SHIFTS, detections=NAMES, roles={"boxes": "boxes:centre"})


def test_a_tolerance_applies_to_the_partners():
    model, moved = detector([[100, 100, 200, 200]], [0.9]), detector([[115, 115, 215, 215]], [0.63])
    assert oc.compare(model, moved, inputs=SHIFTS, detections=NAMES)
    assert not oc.compare(model, moved, inputs=SHIFTS, detections=NAMES, tolerance=1e-6)


def test_further_outputs_follow_their_partners():
    boxes = [[10, 10, 50, 50], [60, 60, 90, 90], [0, 70, 9, 90]]
    model = detector(boxes, [0.9, 0.8, 0.26], [1, 2, 3])
    assert oc.compare(model, detector(boxes[1::-1], [0.8, 0.9], [2, 1]), inputs=SHIFTS, detections=NAMES)
    assert not oc.compare(model, detector(boxes[1::-1], [0.8, 0.9], [1, 2]), inputs=SHIFTS, detections=NAMES)


def test_a_raw_head_is_recognized_and_judged_by_its_boxes():
    feeds = [{"images": noise(1, 3, 160, 160, seed=seed)} for seed in range(3)]
    result = oc.compare(head(), oc.QuantizeStatic(head(), feeds), inputs=feeds)
    assert (result.verdict, str(result.roles["output0"])) == ("pass", "head:yolo")
    assert result.outputs["output0"].matched > 0.85
    assert oc.compare(head(), head(0.05), inputs=feeds, detections={"output": "output0"})
    assert not oc.compare(head(), head(3), inputs=feeds, detections={"output": "output0"})


def test_reports_show_the_worst_images_from_the_cache_too(tmp_path, monkeypatch):
    image = pytest.importorskip("PIL.Image")
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        image.fromarray(np.uint8(noise(160, 160, 3, seed=seed) * 40 + 128)).save(f"a&b{seed}.png")
    check = {"reference": str(save(head(), "a.onnx")), "candidate": str(save(head(3), "b.onnx"))}
    inputs = {"images": {"files": "*.png", "mean": 0.5, "std": 0.15}}
    config = {"inputs": inputs, "checks": [check | {"detections": {"output": "output0"}}]}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    for _ in range(2):
        assert command("run", "c.yaml", "--html", "r.html", "--json", "r.json").exit_code == 1
        page = (tmp_path / "r.html").read_text("utf-8")
        (report,) = json.loads((tmp_path / "r.json").read_text())["checks"]
        assert (page.count("data:image/jpeg;base64"), "a&amp;b" in page) == (3, True)
        assert [each["name"].endswith(".png") for each in report["worst_samples"]] == [True] * 3
