"""The model and the feeds for a seed. They are the same for one version of ONNX Runtime."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from differential import layer_recipes, rule_recipes, subgraph_recipes  # noqa: F401, for the recipes that they register
from differential.builder import Builder, Value, element_type, make_model, names_read, require


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    values: dict[str, Value]
    feed_numbers: list[int]
    other_opset: int


def generate(seed):
    rng = random.Random(seed)
    # Sizes of the dimensions a, b and c: distinct, larger, equal, with ones, all ones, with a zero.
    sizes = [rng.sample([2, 3, 4], 3), rng.sample([4, 5, 6, 7], 3), [2] * 3, rng.sample([1, 1, 3, 6], 3), [1] * 3]
    sizes.append(rng.sample([0, 2, rng.choice([1, 3])], 3))
    b, inputs = Builder(rng, rng.randint(9, 23), range(len(sizes))), []
    for _ in range(b.pick(1, 1, 2, 3)):
        fixed = [b.chance(0.8 if axis == 1 else 0.35) for axis in range(b.pick(1, 2, 2, 3, 3, 4, 4))]
        dims = [b.pick(1, 2, 3, 4, 6) if is_fixed else b.pick(*"abc") for is_fixed in fixed]
        dtype = b.pick(*["f4"] * 8, "f8", "f2", "int64", "int32", "bool")
        shapes = [[dict(zip("abc", each, strict=True)).get(dim, dim) for dim in dims] for each in sizes]
        b.pool.append(b.define({feed: b.numbers(shape, dtype) for feed, shape in enumerate(shapes)}))
        inputs.append(helper.make_tensor_value_info(b.pool[-1].name, element_type(dtype), dims))
    b.grow(rng.randint(2, 9))
    read = {name for node in b.nodes for name in names_read([node])}
    made = [value for value in dict.fromkeys(b.pool) if b.makes(value)]
    outputs = [value for value in made if value.name not in read or b.chance(0.1)]
    outputs += [v for v in b.values.values() if v not in outputs and b.chance(0.02)]
    outputs += [b.op("Shape", value) for value in made if b.chance(0.15)]
    require(outputs)
    model = make_model(helper.make_graph(b.nodes, "g", inputs, [v.info() for v in outputs], b.initializers), b.opset)
    for tensor in model.graph.initializer:
        weight = b.values[tensor.name]
        if weight in b.weights and weight.dtype.kind == "f" and b.chance(0.05):  # an input with a default
            tensor.CopyFrom(numpy_helper.from_array(np.ones_like(weight.arrays[0]), weight.name))
            model.graph.input.append(helper.make_tensor_value_info(weight.name, tensor.data_type, weight.shape))
    if b.chance(0.3):  # as exporters do
        model.graph.value_info.extend(value.info() for value in made if value not in outputs)
    elif b.chance(0.3):
        move_into_function(model, rng)
    feeds = [{info.name: b.values[info.name].arrays[feed] for info in model.graph.input} for feed in sorted(b.feeds)]
    return Case(model, feeds, b.values, sorted(b.feeds), rng.choice([n for n in range(9, 24) if n != b.opset]))


def move_into_function(model, rng):
    """Make a local function of a run of nodes. Some of their attributes then come from the call."""
    nodes = list(model.graph.node)
    start = rng.randrange(len(nodes) or 1)
    inside = nodes[start : rng.randint(start, len(nodes)) + 1]
    needed = names_read(nodes[start + len(inside) :]) | {info.name for info in model.graph.output}
    inputs, outputs = sorted(names_read(inside)), [name for node in inside for name in node.output if name in needed]
    if not outputs:
        return
    call = helper.make_node("Part", inputs, outputs, domain="local")
    for attribute in (a for node in inside for a in node.attribute if a.type == a.INT and rng.random() < 0.3):
        call.attribute.append(helper.make_attribute(f"a{len(call.attribute)}", attribute.i))
        attribute.ClearField("i")
        attribute.ref_attr_name = call.attribute[-1].name
    names = [attribute.name for attribute in call.attribute]
    model.functions.append(helper.make_function("local", "Part", inputs, outputs, inside, model.opset_import, names))
    model.opset_import.add(domain="local", version=1)
    changed = helper.make_graph([*nodes[:start], call, *nodes[start + len(inside) :]], "", [], [])
    model.graph.ClearField("node")
    model.graph.node.extend(changed.node)
