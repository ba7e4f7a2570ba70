"""Random attentions and stacks of layers. They hold what `Fuse` and the quantizers look for, and near misses of it."""

import random

import numpy as np

import onnxchain as oc
from differential.builder import session
from differential.judge import difference
from support import noise, parse


def attention(rng):
    """Return a model and its feeds. Sizes of 1 may be declared, or show only at run time."""
    heads, width, wide = rng.choice([1, 2, 4]), rng.choice([4, 8]), rng.choice([None, None, 12])
    key_heads, key_batch = rng.choice([heads, heads, 1]), rng.choice(["B", "B", "M", 1])
    shapes = {"q": ["B", heads, "S", width], "k": [key_batch, key_heads, "T", width]}
    shapes["v"] = [key_batch, key_heads, "T", wide or width]
    if rng.random() < 0.25:
        shapes = {name: [shape[0], *shape[2:]] for name, shape in shapes.items()}
    rank = len(shapes["q"])
    lines = [f"t = Transpose<perm = {[*range(rank - 2), rank - 1, rank - 2]}>(k)", "s0 = MatMul(q, t)"]
    kinds = rng.choices(["scale", "add", "fill", "soft fill", "tanh"], [3, 4, 4, 0.5, 0.5], k=rng.randint(0, 3))
    for n, kind in enumerate(kinds):
        mask = [rng.choice(["B", "B", "L", 1]), *[rng.choice([1, heads])] * (rank - 3), rng.choice(["S", "R", 1]), "T"]
        if kind == "add" or "fill" in kind:
            shapes[f"{'bias' if kind == 'add' else 'keep'}{n}"] = mask[rng.choice([0, 0, 0, rank - 2]) :]
        fill = "slightly" if kind == "soft fill" else rng.choice(["low", "lowest", "infinite"])
        ops = {"scale": f"Mul(s{n}, half)", "add": f"Add(s{n}, bias{n})", "tanh": f"Tanh(s{n})"}
        lines.append(f"s{n + 1} = " + ops.get(kind, f"Where(keep{n}, s{n}, {fill})"))
    lines.append(f"p = Softmax<axis = {rng.choice([-1] * 9 + [-2])}>(s{len(kinds)})")
    lines.append(rng.choice(["y = MatMul(p, v)", "n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"]))
    inputs = ", ".join(f"{'bool' if 'keep' in n else 'float'}[{', '.join(map(str, s))}] {n}" for n, s in shapes.items())
    numbers = {"half": 0.5, "zero": 0, "slightly": -3, "low": -1e12, "lowest": np.finfo("f").min, "infinite": -np.inf}
    text = f"g ({inputs}) => (float[{', '.join('?' * rank)}] y) {{ {' '.join(lines)} }}"
    feeds = []
    for sizes in (3, 3, 3, 5, 5, 4), (2, 1, 1, 3, 1, 3), (1, 2, 2, 1, 1, 2):
        real = {n: [dict(zip("BMLSRT", sizes, strict=True)).get(size, size) for size in s] for n, s in shapes.items()}
        values = {name: noise(*shape, seed=rng.getrandbits(32)) for name, shape in real.items()}
        feeds.append({name: value > 0.3 if "keep" in name else value for name, value in values.items()})
    return parse(text, 18, **{name: np.float32(number) for name, number in numbers.items()}), feeds


def fusion_fault(seed):
    """Return whether an attention has fused, and what is wrong with the result. NaN may become anything."""
    model, feeds = attention(rng := random.Random(seed))
    fused = oc.fuse(model, rng.choice(["onnx", "onnxruntime"]))
    is_fused = any("Attention" in node.op_type for node in fused.graph.node)
    for feed in feeds:
        (wanted,) = session(model).run(None, feed)
        try:
            (got,) = session(fused).run(None, feed)
        except Exception as error:
            return is_fused, f"does not run: {error}"
        got = np.where(np.isnan(wanted), wanted, got) if got.shape == wanted.shape else got
        if found := difference(wanted, got, 1e-4):
            return is_fused, f"differs: y {found}"
    return is_fused, None


def layers(rng):
    """Return a stack of layers with residuals, shared weights and loud channels, and its feeds."""
    is_conv, lines, weights = rng.random() < 0.4, [], {}
    tail = [1, 1] * is_conv
    for n in range(count := rng.randint(1, 4)):
        shared = f"w{rng.randrange(n + 1)}" if rng.random() < 0.2 else f"w{n}"
        weights[f"w{n}"] = noise(32, 32, *tail, seed=rng.getrandbits(32)) / 6
        weights[f"b{n}"] = noise(32, seed=rng.getrandbits(32))
        products = [f"Conv(h{n}, {shared})", f"Conv(h{n}, {shared}, b{n})"]
        if not is_conv:
            bias, flipped = rng.choice([f"b{n}", f"h{n}", f"h{rng.randint(0, n)}"]), rng.randint(0, 1)
            options = f"transB = {flipped}, alpha = {rng.choice([1.0, 1.0, 0.5])}, beta = {rng.choice([1.0, 1.0, 2.0])}"
            products = [f"MatMul(h{n}, {shared})", f"Gemm<{options}>(h{n}, {shared}, {bias})"]
        activation = rng.choice(["Identity(@)", "Relu(@)", "Relu(@)", "Clip(@, zero, six)", "LeakyRelu(@)", "Erf(@)"])
        after = rng.choice(["Identity(@)", f"Add(@, h{n})", f"Add(h{rng.randint(0, n)}, @)", "Add(@, @)"])
        lines += [f"p{n} = {rng.choice(products)}", f"a{n} = {activation.replace('@', f'p{n}')}"]
        lines.append(f"h{n + 1} = {after.replace('@', f'a{n}')}")
    shape = "float[N, 32, 4, 4]" if is_conv else "float[N, 32]"
    outputs = [f"h{count}", *(f"{kind}{n}" for kind in "pa" for n in range(count) if rng.random() < 0.1)]
    text = f"g ({shape} h0) => ({', '.join(f'{shape} {name}' for name in outputs)}) {{ {' '.join(lines)} }}"
    loud = np.float32([rng.choice([1] * 15 + [6]) for _ in range(32)]).reshape(32, *tail)
    feeds = [{"h0": noise(*([4, 32, 4, 4] if is_conv else [64, 32]), seed=seed) * loud} for seed in range(4)]
    return parse(text, 18, zero=np.float32(0), six=np.float32(6), **weights), feeds


def quantization_fault(seed):
    """Return what rounding does not explain in the result of one of the quantizers."""
    model, feeds = layers(rng := random.Random(seed))
    step = rng.choice(
        [
            oc.QuantizeStatic(model, feeds),
            oc.QuantizeStatic(oc.Simplify(model), feeds, target=rng.choice(["onnxruntime", "openvino", "tensorrt"])),
            oc.QuantizeDynamic(model),
            oc.QuantizeWeights(model, bits=8, inputs=rng.choice([None, feeds])),
            oc.QuantizeWeights(model, bits=4, inputs=rng.choice([None, feeds])),
        ]
    )
    roles = {output.name: "values" for output in model.graph.output}
    runner = {"vnni": step.target == "tensorrt"}  # its weights have all 8 bits
    result = oc.compare(model, step, inputs=feeds, roles=roles, candidate_runner=runner)
    unexplained = (each for each in result.outputs.values() if each.verdict != "pass" and not each.is_rounding)
    return next((f"{type(step).__name__}: {each.reason}" for each in unexplained), None)
