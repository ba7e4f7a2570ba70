"""What a TensorRT runner has to get right, on doubles and on a GPU alike."""

import numpy as np

from support import assert_same_value, infer, noise, parse

SCALE = parse("g (float[N, 3] x) => (float[N, 3] y, float[N, 3] x) { y = Mul(x, k) }", k=np.float32(2))
NONZERO = parse("g (float[N] x) => (int64[1, data] y) { y = NonZero(x) }")
RESHAPE = parse("g (float[6] x, int64[2] to) => (float[A, B] y, int64[2] s) { y = Reshape(x, to) s = Shape(y) }")
NARROW = parse("g (float[N] x) => (bfloat16[N] y) { y = Cast<to=16>(x) }")
CASES = {
    "growing and empty": (SCALE, {"x": [(0, 3), (2, 3), (8, 3)]}, [{"x": noise(n, 3)} for n in (2, 8, 0, 1)]),
    "strided": (SCALE, {"x": [(2, 3)] * 3}, [{"x": noise(3, 2).T}]),
    "bfloat16": (NARROW, {"x": [(3,)] * 3}, [{"x": noise(3)}]),
    "shape input": (
        RESHAPE,
        {"to": [(2, 2), (2, 3), (3, 3)]},
        [{"x": noise(6), "to": np.array(to)} for to in ([3, 2], [2, 3])],
    ),
    "data-dependent": (
        NONZERO,
        {"x": [(1,), (3,), (8,)]},
        [{"x": np.float32(v)} for v in ([0, 1, 2], [0, 0], [1] * 8)],
    ),
}


def assert_runs(runner, model, feeds):
    with runner:
        results = [runner.infer(feed) for feed in feeds]
    for feed, outputs in zip(feeds, results, strict=True):
        wanted = infer(model, **feed)
        assert set(outputs) == set(wanted)
        for name, value in wanted.items():
            assert_same_value(outputs[name], value)
