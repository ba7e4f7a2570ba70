"""An encoder, a CNN and a decoder with random weights, spelt as exporters spell them."""

import numpy as np

from onnxchain import rename_tensors
from support import noise, parse

WIDTH, HEADS, VOCABULARY = 128, 4, 256
_HEAD = WIDTH // HEADS


def _weights(**shapes):
    """Matrices that keep the size of their input, and vectors near 1."""
    drawn = ((name, noise(*shape, seed=seed)) for seed, (name, shape) in enumerate(shapes.items()))
    fan_in = {2: lambda value: len(value), 4: lambda value: value[0].size}
    return {n: v / np.float32(fan_in[v.ndim](v) ** 0.5) if v.ndim > 1 else 1 + v / 10 for n, v in drawn}


def _numbers(**values):
    return {name: np.float32(value) if isinstance(value, float) else np.int64(value) for name, value in values.items()}


def _layers(text, shapes, count):
    """Repeat a layer, in which `#` is its number and `@` that of the next."""
    body = " ".join(text.replace("#", str(n)).replace("@", str(n + 1)) for n in range(count))
    return body, {f"{name}{n}": shape for n in range(count) for name, shape in shapes.items()}


def encoder(layers=2):
    heads = "{0}a# = MatMul(h#, w{0}#) {0}b# = Reshape({0}a#, split) {0}# = Transpose<perm = [0, 2, {1}]>({0}b#)"
    layer = f"""{heads.format("q", "1, 3")} {heads.format("k", "3, 1")} {heads.format("v", "1, 3")}
        s# = MatMul(q#, k#) t# = Mul(s#, scale) m# = Add(t#, mask) p# = Softmax(m#) c# = MatMul(p#, v#)
        d# = Transpose<perm = [0, 2, 1, 3]>(c#) e# = Reshape(d#, join) o# = MatMul(e#, wo#) r# = Add(o#, h#)
        n# = LayerNormalization(r#, gain#) u# = MatMul(n#, up#) x# = Div(u#, root) y# = Erf(x#) z# = Add(y#, one)
        f# = Mul(u#, z#) g# = Mul(f#, half) i# = MatMul(g#, down#) j# = Add(i#, n#)
        h@ = LayerNormalization(j#, gain#)"""
    shapes = dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH))
    body, shapes = _layers(layer, shapes | {"up": (WIDTH, 256), "down": (256, WIDTH), "gain": (WIDTH,)}, layers)
    return parse(
        f"""g (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, {WIDTH}] h{layers}) {{
        h0 = Gather(table, input_ids) wide = Unsqueeze(attention_mask, axes) real = Cast<to = 1>(wide)
        hidden = Sub(one, real) mask = Mul(hidden, low) {body} }}""",
        17,
        table=noise(VOCABULARY, WIDTH),
        **_weights(**shapes),
        **_numbers(one=1.0, half=0.5, root=2**0.5, low=-1e4, scale=_HEAD**-0.5, axes=[1, 2]),
        **_numbers(split=[0, 0, HEADS, _HEAD], join=[0, 0, WIDTH]),
    )


def cnn(blocks=2):
    block = """a# = Conv<pads = [1, 1, 1, 1]>(h#, first#, bias#) b# = Relu(a#)
        c# = Conv<pads = [1, 1, 1, 1]>(b#, second#) d# = Add(c#, h#) h@ = Relu(d#)"""
    body, shapes = _layers(block, {"first": (32, 32, 3, 3), "second": (32, 32, 3, 3), "bias": (32,)}, blocks)
    return parse(
        f"""g (float[1, 3, 32, 32] image) => (float[1, 64] features) {{
        s = Conv<strides = [2, 2]>(image, stem) h0 = Relu(s) {body}
        p = GlobalAveragePool(h{blocks}) f = Flatten(p) features = Gemm(f, head, offset) }}""",
        17,
        **_weights(stem=(32, 3, 3, 3), head=(32, 64), offset=(64,), **shapes),
    )


