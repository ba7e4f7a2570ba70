import numpy as np
import pytest

import onnxchain as oc
from support import DEMO, noise, parse


def feeds(inputs, body="y = Constant<value_float = 0.0>()", hints=None, **weights):
    return oc.generate_feeds(parse(f"g ({inputs}) => (float y) {{ {body} }}", **weights), oc.Inputs(**hints or {}))


def test_indices_span_their_table_even_behind_other_ops():
    body = "c = Cast<to = 7>(ids) r = Reshape(c, flat) a = Add(r, two) y = Gather(table, a)"
    for feed in feeds("int32[b, s] ids", body, flat=[-1], two=2, table=noise(50, 4)):
        assert (feed["ids"].dtype, feed["ids"].min(), feed["ids"].max()) == (np.int32, 0, 47)


@pytest.mark.parametrize("name", ["attention_mask", "input_2"])
def test_a_mask_is_ones_with_a_padded_tail(name):
    for feed in feeds(f"int64[b, s] ids, int64[b, s] {name}", "y = Gather(table, ids)", table=noise(50, 4)):
        mask = feed[name]
        assert mask[:, 0].all()
        assert not mask.all()
        assert (np.diff(mask) <= 0).all()


def test_dynamic_dimensions_get_several_sizes_most_above_one():
    made = feeds("float[b, s, t] x, float[b, s] z")
    assert all(feed["x"].shape[:2] == feed["z"].shape and len(set(feed["x"].shape)) == 3 for feed in made)
    for sizes in zip(*(feed["x"].shape for feed in made), strict=True):
        assert len(set(sizes)) == 3
        assert sorted(sizes)[1] > 1


def test_sizes_follow_sums_in_names_and_weights():
    model = parse("g (float[b, t] m, float[b, past] p, float[b, s] x) => (float[b, s] y) { y = Neg(x) }")
    for feed in oc.generate_feeds(oc.SetInputShapes(model, dims={"t": "past + s"})):
        assert feed["m"].shape[1] == feed["p"].shape[1] + feed["x"].shape[1]
    assert {feed["x"].shape[1] for feed in feeds("float[b, c, h, w] x", "y = Conv(x, k)", k=noise(2, 5, 3, 3))} == {5}


def test_lengths_fit_the_data_and_switches_take_turns():
    made = feeds("float[b, s, 2] x, int64[b] lengths, bool flag")
    assert all(feed["lengths"].max() == feed["x"].shape[1] and feed["lengths"].min() > 0 for feed in made)
    assert {bool(feed["flag"]) for feed in made} == {True, False}


def test_hints_are_followed():
    hints = {"dims": {"b": [1, 4], "s": [7, 9]}, "ranges": {"x": (10, 11)}, "shapes": {"z": [5]}}
    made = feeds("float[b, s] x, float[?] z", hints=hints)
    assert [feed["x"].shape for feed in made] == [(1, 7), (1, 9), (4, 7), (4, 9)]
    assert all(feed["x"].min() >= 10 and feed["x"].max() <= 11 and feed["z"].shape == (5,) for feed in made)


def test_the_seed_fixes_the_values():
    first, again, other = (oc.generate_feeds(DEMO, oc.Inputs(seed=seed))[0]["input_ids"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"dims": {"bacth": 1}}, "Did you mean 'batch'"),
        ({"shapes": {"x": [2, 5]}}, r"has the shape \['batch', 4\]"),
        ({"ranges": {"y": (0, 1)}}, "no input 'y'"),
        ({"dims": {"batch": 4_000_000_000}}, "would take 192 GB"),
        ({"feeds": [{"xx": noise(1, 4)}]}, "Did you mean 'x'"),
        ({"feeds": [{"x": np.zeros((1, 4))}]}, "must be float32, not float64"),
        ({"feeds": [{"x": noise(4)}]}, "must have the shape"),
        ({"files": "nothing/*.npz"}, "no feed file matches"),
    ],
)
def test_bad_hints_and_feeds_are_refused(hints, message):
    with pytest.raises(oc.InputError, match=message):
        feeds("float[batch, 4] x", hints=hints)


def test_a_feed_with_pickled_objects_is_refused(tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.array([{}]))
    with pytest.raises(oc.InputError, match="pickled objects"):
        feeds("float[1] x", hints={"files": tmp_path / "feed.npz"})
