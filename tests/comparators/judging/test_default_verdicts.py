"""Right models pass and wrong ones fail, with no options."""

import numpy as np
import pytest

import onnxchain as oc
from support import noise, parse, twins


def verdict(reference, candidate, **options):
    return oc.compare(reference, candidate, **options).verdict


def detector(overlap=0.45, least=0.4):
    return parse(
        """g (float[1, 3, 160, 160] images) => (float[n, 4] boxes, float[n] scores, int64[n] labels) {
        a = Conv<strides = [8, 8]>(images, w, bias) r = Reshape(a, rows) t = Transpose<perm = [0, 2, 1]>(r)
        p = Sigmoid(t) xy, wh, classes = Split<axis = 2>(p, parts) cell = Add(xy, grid) centre = Mul(cell, stride)
        size = Mul(wh, largest) all = Concat<axis = 2>(centre, size) chances = Transpose<perm = [0, 2, 1]>(classes)
        kept = NonMaxSuppression<center_point_box = 1>(all, chances, most, overlap, least)
        places = Gather<axis = 1>(kept, ends) boxes = GatherND(all, places) scores = GatherND(chances, kept)
        labels = Gather<axis = 1>(kept, one) }""",
        opset=17,
        w=noise(9, 3, 8, 8) / 14,
        bias=np.float32([0] * 4 + [-2] * 5),
        rows=[0, 9, 400],
        parts=[2, 2, 5],
        grid=np.float32(np.indices((20, 20)).reshape(2, 400).T),
        stride=np.float32(8),
        largest=np.float32(60),
        most=[100],
        overlap=np.float32([overlap]),
        least=np.float32([least]),
        ends=[0, 2],
        one=np.int64(1),
    )


def test_boxes_do_not_hide_scores():
    text = "g (float[b, 50, 16] x) => (float[b, 50, 6] y) { h = MatMul(x, w) u = Sigmoid(h) y = Mul(u, @) }"
    factors = {"whole": np.float32([640] * 4 + [1, 1]), "lost": np.float32([640] * 4 + [0, 0])}
    right, wrong = twins(text, "whole", "lost", w=noise(16, 6) / 4, **factors)
    assert verdict(right, oc.ConvertToFp16(right)) == "pass"
    assert "column" in oc.compare(right, oc.ConvertToFp16(wrong)).reason


def test_each_output_has_its_own_precision():
    text = "g (float[b, 32] x) => (float[b, 100] y, float[b, 32] z) { y = MatMul(x, w) z = Mul(x, @) }"
    right, wrong = twins(text, "one", "more", w=noise(32, 100), one=np.float32(1), more=np.float32(1.15))
    result = oc.compare(right, oc.QuantizeDynamic(wrong))
    assert [(str(each.tolerance), each.verdict) for each in result.outputs.values()] == [
        ("int8", "pass"),
        ("fp32", "mismatch"),
    ]


def test_a_label_may_flip_on_a_near_tie():
    text = """g (float[1, 3, 64, 64] x) => (int64[1, 64, 64] y)
        { s = Conv<pads = [1, 1, 1, 1]>(x, w) y = ArgMax<axis = 1, keepdims = 0>(s) }"""
    weights = noise(21, 3, 3, 3)
    model, swapped = parse(text, w=weights), parse(text, w=weights[[1, 0, *range(2, 21)]])
    result = oc.compare(model, oc.ConvertToFp16(model))
    assert result
    assert 0 < result.near_ties < 100
    assert verdict(model, oc.ConvertToFp16(swapped)) == "mismatch"


def test_a_precision_too_coarse_for_the_gaps_is_no_near_tie():
    text = "g (float[b, 500, 4] x) => (int64[b, 500] y) { s = Add(x, k) y = ArgMax<axis = 2, keepdims = 0>(s) }"
    model = parse(text, k=np.float32(1000))
    assert verdict(model, oc.ConvertToFp16(model), candidate_runner="reference") == "mismatch"


@pytest.mark.parametrize("change", [{"overlap": 0.1}, {"least": 0.45}])
def test_detections_may_come_in_another_order(change):
    assert verdict(detector(), oc.ConvertToFp16(detector())) == "pass"
    assert verdict(detector(), oc.ConvertToFp16(detector(**change))) == "mismatch"


def test_detections_are_matched_as_sets():
    names = {"boxes": "boxes", "scores": "scores", "labels": "labels"}
    result = oc.compare(detector(), oc.ConvertToFp16(detector()), detections=names)
    assert result
    assert result.outputs["boxes"].matched > 0.98
    assert verdict(detector(), detector(least=0.6), detections=names) == "mismatch"
    assert verdict(detector(), detector(least=0.6), detections=names | {"min_score": 0.6}) == "pass"
    with pytest.raises(oc.InputError, match="Did you mean 'scores'"):
        verdict(detector(), detector(), detections=names | {"scores": "score"})


def test_one_number_may_be_near_zero_by_chance():
    text = "g (float[1, 64] x) => (float[1, 1] y) { y = MatMul(x, w) }"
    models = [parse(text, w=noise(64, 1, seed=seed) / 8) for seed in range(60)]
    assert {verdict(model, oc.ConvertToFp16(model)) for model in models} == {"pass"}
    assert verdict(models[0], oc.ConvertToFp16(parse(text, w=noise(64, 1) / 7.8))) == "mismatch"


@pytest.mark.parametrize(("op", "k"), [("Add", 0.1), ("Mul", 1.02)])
def test_rounding_explains_no_shift_or_scale_of_logits(op, k):
    text = "g (float[b, 32] x) => (float[b, 40] logits) { h = MatMul(x, w) logits = @ }"
    right, changed = twins(text, "Identity(h)", f"{op}(h, k)", w=noise(32, 40), k=np.float32(k))
    assert verdict(right, oc.ConvertToFp16(right)) == "pass"
    assert verdict(right, oc.ConvertToFp16(changed)) == "mismatch"


def test_a_quantized_classifier_is_judged_by_its_classes_on_real_feeds():
    text = "g (float[b, 32] x) => (float[b, 10] logits) { h = MatMul(x, w) logits = Add(h, k) }"
    model, feeds = parse(text, w=noise(32, 10), k=np.float32(100)), {"x": noise(200, 32)}
    assert verdict(model, oc.QuantizeDynamic(model), inputs=feeds) == "pass"
    other = oc.QuantizeDynamic(parse(text, w=noise(32, 10) + noise(32, 10, seed=1), k=np.float32(100)))
    assert "top-1 agreement" in oc.compare(model, other, inputs=feeds, tolerance="int8").reason
    assert "needs real feeds" in oc.compare(model, oc.QuantizeDynamic(model)).warnings[0]
