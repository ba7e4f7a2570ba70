"""Faults that only special sizes or values show. Each check is made with no options."""

import numpy as np
import pytest

import onnxchain as oc
from support import ML, noise, parse, twins

BRANCH = """y = If(c) <then_branch = t () => (float[?, ?] r) { r = @(x) },
    else_branch = e () => (float[?, ?] q) { q = Relu(x) }>"""
TREE = """g (float[N, 2] x) => (float[N, 1] y) { s = Mul(x, k) y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1,
    nodes_treeids = [0, 0, 0, 0, 0], nodes_nodeids = [0, 1, 2, 3, 4], nodes_featureids = [0, 0, 1, 0, 0],
    nodes_values = [0.0, 0.0, @, 0.0, 0.0], nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 0, 3, 0, 0], nodes_falsenodeids = [2, 0, 4, 0, 0], target_treeids = [0, 0, 0],
    target_nodeids = [1, 3, 4], target_ids = [0, 0, 0], target_weights = [1.0, 2.0, 3.0]>(s) }"""


def assert_told_apart(right, wrong):
    same = oc.compare(right, right)
    assert (same.verdict, same.warnings) == ("pass", ())
    assert oc.compare(right, wrong).verdict == "mismatch"


def test_the_categories_of_an_encoder():
    text = """g (string[N] colour, float[N] x) => (float[N] y) { v = ai.onnx.ml.LabelEncoder<
        keys_strings = ["red", "green", "blue"], values_floats = [1.0, 2.0, @], default_float = 0.0>(colour)
        y = Add(v, x) }"""
    assert_told_apart(*twins(text, "3.0", "4.0", domains=[ML]))


def test_an_optional_input_is_left_out():
    text = """g (float[N, 4] x, optional(float[N, 4]) p) => (float[N, 4] y) { given = OptionalHasElement(p)
        y = If(given) <then_branch = t () => (float[N, 4] a) { v = OptionalGetElement(p) a = Add(x, v) },
        else_branch = e () => (float[N, 4] b) { b = @(x) }> }"""
    assert_told_apart(*twins(text, "Relu", "Neg"))


def test_the_late_rows_of_a_position_table():
    text = """g (float[b, s, 8] x) => (float[b, s, 8] y)
        { n = Shape<start = 1, end = 2>(x) p = Slice(table, z, n, z) y = Add(x, p) }"""
    table = noise(512, 8)
    assert_told_apart(parse(text, table=table, z=[0]), parse(text, table=np.vstack([table[:-1], table[:1]]), z=[0]))


def test_positions_count_up():
    text = """g (int64[b, s] input_ids, int64[b, s] position_ids) => (float[b, s] y)
        { e = Gather(table, input_ids) p = Cast<to = 1>(position_ids) q = Min(p, @) c = Cos(q) y = Mul(e, c) }"""
    assert_told_apart(*twins(text, "huge", "one", table=noise(3), one=np.float32(1), huge=np.float32(1e9)))


@pytest.mark.parametrize(
    ("condition", "limit"),
    [
        ("k = Shape<start = 1>(x) c = Equal(k, limit)", [1]),
        ("k = Shape<start = 1>(x) c = Greater(k, limit)", [100]),
        ("k = ReduceMax<keepdims = 0>(x) c = Greater(k, limit)", np.float32(10)),
        ("k = ReduceSum<keepdims = 0>(x) c = Less(k, limit)", np.float32(-500)),
    ],
)
def test_both_branches_are_taken(condition, limit):
    text = f"g (float[b, s] x) => (float[b, s] y) {{ {condition} {BRANCH} }}"
    assert_told_apart(*twins(text, "Neg", "Tanh", limit=limit))


def test_a_branch_that_no_feed_takes_is_named():
    never = "m = ReduceMax<keepdims = 0>(x) k = Sin(m) c = Greater(k, two)"
    text = f"g (float[b, s] x) => (float[b, s] y) {{ {never} {BRANCH} }}"
    result = oc.compare(*twins(text, "Neg", "Abs", two=np.float32(2)))
    assert "no feed took the then_branch of the If node 'y'" in result.warnings[0]


def test_both_sides_of_a_comparison_with_a_constant():
    text = "g (float[b, 16] x) => (float[b, 16] y) { c = Greater(x, limit) n = @(x) y = Where(c, n, x) }"
    assert_told_apart(*twins(text, "Neg", "Abs", limit=np.float32(40)))


@pytest.mark.parametrize("scale", [1, -0.01])
def test_both_sides_of_a_trees_threshold(scale):
    assert_told_apart(*twins(TREE, "850.0", "900.0", domains=[ML], k=np.float32(scale)))


def test_the_share_of_leaves_that_real_feeds_reach():
    model = parse(TREE.replace("@", "850.0"), domains=[ML], k=np.float32(1))
    assert "66% of the tree leaves (2 of 3)" in oc.compare(model, model, inputs={"x": noise(20, 2)}).warnings[0]


@pytest.mark.parametrize("name", ["total", "total_sequence_length", "past + 1", "past + new"])
def test_a_mask_as_long_as_past_and_new_together(name):
    model = parse(
        """g (float[batch, new, 4] x, float[batch, past, 4] past, int64[batch, total] mask) => (float[batch, ?, 4] y)
        { keys = Concat<axis = 1>(past, x) m = Cast<to = 1>(mask) u = Unsqueeze(m, axes) y = Mul(keys, u) }""",
        axes=[2],
    )
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = name
    result = oc.compare(model, model)
    assert (result.verdict, result.warnings) == ("pass", ())


@pytest.mark.parametrize(
    ("inputs", "body", "weights"),
    [
        ("float[n] a, float[m] b", "c = Concat<axis = 0>(a, a) y = Add(c, b)", {}),
        ("float[b, 3, h, w] x", "y = SpaceToDepth<blocksize = 14>(x)", {}),
        (
            "float[b, c, t] x",
            "h = Conv<strides = [2], pads = [1, 1]>(x, w) y = Add(h, table)",
            {"w": noise(4, 80, 3), "table": noise(4, 1500)},
        ),
    ],
    ids=["twice as long", "a patch size", "fixed by weights"],
)
def test_sizes_that_are_tied_together(inputs, body, weights):
    model = parse(f"g ({inputs}) => (float y) {{ {body} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = oc.compare(model, model)
    assert (result.verdict, result.warnings) == ("pass", ())


def test_a_slice_of_one_row_broadcasts_and_ties_no_size():
    text = "g (float[b, h] x) => (float[b, h] y) { f = Slice(x, zero, one, one) y = Div(x, f) }"
    assert min(feed["x"].shape[1] for feed in oc.generate_feeds(parse(text, zero=[0], one=[1]))) > 1


def test_the_references_error_at_some_size_is_quoted():
    model = parse("g (float[b, s] x) => (float[b] y) { y = Gather<axis = 1>(x, i) }", i=np.int64(3))
    result = oc.compare(model, model)
    assert result
    assert "the reference fails with every dynamic size at 1" in result.warnings[0]
    assert "out of data bounds" in result.warnings[0]
