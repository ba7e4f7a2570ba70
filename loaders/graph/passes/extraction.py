"""Subgraph extraction: cut a graph down to the part between given inputs and outputs."""

from __future__ import annotations

from onnxchain.errors import InputError, listed
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Port, Tensor, edits, eliminate_dead_code


def extract(graph: Graph, inputs: list[Port] | None, outputs: list[Port] | None) -> None:
    """Keep only the part of the main graph between `inputs` and `outputs`. None keeps the current ones."""
    main = graph.index.main
    if outputs is not None:
        graph.choose_outputs(outputs)
    former = list(main.input_ports)
    if inputs is not None:
        for port in inputs:
            _detach(port.tensor)
        edits.set_inputs(main, inputs)
    eliminate_dead_code(main)

    left_out = [port for port in former if not port.tensor.is_input and port.tensor.is_used]
    if missing := [port.tensor for port in left_out if not port.tensor.is_stored]:
        raise InputError(
            f"output {_dependent_output(missing[0])!r} depends on {listed(tensor.name for tensor in missing)}, "
            "which is not among the inputs. Add it, or cut after its last use."
        )
    edits.set_inputs(main, main.input_ports + left_out)


def _detach(tensor: Tensor) -> None:
    """Detach a tensor from its producer or initializer, so that it can become a graph input."""
    if (node := tensor.producer) is not None:
        # The node's other outputs may still be needed.
        edits.set_output(node, node.outputs.index(tensor), edits.new_tensor(tensor.scope, f"{tensor.name}_unused"))
    elif tensor.is_stored and not tensor.is_fed:
        edits.remove_initializer(tensor)
    edits.set_value_info(tensor, None)


def _dependent_output(tensor: Tensor) -> str:
    """Return the name of a graph output that depends on a tensor. The graph must have no dead nodes."""
    while not (tensor.is_output and tensor.scope.owner is None):
        node = next(iter(tensor.readers), None) or tensor.scope.owner
        used_outputs = [output for output in node.outputs if output.is_used] if node else []
        if not used_outputs:
            break
        tensor = used_outputs[0]
    return tensor.name
