"""Building a graph node by node. Each is run on all feeds as it is added, so the real shape of each tensor is known."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, defs, helper, numpy_helper

END = 2**63 - 1
NATIVE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8"]
EXOTIC = [TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2, TensorProto.INT4, TensorProto.STRING]
# A step may change rounding. So an op that jumps only gets values that no op has rounded.
JUMPING = {"ArgMax", "Ceil", "Equal", "Floor", "Greater", "Hardmax", "Less", "Mod", "NonZero", "Round", "Sign", "TopK"}
UNROUNDING = JUMPING | {
    *("Abs", "Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity"),
    *("Max", "Min", "Neg", "Pad", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
MOST_ELEMENTS, LARGEST_FLOAT = 20_000, 2_000


class RejectedError(Exception):
    """What a recipe asked for does not exist in this opset, or does not run."""


def require(condition):
    if not condition:
        raise RejectedError


def session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = options.enable_mem_reuse = False
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)


def make_model(graph, opset):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def names_read(nodes):
    """What nodes read from outside, in their subgraphs too."""
    read, made = set(), {""}
    for node in nodes:
        read |= set(node.input) - made
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            read |= names_read(body.node) - made - {item.name for item in (*body.input, *body.initializer)}
        made |= set(node.output)
    return read


@dataclass(eq=False)
class Value:
    """A tensor of the graph, with its elements on each feed that gets this far."""

    name: str
    arrays: dict[int, np.ndarray]
    rounded: bool = False
    peak: float = 1.0
    """The largest float on the way here, to which rounding errors are proportional."""

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def dtype(self):
        return self.arrays[0].dtype

    def info(self, with_rank=True):
        shape = [None] * self.rank if with_rank else None
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), shape)


class Builder:
    """One graph or subgraph in the making."""

    def __init__(self, rng, opset, feeds, parent=None):
        self.rng, self.opset, self.feeds = rng, opset, set(feeds)
        self.nodes, self.initializers = [], []
        self.depth = parent.depth + 1 if parent else 0
        self.serial = parent.serial if parent else 0
        self.values = dict(parent.values) if parent else {}
        self.pool = list(parent.pool) if parent else []
        self.sizes = list(parent.sizes) if parent else []
        self.weights = list(parent.weights) if parent else []

    def pick(self, *items):
        return self.rng.choice(items)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def name(self):
        self.serial += 1
        return f"t{self.serial}"

    def define(self, arrays, name=None, rounded=False, peak=1.0):
        value = Value(name or self.name(), arrays, rounded, peak)
        self.values[value.name] = value
        return value

    def numbers(self, shape, dtype):
        """Floats are eighths, which float16 holds exactly."""
        whole = np.random.default_rng(self.rng.getrandbits(32)).integers(-16, 17, shape)
        return np.asarray({"f": whole / 8, "b": whole > 0, "u": abs(whole)}.get(np.dtype(dtype).kind, whole), dtype)

    def const(self, elements, dtype=np.int64):
        value = self.define(dict.fromkeys(self.feeds, np.asarray(elements, dtype)))
        tensor = numpy_helper.from_array(value.arrays[0], value.name)
        if self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            self.initializers.append(tensor)
        return value

    def weight(self, shape, dtype):
        """A constant, which may be one that another node reads too, or a copy of that."""
        alike = [w for w in self.weights if w.shape == tuple(shape) and w.dtype == dtype]
        if alike and self.chance(0.4):
            return self.pick(*alike) if self.chance(0.7) else self.const(self.pick(*alike).arrays[0], dtype)
        self.weights.append(self.const(self.numbers(shape, dtype), dtype))
        return self.weights[-1]

    def node(self, op_type, *inputs, outputs=1, **arguments):
        """Each argument that is not None becomes an attribute or an input, whichever the opset wants."""
        require(defs.has(op_type, self.opset))
        schema = defs.get_schema(op_type, self.opset)
        names, attributes = dict(enumerate(getattr(value, "name", value) or "" for value in inputs)), {}
        positions = {formal.name.lower(): position for position, formal in enumerate(schema.inputs)}
        for key, given in arguments.items():
            if given is None:
                continue
            if key in schema.attributes:
                require(not isinstance(given, Value) and not (isinstance(given, list) and not given))
                attributes[key] = given
            else:
                require(key in positions)
                dtype = inputs[0].dtype if isinstance(given, float) else np.int64
                names[positions[key]] = (given if isinstance(given, Value) else self.const(given, dtype)).name
        listed = [names.get(i, "") for i in range(max(i for i, name in names.items() if name) + 1)]
        return helper.make_node(op_type, listed, [self.name() for _ in range(outputs)], **attributes)

    def op(self, op_type, *inputs, **arguments):
        require(op_type not in JUMPING or not any(value.rounded for value in inputs))
        results = self.add(self.node(op_type, *inputs, **arguments))
        return results if "outputs" in arguments else results[0]

    def add(self, *nodes):
        """Add nodes if they run, and return the last one's results. Other feeds than the first may be given up."""
        read = [self.values[name] for name in sorted(names_read(nodes))]
        outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
        graph = helper.make_graph(nodes, "part", [value.info(with_rank=False) for value in read], outputs)
        results = {}
        with contextlib.suppress(Exception):
            runner = session(make_model(graph, self.opset))
            for feed in sorted(self.feeds):
                with contextlib.suppress(Exception):
                    arrays = runner.run(None, {value.name: value.arrays[feed] for value in read})
                    if all(a.size < MOST_ELEMENTS and max(a.shape, default=0) < 500 for a in arrays):
                        results[feed] = arrays
        require(0 in results and (len(results) == len(self.feeds) or (len(results) > 2 and self.chance(0.3))))
        require(len({tuple(a.ndim for a in arrays) for arrays in results.values()}) == 1)
        peaks = [float(abs(a).max()) for arrays in results.values() for a in arrays if a.dtype.kind == "f" and a.size]
        require(all(peak < LARGEST_FLOAT for peak in peaks))
        self.feeds = set(results)
        self.nodes += nodes
        rounded = any(value.rounded for value in read) or nodes[-1].op_type not in UNROUNDING
        peak = max(1, *peaks, *(value.peak for value in read))
        made = []
        for position, name in enumerate(nodes[-1].output):
            arrays = {feed: found[position] for feed, found in results.items()}
            made.append(self.define(arrays, name, rounded and arrays[0].dtype.kind == "f", peak))
        return made

    def everywhere(self, test, *values):
        return all(np.all(test(*(value.arrays[feed] for value in values))) for feed in self.feeds)

    def narrow(self, test, *values):
        """Give up the feeds on which a test fails."""
        left = {feed for feed in self.feeds if test(*(value.arrays[feed] for value in values))}
        require(0 in left)
        self.feeds = left

    def reshaped(self, x, sizes, allowzero=None):
        """The steps assume that a computed size of zero means zero, and does not copy another size."""
        for axis, size in enumerate(sizes[: x.rank]):
            if isinstance(size, Value) and not allowzero:
                self.narrow(lambda data, number, axis=axis: number.all() or not data.shape[axis], x, size)
        return self.op("Reshape", x, self.listed(sizes), allowzero=allowzero)

    def grow(self, count, x=None):
        """Apply recipes, mostly one after the other and often the same one twice, since rules look at neighbours."""
        recipe = None
        for _ in range(count):
            if recipe is None or self.chance(0.7):
                (recipe,) = self.rng.choices(list(RECIPES), list(RECIPES.values()))
            start = x if x is not None and self.chance(0.7) else self.pick(*self.pool)
            for _ in range(3):
                with contextlib.suppress(RejectedError):
                    x = recipe(self, start)
                    self.pool.append(x)
                    break
        return x

    def axis(self, rank):
        require(rank)
        return self.rng.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, most=2):
        require(rank)
        chosen = self.rng.sample(range(rank), self.rng.randint(1, min(rank, most)))
        return [axis - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def size(self, x, axis):
        """The size of an axis as a list of one, in one of the ways that exporters have."""
        axis %= x.rank
        way = self.rng.randrange(4)
        if way == 0 and self.opset >= 15:
            return self.op("Shape", x, start=self.pick(axis, axis - x.rank), end=axis + 1)
        shape = self.op("Shape", x)
        if way == 1:
            return self.op("Slice", shape, starts=[axis], ends=[axis + 1])
        if way == 2:
            return self.op("Unsqueeze", self.op("Gather", shape, self.const(axis)), axes=[0])
        return self.op("Gather", shape, self.const([axis]))

    def any_size(self, x=None, depth=2):
        """A list of one number that follows from sizes. It may be negative."""
        if self.sizes and self.chance(0.25):
            return self.pick(*self.sizes)
        if depth == 0 or self.chance(0.3):
            x = x if x is not None and self.chance(0.7) else self.pick(*self.pool)
            return self.size(x, self.axis(x.rank))
        a = self.any_size(x, depth - 1)
        b = self.any_size(x, depth - 1) if self.chance(0.4) else self.const([self.pick(-3, -2, -1, 0, 1, 2, 2, 3)])
        a, b = (a, b) if self.chance(0.75) else (b, a)
        kind = self.pick("Add", "Sub", "Sub", "Mul", "Div", "Div", "Mod", "Min", "Max", "Neg", "Where", "Cast", "Float")
        require(kind not in ("Div", "Mod") or self.everywhere(lambda divisor: divisor != 0, b))
        if kind == "Neg":
            result = self.op(self.pick("Neg", "Abs"), a)
        elif kind == "Where":
            result = self.op("Where", self.comparison(a, b), a, self.any_size(x, 0))
        elif kind == "Cast":
            result = self.cast(self.cast(a, self.pick("int32", "int32", "uint8", "f4", "bool", "uint64")), "int64")
        elif kind == "Float":
            scaled = self.op("Mul", self.cast(a, "f4"), self.const(self.pick(0.5, 1.5, 1 / 3, 0.7), "f4"))
            scaled.rounded = False  # no step may round what a size follows from
            result = self.cast(self.op(self.pick("Floor", "Ceil", "Identity"), scaled), "int64")
        else:
            result = self.op(kind, a, b, fmod=self.pick(0, 1) if kind == "Mod" else None)
        require(self.everywhere(lambda number: abs(number) < 300, result))
        self.sizes.append(result)
        return result

    def listed(self, items):
        """A list of numbers and computed sizes."""
        if not any(isinstance(item, Value) for item in items):
            return self.const(items)
        return self.op("Concat", *(item if isinstance(item, Value) else self.const([item]) for item in items), axis=0)

    def comparison(self, a, b):
        require(not a.rounded and not b.rounded)
        return self.op(self.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), a, b)

    def cast(self, x, dtype):
        dtype = np.dtype(dtype)
        require(dtype.kind == "f" or not x.rounded)
        if x.dtype.kind == "f" and dtype.kind in "iu":  # what does not fit is undefined
            require(self.everywhere(lambda a: (a >= max(np.iinfo(dtype).min, -128)) & (a < 128), x))
        if self.opset >= 15 and self.chance(0.15):
            return self.op("CastLike", x, self.const(0, dtype))
        return self.op("Cast", x, to=element_type(dtype))

    def floats(self, x):
        return x if x.dtype.kind == "f" else self.cast(x, "f4")

    def operand(self, x):
        """Something of the same type that is likely to broadcast with a tensor."""
        way = self.rng.randrange(6)
        if way == 0:
            return self.pick(*(v for v in [x, *self.pool] if v.dtype == x.dtype))
        if way == 1:
            fill = numpy_helper.from_array(np.array([self.pick(0, 1, 2)], x.dtype))
            return self.op("ConstantOfShape", self.op("Shape", self.pick(x, x, *self.pool[-2:])), value=fill)
        fixed = [n if self.everywhere(lambda a, i=i, n=n: a.shape[i] == n, x) else 1 for i, n in enumerate(x.shape)]
        shape = [self.pick(n, n, 1, 1, n if n > 1 else 2) for n in [1, *fixed]][self.rng.randint(0, x.rank + 1) :]
        if way == 2:
            return self.const(np.full(shape, self.pick(0, 1)), x.dtype)
        if way == 3:
            return self.op("Expand", self.weight(shape, x.dtype), self.op("Shape", x))
        return self.weight(shape, x.dtype)

    def body(self, inputs, outputs):
        outputs = [value if self.makes(value) and self.chance(0.7) else self.op("Identity", value) for value in outputs]
        infos = [value.info(with_rank=False) for value in outputs]
        return helper.make_graph(self.nodes, "body", inputs, infos, self.initializers)

    def makes(self, value):
        return any(value.name in node.output for node in self.nodes)


RECIPES = {}
"""Functions that add a few nodes after a tensor and return the result, with how often each is chosen."""


def recipe(frequency):
    def register(function):
        RECIPES[function] = frequency
        return function

    return register
