import numpy as np
import pytest

import onnxchain as oc
from support import infer, noise, ops, parse

TARGETS = pytest.mark.parametrize(("target", "op"), [("onnx", "Attention"), ("onnxruntime", "MultiHeadAttention")])
HEADS = "{0}1 = MatMul(x, w{0}) {0}2 = Reshape({0}1, heads) {0} = Transpose<perm = [0, 2, 1, 3]>({0}2) "
GROUPED = """{0}3 = Concat<axis = 2>(past, {0}) {0}4 = Unsqueeze({0}3, two) {0}5 = Expand({0}4, twice)
    {0}s = Reshape({0}5, all) """
PLAIN = "ks = Identity(k) vs = Identity(v) "


def attention(scores, weights="p = Softmax(z)", keys=PLAIN, groups=4):
    text = f"""g (float[b, s, 16] x, bool[b, 1, 1, t] mask, float[b, 2, n, 4] past) => (float[b, s, 16] y) {{
        {"".join(map(HEADS.format, "qkv"))} {keys} kt = Transpose<perm = [0, 1, 3, 2]>(ks) a = MatMul(q, kt) {scores}
        {weights} o = MatMul(p, vs) r = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(r, rows) }}"""
    numbers = {"half": 0.5, "zero": 0, "lowest": np.finfo(np.float32).min, "inf": -np.inf, "small": -100}
    shapes = {"heads": [0, 0, -1, 4], "rows": [0, 0, 16], "two": [2], "twice": [1, 1, 2, 1, 1], "all": [0, 4, -1, 4]}
    weights = {"wq": noise(16, 16) / 4, "wk": noise(16, 4 * groups, seed=1) / 4, "wv": noise(16, 4 * groups, seed=2)}
    return parse(text, 17, **{name: np.float32(n) for name, n in numbers.items()}, **shapes, **weights)


def assert_agrees(model, fused, past=0):
    mask = np.ones((3, 1, 1, 5 + past), bool)
    mask[1, ..., 3:] = mask[2] = False  # a padded row, and one without any token
    feed = {"x": noise(3, 5, 16), "mask": mask, "past": noise(3, 2, past, 4)}
    np.testing.assert_allclose(infer(fused, **feed)["y"], infer(model, **feed)["y"], atol=1e-4)


@TARGETS
@pytest.mark.parametrize(
    "parts",
    [
        ["z = Mul(a, half)"],
        ["m = Where(mask, zero, lowest) h = Div(a, half) z = Add(m, h)"],
        ["h = Where(mask, a, lowest) z = Mul(h, half)"],
        ["m = Where(mask, zero, inf) z = Add(a, m)", "u = Softmax(z) nan = IsNaN(u) p = Where(nan, zero, u)"],
    ],
)
def test_attention_in_any_spelling(parts, target, op):
    model = attention(*parts)
    fused = oc.fuse(model, target)
    assert (ops(fused).count(op), "Softmax" in ops(fused)) == (1, False)
    assert_agrees(model, fused)


@TARGETS
def test_grouped_heads_with_a_cache(target, op):
    model = attention("z = Where(mask, a, lowest)", keys=GROUPED.format("k") + GROUPED.format("v"), groups=2)
    fused = oc.fuse(model, target)
    assert op in ops(fused)
    for past in 1, 4:
        assert_agrees(model, fused, past)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (["z = Tanh(a)"], "its scores go through a Tanh"),
        (["z = Where(mask, a, small)"], "not low enough"),
        (["z = Mul(a, half)", "p = Softmax<axis = 2>(z)"], "does not run over the last axis"),
    ],
)
def test_a_near_miss_is_explained(parts, reason, caplog):
    with caplog.at_level("INFO"):
        assert "Softmax" in ops(oc.fuse(attention(*parts)))
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("target", "norm", "gelu"),
    [("onnx", "RMSNormalization", "Gelu"), ("onnxruntime", "SimplifiedLayerNormalization", "FastGelu")],
)
@pytest.mark.parametrize("repeats", [True, False])
def test_rms_norm_rotary_embedding_and_gelu(target, norm, gelu, repeats):
    angles = np.hstack([noise(5, 4), noise(5, 4, seed=not repeats)])
    numbers = {"eps": 1e-5, "three": 3, "small": 0.044715, "root": (2 / np.pi) ** 0.5, "one": 1, "half": 0.5}
    model = parse(
        """g (float[b, 2, 5, 8] x) => (float[b, 2, 5, 8] y) { s = Mul(x, x) m = ReduceMean<axes = [-1]>(s)
        e = Add(m, eps) r = Sqrt(e) d = Div(x, r) n = Mul(w, d)
        lo, hi = Split<axis = -1>(n) neg = Neg(hi) t = Concat<axis = -1>(neg, lo)
        a = Mul(n, cos) c = Mul(t, sin) z = Add(a, c) p = Pow(z, three) q = Mul(p, small) u = Add(z, q) v = Mul(u, root)
        h = Tanh(v) g = Add(h, one) k = Mul(z, half) y = Mul(k, g) }""",
        17,
        w=noise(8),
        cos=np.cos(angles),
        sin=np.sin(angles),
        **{name: np.float32(number) for name, number in numbers.items()},
    )
    fused = oc.check_model(oc.Fuse(model, target))
    assert {norm, gelu} <= set(ops(fused))
    assert ("RotaryEmbedding" in ops(fused)) == repeats
    assert oc.compare(model, fused)


@TARGETS
def test_every_layer_of_minilm_fuses(minilm, target, op):
    fused = oc.fuse(minilm, target)
    assert (ops(fused).count(op), ops(fused).count("Gelu")) == (6, 6)
    assert oc.compare(minilm, fused, inputs=oc.Inputs(count=2))
