"""`Fuse` on decoders: GroupQueryAttention, with what it refuses."""

from collections import Counter

import numpy as np
import pytest
from onnx import helper

import onnxchain as oc
import small_models
from support import infer, ops, with_weight


def prompt(model, mask, positions=None):
    mask = np.int64(mask)
    feed = {"input_ids": np.arange(mask.size).reshape(mask.shape) + 3, "attention_mask": mask}
    feed["position_ids"] = np.broadcast_to(np.arange(mask.shape[1]) if positions is None else positions, mask.shape)
    width = model.graph.input[-1].type.tensor_type.shape.dim[3].dim_value
    empty = np.zeros((len(mask), 2, 0, width), np.float32)
    return feed | {port.name: empty for port in model.graph.input if port.name.startswith("past")}


def attention_of(model):
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    return node, {each.name: helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize("window", [None, 5, 40])
def test_the_cache_and_the_rotation_move_into_the_attention(window):
    model = small_models.llama(window=window)
    fused = oc.fuse(model, "onnxruntime", max_length=128)
    counts, (node, attributes) = Counter(ops(fused)), attention_of(fused)
    assert (counts["GroupQueryAttention"], counts["SkipSimplifiedLayerNormalization"], counts["MatMul"]) == (2, 4, 11)
    assert (node.input[1], attributes["do_rotary"], attributes.get("local_window_size")) == ("", 1, window)
    result = oc.compare(model, fused)
    assert result, result.reason
    assert max(feed["input_ids"][1] for feed in result.feeds) > 100


@pytest.mark.parametrize(
    ("mask", "positions"),
    [([[0, 1, 1]], None), ([[1, 0, 1]], None), ([[1, 1, 1]], [1, 2, 3]), ([[1, 1, 1]], [0, 1, 0]), ([[1] * 17], None)],
)
def test_a_feed_that_the_op_would_misread_fails(mask, positions):
    fused = oc.fuse(small_models.llama(1), "onnxruntime", max_length=16)
    with pytest.raises(Exception, match="no left padding, no skipped positions and at most 16 tokens"):
        infer(fused, **prompt(fused, mask, positions))


def test_right_padding_gives_the_same_scores_for_the_real_tokens():
    model, mask = small_models.llama(1), np.array([[1, 1, 1, 1], [1, 1, 0, 0]], bool)
    got, wanted = (infer(each, **prompt(model, mask))["logits"] for each in (oc.fuse(model, "onnxruntime"), model))
    np.testing.assert_allclose(got[mask], wanted[mask], atol=1e-4)


@pytest.mark.parametrize("options", [{"target": "onnxruntime", "left_padding": True}, {"target": "webgpu"}])
def test_left_padding_can_be_kept(options):
    model = small_models.llama(1)
    feed, fused = prompt(model, [[0, 1, 1]]), oc.fuse(model, **options)
    np.testing.assert_allclose(infer(fused, **feed)["logits"][:, 1:], infer(model, **feed)["logits"][:, 1:], atol=1e-4)


def with_op(model, output, op, *inputs):
    node = next(node for node in model.graph.node if output in node.output)
    node.op_type, node.input[:] = op, inputs or node.input
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: with_op(model, "before", "GreaterOrEqual"),
        lambda model: with_op(model, "before", "Less"),
        lambda model: with_op(model, "shown", "Or"),
        lambda model: with_op(model, "shown", "And", "seen", "seen"),
        lambda model: with_weight(model, "low", np.float32(-3)),
    ],
    ids=["backwards", "without itself", "sees ahead", "ignores padding", "soft"],
)
def test_another_mask_stays_outside(change):
    model = change(small_models.llama(1))
    fused = oc.fuse(model, "onnxruntime")
    assert "GroupQueryAttention" not in ops(fused)
    feed = prompt(model, [[1, 1, 0, 1]])
    np.testing.assert_allclose(infer(fused, **feed)["logits"][:, 1], infer(model, **feed)["logits"][:, 1], atol=1e-4)


def test_angles_that_change_with_the_length_stay_outside():
    model = small_models.llama(1)
    place = next(number for number, node in enumerate(model.graph.node) if "phase" in node.output)
    model.graph.node[place].input[0] = "scaled"
    model.graph.node.insert(place, helper.make_node("Div", ["column", "length"], ["scaled"]))
    model.graph.node.insert(place, helper.make_node("Cast", ["total"], ["length"], to=1))
    result = oc.compare(model, oc.fuse(model, "onnxruntime"))
    assert result, result.reason


@pytest.mark.parametrize("step", [oc.convert_to_fp16, oc.quantize_weights, oc.quantize_dynamic, oc.simplify])
def test_later_steps_take_a_fused_decoder(step):
    model = small_models.llama(1)
    result = oc.compare(model, step(oc.fuse(model, "onnxruntime", max_length=64)))
    assert result, result.reason