def llama(layers=2, window=None):
    """RMS norms, a rotary embedding, and two heads of keys for four of queries."""
    norm = """{1}a = Pow({0}, two) {1}b = ReduceMean<axes = [-1]>({1}a) {1}c = Add({1}b, tiny) {1}d = Sqrt({1}c)
        {1}e = Div(one, {1}d) {1}f = Mul({0}, {1}e) {1} = Mul({2}, {1}f)"""
    heads = "{0}a# = MatMul(n#, w{0}#) {0}b# = Reshape({0}a#, split) {0}# = Transpose<perm = [0, 2, 1, 3]>({0}b#)"
    rotate = """{0}l# = Slice({0}#, start, middle, last) {0}h# = Slice({0}#, middle, end, last) {0}n# = Neg({0}h#)
        {0}t# = Concat<axis = -1>({0}n#, {0}l#) {0}c# = Mul({0}#, cos) {0}s# = Mul({0}t#, sin)
        {0}r# = Add({0}c#, {0}s#)"""
    repeat = """{1}# = Concat<axis = 2>(past_{1}#, {0}) {1}u# = Unsqueeze({1}#, third) {1}e# = Expand({1}u#, twice)
        {1}s# = Reshape({1}e#, grouped)"""
    layer = f"""{norm.format("h#", "n#", "gain#")} {" ".join(map(heads.format, "qkv"))}
        {rotate.format("q")} {rotate.format("k")} {repeat.format("kr#", "key")} {repeat.format("v#", "value")}
        turned# = Transpose<perm = [0, 1, 3, 2]>(keys#) s# = MatMul(qr#, turned#) t# = Mul(s#, scale)
        m# = Add(t#, mask) p# = Softmax(m#) c# = MatMul(p#, values#) d# = Transpose<perm = [0, 2, 1, 3]>(c#)
        e# = Reshape(d#, join) o# = MatMul(e#, wo#) r# = Add(h#, o#) {norm.format("r#", "z#", "gain#")}
        g# = MatMul(z#, gate#) i# = Sigmoid(g#) j# = Mul(g#, i#) u# = MatMul(z#, up#) f# = Mul(j#, u#)
        l# = MatMul(f#, down#) h@ = Add(r#, l#)"""
    shapes = {"wq": (WIDTH, WIDTH), "wk": (WIDTH, WIDTH // 2), "wv": (WIDTH, WIDTH // 2), "wo": (WIDTH, WIDTH)}
    shapes |= {"gate": (WIDTH, 256), "up": (WIDTH, 256), "down": (256, WIDTH), "gain": (WIDTH,)}
    body, shapes = _layers(layer, shapes, layers)
    slots = [f"{kind}{n}" for n in range(layers) for kind in ("key", "value")]
    near = "far = Sub(at, window) near = Greater(places, far) seen = And(before, near)" if window else ""
    model = parse(
        f"""g (int64[batch, new] input_ids, int64[batch, total] attention_mask, int64[batch, new] position_ids,
            {", ".join(f"float[batch, 2, past, {_HEAD}] past_{slot}" for slot in slots)})
        => (float[batch, new, {VOCABULARY}] logits,
            {", ".join(f"float[batch, 2, total, {_HEAD}] {slot}" for slot in slots)}) {{
        h0 = Gather(table, input_ids) sizes = Shape(attention_mask) total = Gather(sizes, unit)
        cached = Shape(past_key0) past = Gather(cached, pair) places = Range(none, total, unit)
        rows = Range(past, total, unit) at = Unsqueeze(rows, second) before = LessOrEqual(places, at)
        {near or "seen = Identity(before)"}
        wide = Unsqueeze(attention_mask, axes) real = Cast<to = 9>(wide) shown = And(seen, real)
        mask = Where(shown, zero, low) position = Cast<to = 1>(position_ids) column = Unsqueeze(position, around)
        phase = Mul(column, frequencies) phases = Concat<axis = -1>(phase, phase) cos = Cos(phases) sin = Sin(phases)
        {body} {norm.format(f"h{layers}", "normed", "gain0")} logits = MatMul(normed, head) }}""",
        17,
        table=noise(VOCABULARY, WIDTH),
        frequencies=np.float32(1e4 ** -(np.arange(0, _HEAD, 2) / _HEAD)),
        **_weights(head=(WIDTH, VOCABULARY), **shapes),
        **_numbers(zero=0.0, one=1.0, two=2.0, tiny=1e-5, low=-1e9, scale=_HEAD**-0.5, none=0, unit=1, pair=2),
        **_numbers(split=[0, 0, -1, _HEAD], join=[0, 0, WIDTH], grouped=[0, HEADS, -1, _HEAD], twice=[1, 1, 2, 1, 1]),
        **_numbers(start=[0], middle=[_HEAD // 2], end=[_HEAD], last=[-1], second=[1], third=[2]),
        **_numbers(axes=[1, 2], around=[1, 3], **({"window": window} if window else {})),
    )
    names = {slot: f"{slot[-1]}.{slot[:-1]}" for slot in slots}
    names = {f"past_{old}": f"past_key_values.{new}" for old, new in names.items()} | {
        old: f"present.{new}" for old, new in names.items()
    }
    return rename_tensors(model, names)


def feeds(name, count=8):
    """Feeds for one of the models, which are enough to calibrate on."""
    random = np.random.default_rng(0)
    if name == "cnn":
        return [{"image": noise(1, 3, 32, 32, seed=seed)} for seed in range(count)]
    tokens = random.integers(VOCABULARY, size=(count, 1, 40))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in tokens]
