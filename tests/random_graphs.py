"""Seeded random models with branches, loops, shared constants and arithmetic on sizes."""

import contextlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support import infer

WIDTH = 24
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
END = 2**63 - 1


class _Builder:
    """Every tensor in `pool` is float[batch, seq, WIDTH], and every one in `matrices` a constant [WIDTH, WIDTH]."""

    def __init__(self, rng, pool, matrices, counter, depth):
        self.rng, self.pool, self.matrices, self.counter, self.depth = rng, list(pool), list(matrices), counter, depth
        self.nodes, self.initializers = [], []

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def name(self):
        self.counter[0] += 1
        return f"t{self.counter[0]}"

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def const(self, value, dtype=np.int64):
        tensor = numpy_helper.from_array(np.asarray(value, dtype), self.name())
        if self.rng.random() < 0.5:
            return self.op("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name

    def floats(self, *shape):
        return self.const(self.rng.standard_normal(shape) / 4, np.float32)

    def matrix(self):
        if not self.matrices or self.rng.random() < 0.3:
            self.matrices.append(self.floats(WIDTH, WIDTH))
        elif self.rng.random() < 0.4:
            self.matrices.append(self.op(self.pick(["Transpose", "Neg", "Tanh"]), self.pick(self.matrices)))
        return self.pick(self.matrices)

    def size(self, axis):
        shape = self.op("Shape", self.pick(self.pool))
        if self.rng.random() < 0.5:
            return self.op("Slice", shape, self.const([axis]), self.const([axis + 1]))
        return self.op("Unsqueeze", self.op("Gather", shape, self.const(axis)), self.const([0]))

    def restore(self, x):
        sizes = [self.size(0), self.size(1), self.size(2)]
        if self.rng.random() < 0.5:
            sizes[self.rng.integers(3)] = self.const([-1])
        return self.op("Reshape", x, self.op("Concat", *sizes, axis=0))

    def elementwise(self, x):
        if self.rng.random() < 0.5:
            return self.op(self.pick(["Tanh", "Relu", "Sigmoid", "Identity", "Neg", "Softmax"]), x)
        other = self.pick([lambda: self.pick(self.pool), lambda: self.floats(WIDTH), self.neutral])()
        return self.op(self.pick(["Add", "Sub", "Mul"]), *self.rng.permutation([x, other]).tolist())

    def neutral(self):
        return self.const(np.full(self.pick([(), (1,), (WIDTH,)]), self.pick([0, 1, 2])), np.float32)

    def linear(self, x):
        product = self.op("MatMul", x, self.matrix())
        return self.op(self.pick(["Add", "Mul"]), product, self.floats(WIDTH))

    def heads(self, x):
        width = self.op("Div", self.size(2), self.const([4]))
        lead = self.pick([(0, 1), (1, 0)])
        split = self.op("Reshape", x, self.op("Concat", *map(self.size, lead), self.const([4]), width, axis=0))
        for _ in range(self.rng.integers(3)):
            split = self.op("Transpose", split, perm=self.rng.permutation(4).tolist())
        return self.restore(self.op("Softmax", split, axis=int(self.rng.integers(4))))

    def flat(self, x):
        rows = self.op("Mul", self.size(0), self.size(1))
        matrix = self.op("Reshape", x, self.op("Concat", rows, self.const([WIDTH]), axis=0))
        return self.restore(self.linear(matrix))

    def cast(self, x):
        return self.op("Cast", self.op("Cast", x, to=self.pick([FLOAT, TensorProto.DOUBLE])), to=FLOAT)

    def squeeze(self, x):
        for _ in range(self.rng.integers(1, 3)):
            x = self.op("Unsqueeze", x, self.const([self.rng.integers(-3, 4)]))
        return self.restore(x)

    def slices(self, x):
        cut, axis = int(self.rng.integers(-3, 4)), int(self.rng.integers(3))
        bounds = ([0], [cut], [axis]), ([cut], [END], [axis])
        parts = [self.op("Slice", x, *map(self.const, each)) for each in bounds]
        whole = self.op("Concat", *self.rng.permutation(parts).tolist(), axis=axis)
        return self.op("Slice", whole, self.const([0]), self.size(1), self.const([1]))

    def convolve(self, x):
        x = self.op("Pad", self.op("Transpose", x, perm=[0, 2, 1]), self.const([0, 0, 2, 0, 0, 0]))
        x = self.op("Conv", x, self.floats(WIDTH, WIDTH, 3))
        if self.rng.random() < 0.5:
            variance = self.const(self.rng.random(WIDTH) + 0.5, np.float32)
            x = self.op("BatchNormalization", x, self.floats(WIDTH), self.floats(WIDTH), self.floats(WIDTH), variance)
        x = self.op(self.pick(["Mul", "Add"]), x, self.floats(*self.pick([(WIDTH, 1), (1,)])))
        return self.op("Transpose", x, perm=[0, 2, 1])

    def positions(self, x):
        count = self.op("Squeeze", self.size(1), self.const([0]))
        steps = self.op("Cast", self.op("Range", self.const(0), count, self.const(1)), to=FLOAT)
        column = self.op("Expand", self.op("Unsqueeze", steps, self.const([1])), self.op("Shape", x))
        return self.op("Add", x, self.op("Tanh", column))

    def body(self, inputs=(), carried=()):
        inner = _Builder(self.rng, [*self.pool, *carried], self.matrices, self.counter, self.depth + 1)
        outputs = [
            helper.make_tensor_value_info(inner.op("Identity", c), BOOL, []) for c in inputs[1:2] for c in [c.name]
        ]
        result = inner.op("Tanh", inner.op("Add", inner.grow(2), inner.pick(carried or inner.pool)))
        outputs.append(helper.make_tensor_value_info(result, FLOAT, [None] * 3))
        return helper.make_graph(inner.nodes, self.name(), inputs, outputs, inner.initializers)

    def branch(self, x):
        known = self.op("Equal", self.size(2), self.const([self.pick([WIDTH, 1])]))
        condition = self.pick([known, "flag", self.op("Greater", self.size(0), self.const([1]))])
        return self.op("If", condition, then_branch=self.body(), else_branch=self.body())

    def loop(self, x):
        kinds = (INT64, []), (BOOL, []), (FLOAT, [None] * 3)
        inputs = [helper.make_tensor_value_info(self.name(), *kind) for kind in kinds]
        return self.op("Loop", self.const(2), "", x, body=self.body(inputs, [inputs[2].name]))

    def grow(self, count):
        moves = [self.elementwise, self.elementwise, self.linear, self.heads, self.flat, self.cast, self.squeeze]
        moves += [self.slices, self.convolve, self.positions, *([self.branch, self.loop] if self.depth < 2 else [])]
        for _ in range(count):
            self.pool.append(self.pick(moves)(self.pick(self.pool[-2:])))
        return self.pool[-1]


def random_model(seed):
    """ONNX Runtime loses track of an outer tensor in a few nested graphs, and those are passed over."""
    for attempt in range(5):
        model = _build([seed, attempt])
        with contextlib.suppress(Exception):
            for feed in random_feeds(seed):
                infer(model, **feed)
            break
    return model


def _build(seed):
    builder = _Builder(np.random.default_rng(seed), ["x"], [], [0], 0)
    builder.op("Add", builder.grow(8), "x")
    builder.nodes[-1].output[0] = "y"
    shape = ["batch", "seq", WIDTH]
    inputs = [helper.make_tensor_value_info("x", FLOAT, shape), helper.make_tensor_value_info("flag", BOOL, [])]
    outputs = [helper.make_tensor_value_info(name, FLOAT, shape) for name in ("y", builder.pick(builder.pool[1:]))]
    graph = helper.make_graph(builder.nodes, "random", inputs, outputs, builder.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def random_feeds(seed):
    rng = np.random.default_rng(seed)
    shapes = {(2, 5): True, (1, 1): False, (4, 3): False}
    return [{"x": rng.standard_normal((*s, WIDTH), np.float32), "flag": np.array(flag)} for s, flag in shapes.items()]
