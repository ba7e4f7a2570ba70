"""Faults to plant at random places in a model, and the scrambling of its inner names."""

import numpy as np

from onnxchain.comparators.diff.alignment import computed_inputs, computing_nodes
from onnxchain.loaders.graph.ir import edits, stored_or_default_value

OTHER_OP = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Erf": "Tanh",
    "Tanh": "Sigmoid",
    "Sigmoid": "Tanh",
    "Sqrt": "Abs",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceMax",
    "Exp": "Softplus",
}
ORDER_MATTERS = {"Div", "Less", "MatMul", "Pow", "Sub"}


def _change_constant(graph, node, rng, large):
    """The node gets its own copy, so that it is the only one at fault."""
    for position in rng.permutation(len(node.inputs)):
        message = stored_or_default_value(node.inputs[position])
        if message is None or (np.prod(message.dims) > 16) != large or not np.prod(message.dims):
            continue
        value = graph.weights.read(message).copy()
        if value.dtype.kind == "f" and large:
            flat = value.reshape(-1)
            some = rng.integers(flat.size, size=max(flat.size // 20, 1))
            flat[some] += rng.choice([0.1, 1]) * (flat.std() or 1) * np.sign(flat[some] + 1e-30)
        elif value.dtype.kind == "f":
            value = np.asarray(value + rng.choice([0.02, 0.5]) * np.maximum(np.abs(value), 0.01), value.dtype)
        elif value.dtype.kind in "iu":
            value.reshape(-1)[:: 20 if large else 16] += 1
        else:
            continue
        copy = edits.add_constant(node.scope, f"{node.inputs[position].name}_2", graph.weights.make_tensor(value))
        edits.set_input(node, position, copy)
        return True
    return False


def weight(graph, node, rng):
    return _change_constant(graph, node, rng, large=True)


def constant(graph, node, rng):
    return _change_constant(graph, node, rng, large=False)


def attribute(graph, node, rng):
    if node.op in ("BatchNormalization", "LayerNormalization"):
        node.attrs["epsilon"] = 0.05
    elif node.op in ("Gemm", "LeakyRelu"):
        node.attrs["alpha"] = 0.8
    elif node.op == "Softmax":
        node.attrs["axis"] = 1 if node.attribute("axis") != 1 else 2
    elif node.op == "ReduceMean" and node.attribute("axes"):
        node.attrs["axes"] = [1]
    elif node.op == "Conv" and any(pads := node.attribute("pads", [])):
        half = len(pads) // 2
        node.attrs["pads"] = [0] * half + [a + b for a, b in zip(pads[:half], pads[half:], strict=True)]
    else:
        return False
    return True


def op(graph, node, rng):
    if node.op not in OTHER_OP:
        return False
    node.op_type = node.proto.op_type = OTHER_OP[node.op]
    graph.index.edited = True
    return True


def swap(graph, node, rng):
    if node.op not in ORDER_MATTERS or (node.op == "MatMul" and len(computed_inputs(node)) < 2):
        return False
    first, second = node.inputs
    edits.set_input(node, 0, second)
    edits.set_input(node, 1, first)
    return True


FAULTS = (weight, attribute, constant, op, swap)


def plant(graph, fault, rng):
    """A copy of the graph with the fault, and the node that has it. None if no node takes such a fault."""
    graph = graph.copy()
    nodes = computing_nodes(graph.index.main)
    node = next((nodes[i] for i in rng.permutation(len(nodes)) if fault(graph, nodes[i], rng)), None)
    return node and (graph, node)


def scramble(graph, rng):
    """Deal the inner names out anew, so that each now means another tensor or node, and shuffle the nodes."""
    main = graph.index.main
    random_ops = [node for node in main.nodes if node.op.startswith("Random")]  # their noise follows their names
    inner = [t for t in main.tensors.values() if not (t.is_fed or t.is_output or t.producer in random_ops)]
    names = [tensor.name for tensor in inner]
    for tensor in inner:
        edits.rename(tensor, graph.index.fresh_name("moving"))
    for tensor, position in zip(inner, rng.permutation(len(inner)), strict=True):
        edits.rename(tensor, names[position])
    nodes = list(main.nodes)
    main.nodes = {nodes[position]: None for position in rng.permutation(len(nodes))}
    for number, node in enumerate(main.nodes):
        node.name = f"n{number}"
