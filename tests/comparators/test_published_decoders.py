"""Language models and encoder-decoder pairs that a check cannot run, or runs wrongly."""

import json

import numpy as np
import pytest

import onnxchain as oc
from support import noise, parse, twins

WEIGHTS = {"table": noise(50, 16), "head": noise(16, 50, seed=1), "wo": noise(16, 16, seed=2) / 2, "one": [1]}


SELF_ATTENTION = """
  e = Gather(table, IDS)  u = Unsqueeze(e, one)
  "present.0.decoder.key" = Concat<axis=2>("past_key_values.0.decoder.key", u)
  kt = Transpose<perm=[0,1,3,2]>("present.0.decoder.key")  s = MatMul(u, kt)  p = Softmax(s)
  a = MatMul(p, "present.0.decoder.key")
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_inputs(**more):
    pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(["?", "a", "b", "c", "d", "e", "f", "g"])}
    settings = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"])
    settings |= {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    settings["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    with open("tokenizer.json", "w") as file:
        json.dump(settings, file)
    with open("lines.txt", "w") as file:
        file.write("a b c d e\ng f e\nb d f a c e g\n")
    return oc.Inputs(text={"file": "lines.txt", "tokenizer": "tokenizer.json"}, **more)


def grouped_query_decoder(width="kv_cache_dim"):
    """A decoder in the form that onnxruntime-genai's builder writes."""
    return parse(
        f"""g (int64[B,S] input_ids, int64[B,T] attention_mask,
              float[B,2,past,{width}] past_key, float[B,2,past,{width}] past_value)
          => (float[B,S,8] logits, float[B,2,T,{width}] present_key, float[B,2,T,{width}] present_value) {{
          e = Gather(table, input_ids)  n = ReduceSum(attention_mask, one)  l = Sub(n, one)  last = Cast<to=6>(l)
          s = Shape(attention_mask)  t = Gather(s, second)  total = Cast<to=6>(t)
          o, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
            e, e, e, past_key, past_value, last, total)
          logits = MatMul(o, head)
        }}""",
        opset=17,
        domains=["com.microsoft"],
        table=noise(8, 48),
        head=noise(48, 8),
        one=[1],
        second=np.int64(1),
    )


def last_logits_decoder():
    return parse(
        """g (int64[B,S] input_ids, int64[B,T] attention_mask, int64 num_logits_to_keep, float[B,past,4] past_key)
          => (float[B,L,8] logits, float[B,T,4] present_key) {
          e = Gather(table, input_ids)  present_key = Concat<axis=1>(past_key, e)  n = Neg(num_logits_to_keep)
          start = Unsqueeze(n, zero)  h = Slice(e, start, end, one)  logits = MatMul(h, head)
        }""",
        table=noise(8, 4),
        head=noise(4, 8),
        zero=[0],
        one=[1],
        end=[2**62],
    )


def test_decoder_with_conv_state():
    """A decoder with a convolution state of fixed size beside its growing cache can be checked on token ids alone."""
    model = parse(
        """g (int64[batch,seq] input_ids, float[batch,past,8] "past_key_values.0.key", float[batch,3,8] "past_conv.1")
           => (float[batch,seq,50] logits, float[batch,total,8] "present.0.key", float[batch,3,8] "present_conv.1") {
          e = Gather(table, input_ids)  "present.0.key" = Concat<axis=1>("past_key_values.0.key", e)
          joined = Concat<axis=1>("past_conv.1", e)  "present_conv.1" = Slice(joined, start, end, one)
          a = ReduceMean<axes=[1]>("present.0.key")  b = ReduceMean<axes=[1]>("present_conv.1")
          h = Sum(e, a, b)  logits = MatMul(h, head)
        }""",
        table=noise(50, 8),
        head=noise(8, 50, seed=1),
        opset=17,
        start=[-3],
        end=[2**40],
        one=[1],
    )
    assert oc.compare(model, model, inputs=[{"input_ids": np.int64([[4, 9, 2, 7]])}]).verdict == "pass"


def test_empty_encoder_cache():
    """Token ids alone give no silent pass to a decoder whose attention to the encoder's cache is wrong."""
    good, bad = twins(
        """g (int64[B,S] input_ids, float[B,1,P,16] "past_key_values.0.decoder.key",
              float[B,1,E,16] "past_key_values.0.encoder.key", float[B,1,E,16] "past_key_values.0.encoder.value")
          => (float[B,S,50] logits, float[B,1,T,16] "present.0.decoder.key",
              float[B,1,E,16] "present.0.encoder.key", float[B,1,E,16] "present.0.encoder.value") {"""
        + SELF_ATTENTION.replace("IDS", "input_ids")
        + """
          "present.0.encoder.key" = Identity("past_key_values.0.encoder.key")
          "present.0.encoder.value" = Identity("past_key_values.0.encoder.value")
          ck = Transpose<perm=[0,1,3,2]>("past_key_values.0.encoder.key")  cs = MatMul(a, ck)  cp = Softmax(cs)
          ca = MatMul(cp, "past_key_values.0.encoder.value")  cw = MatMul(ca, wo)
          h = @(a, cw)  q = Squeeze(h, one)  logits = MatMul(q, head)
        }""",
        "Add",
        "Sub",
        **WEIGHTS,
    )
    assert oc.compare(good, bad).verdict == "mismatch"
    try:
        result = oc.compare(good, bad, inputs=[{"input_ids": np.array([[1, 2, last]])} for last in range(3)])
    except oc.InputError:  # asking for the encoder's cache is right too
        return
    assert result.verdict != "pass" or result.warnings, f"passed on {result.feeds[0]}"


