"""A small language model with a key/value cache, in the forms that exporters give."""

import numpy as np

from support import noise, parse

VOCABULARY, WIDTH, POSITIONS = 50, 16, 96
_INPUTS = """int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
    float[batch, past, 16] past_key, float[batch, past, 16] past_value"""
_OUTPUTS = "float[batch, new, 50] {0}logits, float[batch, ?, 16] {0}present_key, float[batch, ?, 16] {0}present_value"
_LAYER = """
    #e = Gather(tokens, input_ids) #p = Gather(places, {positions}) #h = Add(#e, #p)
    #k = MatMul(#h, wk) #v = MatMul(#h, wv) #keys = {keys} #values = {values}
    #t = Transpose<perm = [0, 2, 1]>(#keys) #s = MatMul(#h, #t)
    #m = Cast<to = 9>(attention_mask) #u = Unsqueeze(#m, axis) #masked = Where(#u, #s, low)
    #a = Softmax(#masked) #c = MatMul(#a, #values) #r = Add(#h, #c) #logits = MatMul(#r, head)
    #present_key = {stored}(#keys) #present_value = Identity(#values)"""
_CACHED = {"keys": "Concat<axis = 1>(past_key, #k)", "values": "Concat<axis = 1>(past_value, #v)"}


def decoder(*, merged=False, positions="position_ids", stored="Identity", **changed):
    """`positions` may be `clamped`. `stored` is the op that keys go through on their way into the cache."""
    weights = {
        "tokens": noise(VOCABULARY, WIDTH),
        "places": noise(POSITIONS, WIDTH, seed=1),
        "wk": noise(WIDTH, WIDTH, seed=2) / 16,
        "wv": noise(WIDTH, WIDTH, seed=3) / 2,
        "head": noise(WIDTH, VOCABULARY, seed=4) / 2,
    } | changed
    constants = {"axis": [1], "low": np.float32(-1e4), "one": np.int64(1)}
    layer, inputs = _LAYER.format(positions=positions, stored=stored, **_CACHED), _INPUTS
    body = layer.replace("#", "")
    if merged:
        first = _LAYER.format(positions="position_ids", stored=stored, keys="Identity(#k)", values="Identity(#v)")
        inputs += ", bool[1] use_cache_branch"
        body = f"""logits, present_key, present_value = If(use_cache_branch) <
            then_branch = later () => ({_OUTPUTS.format("a_")}) {{ {layer.replace("#", "a_")} }},
            else_branch = first () => ({_OUTPUTS.format("b_")}) {{ {first.replace("#", "b_")} }}>"""
    clamp = "clamped = Min(position_ids, one)" * (positions == "clamped")
    return parse(f"g ({inputs}) => ({_OUTPUTS.format('')}) {{ {clamp} {body} }}", **weights, **constants)


def prompts(count, length=12):
    """Feeds with nothing but the tokens."""
    return [{"input_ids": ids} for ids in np.random.default_rng(0).integers(VOCABULARY, size=(count, 1, length))]


CACHE = "present_key = Identity(keys) present_value = Identity(values)"
CAUSAL = "at = Unsqueeze(position_ids, axes13) causal = LessOrEqual(places, at)"


def causal_decoder(cache=CACHE, causal=CAUSAL):
    """One layer of attention with a causal mask, which is wide enough to be quantized."""
    return parse(
        f"""g (int64[batch, seq] input_ids, int64[batch, total] attention_mask, int64[batch, seq] position_ids,
            float[batch, 1, past, 32] past_key, float[batch, 1, past, 32] past_value)
        => (float[batch, seq, 64] logits, float[batch, 1, total, 32] present_key,
            float[batch, 1, total, 32] present_value) {{
        words = Gather(table, input_ids) where = Gather(positions, position_ids) h = Add(words, where)
        sizes = Shape(attention_mask) total = Gather(sizes, one) places = Range(none, total, one) {causal}
        wide = Unsqueeze(attention_mask, axes12) real = Cast<to = 9>(wide) seen = And(causal, real)
        mask = Where(seen, zero, low) u = Unsqueeze(h, axes1) q = MatMul(u, wq) k = MatMul(u, wk) v = MatMul(u, wv)
        keys = Concat<axis = 2>(past_key, k) values = Concat<axis = 2>(past_value, v) {cache}
        turned = Transpose<perm = [0, 1, 3, 2]>(keys) s = MatMul(q, turned) t = Mul(s, scale) m = Add(t, mask)
        p = Softmax(m) a = MatMul(p, values) flat = Squeeze(a, axes1)
        out = Add(h, flat) logits = MatMul(out, head) }}""",
        table=noise(64, 32),
        positions=noise(256, 32, seed=1),
        head=noise(32, 64, seed=2) / 4,
        **{name: noise(32, 32, seed=3 + i) / 32**0.5 for i, name in enumerate(["wq", "wk", "wv"])},
        none=np.int64(0),
        one=np.int64(1),
        axes1=[1],
        axes12=[1, 2],
        axes13=[1, 3],
        zero=np.float32(0),
        low=np.float32(-1e9),
        scale=np.float32(32**-0.5),
    )
