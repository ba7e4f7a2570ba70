"""Random chains of the ops that move data and compute sizes, on inputs of many sizes."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import onnxchain as oc
from support import assert_same_value, infer, noise

END = 2**63 - 1
SIZES = [(2, 3, 3), (1, 1, 1), (3, 6, 6), (5, 2, 1), (1, 7, 7), (4, 4, 4)]


class Chain:
    """Each move proposes nodes on `x`. They are kept if the model still runs on the first two feeds."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.pool = [], [], ["a", "b"]
        self.feeds = [{"a": noise(n, s, 4), "b": noise(t, 4, seed=1)} for n, s, t in SIZES]

    def pick(self, *items):
        return items[self.rng.integers(len(items))]

    def op(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def const(self, value, dtype=np.int64):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def size(self, depth=0):
        if depth < 2 and self.rng.random() < 0.35:
            other = self.pick(self.const([self.pick(-1, 1, 2, 3)]), self.size(depth + 1))
            op_type = self.pick("Add", "Sub", "Mul", "Min", "Max", "Div", "Mod")
            return self.op(
                op_type, self.size(depth + 1), self.const([self.pick(2, 3)]) if op_type in "Div Mod" else other
            )
        if self.rng.random() < 0.3:
            return self.const([self.pick(-1, 0, 1, 2, 4)])
        return self.op(
            "Gather", self.op("Shape", self.pick(*self.pool[-3:], "a")), self.const([self.pick(0, 1, -1, -2)])
        )

    def sizes(self, count):
        return self.op("Concat", *(self.size() for _ in range(count)), axis=0)

    def move(self, x, rank):
        axis, bound = (
            int(self.rng.integers(-rank, rank)),
            lambda: self.pick(self.size(), self.const([self.pick(END, -END)])),
        )
        return self.pick(
            lambda: self.op("Reshape", x, self.sizes(self.pick(1, 2, 3))),
            lambda: self.op("Reshape", x, self.op("Concat", self.size(), self.const([-1]), axis=0)),
            lambda: self.op("Expand", x, self.sizes(self.pick(1, rank, rank + 1))),
            lambda: self.op("Slice", x, bound(), bound(), self.const([axis]), self.const([self.pick(1, 1, 2, -1)])),
            lambda: self.op("Transpose", x, perm=self.rng.permutation(rank).tolist()),
            lambda: self.op("Unsqueeze", x, self.const([axis])),
            lambda: self.op("Squeeze", x, *self.pick([], [self.const([axis])])),
            lambda: self.op("Flatten", x, axis=axis),
            lambda: self.op("Concat", x, self.pick(x, *self.pool[-3:]), axis=axis),
            lambda: self.op("Pad", x, self.sizes(2), "", self.const([axis])),
            lambda: self.op("Tile", x, self.sizes(rank)),
            lambda: self.op("Add", x, self.pick(*self.pool)),
            lambda: self.op("Mul", x, self.op("Cast", self.size(), to=TensorProto.FLOAT)),
            lambda: self.op("Add", x, self.op("ConstantOfShape", self.sizes(self.pick(1, rank)))),
            lambda: self.op(
                "Where", self.op(self.pick("Less", "Equal"), self.size(), self.size()), x, self.op("Neg", x)
            ),
            lambda: self.op("ReduceSum", x, self.const([axis])),
        )()

    def model(self, output):
        inputs = [
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in (("a", ["n", "s", 4]), ("b", ["s", 4]))
        ]
        graph = helper.make_graph(self.nodes, "g", inputs, [ValueInfoProto(name=output)], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    def grow(self):
        rank = 3
        self.pool.reverse()
        while len(self.pool) < 8:
            count = len(self.nodes)
            result = self.move(self.pool[-1], rank)
            values = [run(self.model(result), feed) for feed in self.feeds[:2]]
            if all(value is not None and 0 < value.ndim < 6 and 0 < value.size < 2000 for value in values):
                self.pool.append(result)
                rank = values[0].ndim
            else:
                del self.nodes[count:]
        return self.model(self.pool[-1])


def run(model, feed):
    try:
        return next(iter(infer(model, **feed).values()))
    except Exception:
        return None


@pytest.mark.parametrize("seed", range(100, 220))
def test_simplify_holds_for_every_size_that_the_original_runs_on(seed):
    chain = Chain(seed)
    model = chain.grow()
    simple = oc.simplify(model)
    for feed in chain.feeds:
        if (wanted := run(model, feed)) is not None:
            assert_same_value(next(iter(infer(simple, **feed).values())), wanted)