def test_named_head_size():
    """A decoder may name the head size of its cache where the reference gives the number."""
    fixed, named = twins(
        """g (int64[batch,tokens] input_ids, int64[batch,total_sequence_length] attention_mask,
              float[batch,1,past_sequence_length,@] "past_key_values.0.key",
              float[batch,1,past_sequence_length,@] "past_key_values.0.value")
          => (float[batch,tokens,40] logits,
              float[batch,1,total_sequence_length,@] "present.0.key",
              float[batch,1,total_sequence_length,@] "present.0.value") {
          e = Gather(table, input_ids)  qkv = MatMul(e, wqkv)
          count = ReduceSum<keepdims=0>(attention_mask, one)  last = Sub(count, one)  lengths = Cast<to=6>(last)
          shape = Shape(attention_mask)  width = Gather(shape, axis)  total = Cast<to=6>(width)
          a, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            qkv, , , "past_key_values.0.key", "past_key_values.0.value", lengths, total)
          logits = MatMul(a, wide)
        }""",
        "40",
        "kv_cache_dim",
        opset=17,
        domains=["com.microsoft"],
        table=noise(40, 16),
        wqkv=noise(16, 160) / 4,
        wide=noise(80, 40),
        one=[1],
        axis=np.int64(1),
    )
    assert oc.compare(fixed, fixed).verdict == "pass"
    result = oc.compare(fixed, named)
    assert result.verdict == "pass", result.reason


def test_decoder_input_ids():
    """With an encoder in the graph, generated tokens go to decoder_input_ids, and the source stays."""
    good, bad = twins(
        """g (int64[B,E] input_ids, int64[B,S] decoder_input_ids, float[B,1,P,16] "past_key_values.0.decoder.key")
          => (float[B,S,50] logits, float[B,1,T,16] "present.0.decoder.key") {"""
        + SELF_ATTENTION.replace("IDS", "decoder_input_ids")
        + """
          source = Gather(table, input_ids)  st = Transpose<perm=[0,2,1]>(source)  q = Squeeze(a, one)
          cs = MatMul(q, st)  cp = Softmax(cs)  ca = MatMul(cp, source)  h = @(q, ca)  logits = MatMul(h, head)
        }""",
        "Add",
        "Sub",
        **WEIGHTS,
    )
    seen = []

    class Watch(oc.Metric):
        def update(self, observation):
            seen.append({name: np.array(value) for name, value in observation.feed.items()})

        def result(self):
            return oc.OutputResult(verdict="pass")

    source = np.array([[5, 6, 7, 8, 9]])
    inputs = oc.Inputs(feeds=[{"input_ids": source, "decoder_input_ids": np.array([[0, 3]])}], generate=3)
    assert oc.compare(good, good, inputs=inputs, tolerance={"logits": Watch()}).verdict == "pass"
    assert len(seen) > 1
    assert [feed["input_ids"].tolist() for feed in seen] == [source.tolist()] * len(seen)
    assert seen[-1]["decoder_input_ids"].shape == (1, 1)
    assert oc.compare(good, bad, inputs=inputs).verdict == "mismatch"


def test_cache_with_named_head_width():
    """A decoder whose cache has a named head width runs on text, if `dims` gives that width."""
    model = grouped_query_decoder()
    assert oc.compare(model, model, inputs=text_inputs(dims={"kv_cache_dim": 24}))


def test_positions_after_a_padded_prompt():
    """A decoder that is given its positions agrees with one that counts them from the mask, as generating does."""
    text = """g (int64[B,S] input_ids, int64[B,T] attention_mask, %s float[B,past,4] past_key)
      => (float[B,S,8] logits, float[B,T,4] present_key) {
      %s  e = Gather(table, input_ids)  f = Cast<to=1>(%s)  u = Unsqueeze(f, two)  a = Mul(u, rates)  p = Sin(a)
      h = Add(e, p)  present_key = Concat<axis=1>(past_key, h)  logits = MatMul(h, head)
    }"""
    counting = """n = Shape<start=1, end=2>(past_key)  first = Equal(n, none)  s = Shape<start=1>(input_ids)
      c = Squeeze(s)
      prompt = Range(zero, c, step)  seen = ReduceSum(attention_mask, one)  later = Sub(seen, one)
      places = Where(first, prompt, later)"""
    same = {"table": noise(8, 4), "head": noise(4, 8), "two": [2], "rates": np.float32([1, 0.5, 0.2, 0.1])}
    given = parse(text % ("int64[B,S] position_ids,", "", "position_ids"), **same)
    counted = parse(text % ("", counting, "places"), none=[0], one=[1], zero=np.int64(0), step=np.int64(1), **same)
    assert oc.compare(given, counted, inputs=oc.Inputs(ranges={"attention_mask": (1, 1)}))
    result = oc.compare(given, counted)
    assert result, result.reason


def test_num_logits_to_keep():
    """A decoder with the input num_logits_to_keep agrees with itself, on generated feeds and on text."""
    model = last_logits_decoder()
    assert oc.compare(model, model)
    assert oc.compare(model, model, inputs=text_inputs())


def test_module_with_a_convolution_cache():
    """A transformers model whose cache has a layer without keys can be compared with an export of its logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}
    module = transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**sizes, **heads)).eval()
    model = oc.onnx_from_torch(module, {"input_ids": torch.tensor([[3, 4, 5, 6]]), "use_cache": False})
    assert oc.compare(module, model)
