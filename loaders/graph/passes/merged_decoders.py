"""Decoders that take a switch, by which the first run differs from later ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxchain.errors import InputError, listed
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis import forget_shapes
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Port, Tensor, edits
from onnxchain.loaders.graph.passes.function_inlining import inline_functions


def merge_decoders(first: Graph, later: Graph, switch: str) -> Graph:
    """Return one model with the decoder for a prompt in one branch, and that for the later tokens in the other."""
    if first.opsets.get("") != later.opsets.get(""):
        raise InputError(f"{first.origin.path} and {later.origin.path} have different opsets.")
    outputs = [port.info for port in first.index.main.output_ports]
    if extra := {t.name for t in later.index.main.outputs}.difference(info.name for info in outputs):
        raise InputError(f"{first.origin.path} lacks the outputs {listed(sorted(extra), 3)} of {later.origin.path}.")
    inputs, bodies = dict[str, ValueInfoProto](), []
    for stem, graph in ("first", first.copy()), ("later", later.copy()):
        inline_functions(graph)
        main = graph.index.main
        inputs |= {p.tensor.name: p.info for p in main.input_ports if p.tensor.name not in inputs and p.tensor.is_fed}
        inner = {name for scope in main.walk() for name, tensor in scope.tensors.items() if name and name not in inputs}
        edits.rename_all(graph.index, {name: f"{stem}/{name}" for name in inner})
        bodies.append(body := graph.skeleton().graph)
        made = {info.name for info in body.output}
        for field in ("input", "output"):
            body.ClearField(field)
        for info in outputs:
            body.output.add(name=(name := f"{stem}/{info.name}"), type=protos.without_shapes(info.type))
            body.node.extend([] if name in made else [_empty(info, name)])
    model = first.skeleton()
    node = helper.make_node("If", [switch], [o.name for o in outputs], else_branch=bodies[0], then_branch=bodies[1])
    model.graph.CopyFrom(helper.make_graph([node], "merged", [*inputs.values(), _switch(switch)], outputs))
    model.ClearField("functions")
    model.opset_import.extend(entry for entry in later.header.opset_import if entry.domain not in first.opsets)
    first.weights.include(later.weights)
    return Graph(model, first.weights, first.origin)


def cache_cross_attention(graph: Graph, given: Sequence[Tensor], made: Sequence[Tensor], switch: str) -> None:
    """Let a decoder, which reads the `given` inputs, read the outputs `made` in their place unless `switch` is set.

    Those outputs are then computed only for the first token. Later they are empty, as in any merged decoder.
    """
    main = graph.index.main
    nodes = [node.to_proto() for node in main.sorted_nodes(filter(None, (tensor.producer for tensor in made)))]
    names = {name: graph.index.fresh_name(f"first/{name}") for node in nodes for name in node.output if name}
    first, later = GraphProto(name="first", node=nodes), GraphProto(name="later")
    for node in first.node:
        node.name = f"first/{node.name}"
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (node.input, node.output))
    outputs: list[Tensor] = []
    for old, new in zip(given, made, strict=True):
        info = main.declared(old)
        assert info is not None
        assert new.producer is not None
        outputs += edits.new_tensor(main, f"{new.name}_used"), new
        edits.redirect(old, outputs[-2])
        edits.set_output(new.producer, new.producer.outputs.index(new), edits.new_tensor(main, new.name))
        results = [f"{branch}/{new.name}_{role}" for branch in ("first", "later") for role in ("used", "returned")]
        first.node.extend(helper.make_node("Identity", [names[new.name]], [name]) for name in results[:2])
        later.node.extend([helper.make_node("Identity", [old.name], results[2:3]), _empty(info, results[3])])
        for body, own in (first, results[:2]), (later, results[2:]):
            body.output.extend(ValueInfoProto(name=name, type=protos.without_shapes(info.type)) for name in own)
    condition = edits.new_tensor(main, switch)
    edits.set_inputs(main, [*main.input_ports, Port(condition, _switch(switch))])
    edits.add_node(main, "If", [condition], outputs, {"then_branch": later, "else_branch": first}, name="cross_cache")
    forget_shapes(graph.index)


def _switch(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.BOOL, [1])


def _empty(like: ValueInfoProto, name: str) -> NodeProto:
    sizes = [size if isinstance(size, int) else 1 for size in protos.declared_shape(like) or ()]
    value = np.zeros([0, *sizes[1:]], dtypes.to_numpy(like.type.tensor_type.elem_type))
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
