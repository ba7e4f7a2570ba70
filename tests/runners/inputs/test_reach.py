"""Generated feeds reach the parts of a model that plain noise would miss."""

import numpy as np
import pytest

import onnxchain as oc
from decoders import causal_decoder
from support import first_output, noise, parse, relative_error, twins, with_weight


def test_positions_differ_by_row():
    reference, candidate = twins(
        """g (int64[batch,seq] input_ids, int64[batch,seq] position_ids, int64[batch,total] attention_mask,
              float[batch,past,8] past_key) => (float[batch,seq,50] logits, float[batch,total,8] present_key) {
          before = Shape<start=1,end=2>(past_key)  after = Shape<start=1>(attention_mask)
          first = Squeeze(before)  last = Squeeze(after)  counted = Range(first, last, step)
          e = Gather(tokens, input_ids)  p = Gather(places, @)  h = Add(e, p)
          present_key = Concat<axis=1>(past_key, h)
          m = Cast<to=1>(attention_mask)  row = Unsqueeze(m, one)  context = MatMul(row, present_key)
          sum = Add(h, context)  logits = MatMul(sum, head)
        }""",
        "position_ids",
        "counted",
        tokens=noise(50, 8),
        places=noise(64, 8, seed=5),
        head=noise(8, 50),
        step=np.int64(1),
        one=[1],
    )
    feed = {"input_ids": np.int64([[0, 0, 7, 8]]), "position_ids": np.int64([[0, 0, 0, 1]])}
    feed |= {"attention_mask": np.int64([[0, 0, 1, 1]]), "past_key": noise(1, 0, 8)}
    assert relative_error(first_output(candidate, **feed)[:, -1], first_output(reference, **feed)[:, -1]) > 0.1
    assert oc.compare(reference, candidate).verdict != "pass"


def test_padding_is_on_the_left_too():
    reference, candidate = twins(
        """g (int64[batch,seq] input_ids, int64[batch,seq] attention_mask) => (float[batch,seq,8] y) {
          size = Shape<start=1>(attention_mask)  count = Squeeze(size)  places = Range(zero, count, step)
          length = ReduceSum(attention_mask, one)  seen = @
          e = Gather(table, input_ids)  t = Transpose<perm=[0,2,1]>(e)  s = MatMul(e, t)
          row = Unsqueeze(seen, one)  u = Where(row, s, low)  p = Softmax(u)  y = MatMul(p, e)
        }""",
        "Cast<to=9>(attention_mask)",
        "Less(places, length)",
        table=noise(50, 8),
        zero=np.int64(0),
        step=np.int64(1),
        one=[1],
        low=np.float32(-1e9),
    )
    feed = {"input_ids": np.int64([[0, 0, 7, 8, 9]]), "attention_mask": np.int64([[0, 0, 1, 1, 1]])}
    assert relative_error(first_output(candidate, **feed)[:, 2:], first_output(reference, **feed)[:, 2:]) > 0.1
    assert oc.compare(reference, candidate).verdict == "mismatch"


def test_a_feed_is_longer_than_a_sliding_window():
    reference, candidate = twins(
        """g (int64[batch,seq] input_ids) => (float[batch,seq,8] y) {
          size = Shape<start=1>(input_ids)  count = Squeeze(size)  places = Range(zero, count, step)
          column = Unsqueeze(places, one)  back = Sub(column, places)  later = Less(back, zero)  @
          e = Gather(table, input_ids)  t = Transpose<perm=[0,2,1]>(e)  s = MatMul(e, t)
          u = Where(hidden, low, s)  p = Softmax(u)  y = MatMul(p, e)
        }""",
        "far = GreaterOrEqual(back, window)  hidden = Or(later, far)",
        "hidden = Identity(later)",
        table=noise(50, 8) / 2,
        zero=np.int64(0),
        step=np.int64(1),
        window=np.int64(256),
        one=[1],
        low=np.float32(-1e9),
    )
    ids = np.random.default_rng(0).integers(0, 50, (1, 400))
    assert relative_error(first_output(candidate, input_ids=ids), first_output(reference, input_ids=ids)) > 0.01
    assert oc.compare(reference, candidate).verdict == "mismatch"
    wide = with_weight(reference, "window", np.int64(500_000))
    assert "what changes at 500,000 is not checked" in oc.compare(wide, candidate).warnings[0]


def test_a_row_is_fully_masked():
    reference, candidate = twins(
        """g (float[2,4,16,8] q, float[2,4,8,16] k, float[2,4,16,8] v, bool[2,1,16,16] attn_mask)
          => (float[2,4,16,8] y) {
          s = MatMul(q, k)  u = Where(attn_mask, s, low)  p = Softmax(u)  @  y = MatMul(w, v)
        }""",
        "bad = IsNaN(p)  w = Where(bad, zero, p)",
        "w = Identity(p)",
        zero=np.float32(0),
        low=np.float32(-np.inf),
    )
    assert oc.compare(reference, candidate).verdict != "pass"


def test_several_tokens_follow_a_filled_cache():
    wrong = causal_decoder(
        causal="""own = Shape(input_ids)  n = Gather(own, one)  steps = Range(none, n, one)
        at = Unsqueeze(steps, axes1)  before = LessOrEqual(places, at)  single = Equal(n, one)
        causal = Or(before, single)"""
    )
    feed = {
        "input_ids": np.int64([[1, 2, 3]]),
        "attention_mask": np.ones((1, 8), np.int64),
        "position_ids": np.int64([[5, 6, 7]]),
        "past_key": noise(1, 1, 5, 32, seed=1),
        "past_value": noise(1, 1, 5, 32, seed=2),
    }
    assert relative_error(first_output(causal_decoder(), **feed), first_output(wrong, **feed)) > 0.1
    assert not oc.compare(causal_decoder(), wrong)


def test_each_side_of_a_switch_gets_sizes_that_it_takes():
    model, wrong = twins(
        """g (float[?,?] x, float[?,1] state, int64 sr) => (float[?,?] y) {
          wide = Equal(sr, rate)
          y = If(wide) <
            then_branch = a () => (float[?,?] u) { p = Pad<mode="reflect">(x, more)  s = Add(p, state)  u = @(s) },
            else_branch = b () => (float[?,?] v) { q = Pad<mode="reflect">(x, pads)  t = Add(q, state)  v = Tanh(t) }
          >
        }""",
        "Tanh",
        "Neg",
        rate=np.int64(16000),
        pads=[0, 0, 0, 64],
        more=[0, 0, 0, 200],
    )
    assert not oc.compare(model, wrong)


def test_an_image_fits_every_pooling_window():
    pytest.importorskip("openvino")
    model = parse(
        """g (float[N,3,H,W] x) => (float[N,4,h,w] y) {
          c = Conv<strides=[16,4]>(x, k)  y = AveragePool<kernel_shape=[3,2], strides=[3,2]>(c)
        }""",
        k=noise(4, 3, 1, 1),
    )
    assert oc.compare(model, model, candidate_runner="openvino")
