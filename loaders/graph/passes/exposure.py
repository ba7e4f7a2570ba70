"""Making inner tensors readable from outside, those of subgraphs too."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxchain.loaders.graph.ir import Port, Scope, Tensor, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder


def add_observed_output(tensor: Tensor, dtype: int | None = None) -> str:
    """Add an output with the value of a tensor of the main graph, cast to any `dtype`, and return its name."""
    main, result = tensor.scope, edits.new_tensor(tensor.scope, f"{tensor.name}_observed")
    edits.add_node(main, "Cast" if dtype else "Identity", [tensor], [result], {"to": dtype and int(dtype)})
    info = helper.make_tensor_value_info(result.name, dtype, None) if dtype else ValueInfoProto(name=result.name)
    edits.set_outputs(main, [*main.output_ports, Port(result, info)])
    return result.name


def expose(tensor: Tensor, reader: Scope) -> Tensor | None:
    """Return a flat float32 tensor of the main graph with all values that `tensor` takes in one run of a subgraph.

    `reader` is that subgraph. It is empty if the subgraph does not run. None if it is no If, Loop or Scan.
    """
    new, scope = NodeBuilder(reader, tensor.name), reader
    flat = new.op("Reshape", new.op("Cast", tensor, to=TensorProto.FLOAT), new.constant([-1]))
    while (owner := scope.owner) is not None:
        outer = NodeBuilder(owner.scope, tensor.name)
        result = edits.new_tensor(owner.scope, f"{tensor.name}_observed")
        outputs = list(owner.outputs)
        if owner.op == "If":
            for branch in owner.subgraphs:
                own = flat
                if branch is not scope:
                    own = NodeBuilder(branch, tensor.name).op("Identity", outer.constant([], np.float32))
                edits.set_outputs(branch, [*branch.output_ports, _port(own)])
            edits.add_output(owner, result)
        elif owner.op == "Loop":  # a carried value may grow, whereas a scanned one must keep its shape
            place = len(owner.inputs) - 2
            earlier = edits.new_tensor(scope, f"{tensor.name}_so_far")
            joined = NodeBuilder(scope, tensor.name).op("Concat", earlier, flat, axis=0)
            edits.set_inputs(scope, [*scope.input_ports, _port(earlier)])
            ports = scope.output_ports
            edits.set_outputs(scope, [*ports[: place + 1], _port(joined), *ports[place + 1 :]])
            edits.set_node_inputs(owner, [*owner.inputs, outer.constant([], np.float32)])
            edits.add_output(owner, edits.new_tensor(owner.scope, "moving"))
            outputs.insert(place, result)
            for position in reversed(range(place, len(outputs))):
                edits.set_output(owner, position, outputs[position])
            for each in filter(None, outputs):
                each.producer = owner
        elif owner.op == "Scan":
            edits.set_outputs(scope, [*scope.output_ports, _port(flat)])
            edits.add_output(owner, result)
            for name in {"scan_output_axes", "scan_output_directions"}.intersection(owner.attrs):
                owner.attrs[name] = [*owner.attribute(name), 0]
            result = outer.op("Reshape", result, outer.constant([-1]))
        else:
            return None
        flat, scope = result, owner.scope
    return flat


def _port(tensor: Tensor) -> Port:
    return Port(tensor, helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, [None]))
