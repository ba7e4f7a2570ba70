"""`SetInputShapes`: make the dimensions of a model's inputs static or dynamic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, forget_shapes, refresh_outputs
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.graph.passes import inline_invalid_branches, type_conflict


@dataclass(frozen=True)
class SetInputShapes(CheckedTransform):
    """Make input dimensions static or dynamic. Declared shapes that depended on the old input shapes are dropped."""

    shapes: Mapping[str, Sequence[int | str | None]] | None = None
    """A mapping from input names to their full new shapes. A string, None or -1 makes a dimension dynamic."""
    dims: Mapping[str, int | str] | None = None
    """A mapping from the name of a dynamic dimension to a fixed size or a new name. It applies to every input that has
    the dimension."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        was_consistent = type_conflict(graph) is None
        already_static = set(_static_reshapes(graph))
        self._declare(graph)
        forget_shapes(graph.index)
        refresh_outputs(graph.index)
        inline_invalid_branches(graph)
        if was_consistent and (conflict := type_conflict(graph)):
            raise InputError(f"the model does not work with these shapes: {conflict}")
        if newly_static := [item for item in _static_reshapes(graph).items() if item[0] not in already_static]:
            node, reason = newly_static[0]
            graph.notes.append(f"cannot make the model fully dynamic: {node} {reason}, so other sizes will fail there")

    def _declare(self, graph: Graph) -> None:
        if not (self.shapes or self.dims):
            raise InputError("give shapes or dims.")
        infos = {port.tensor.name: port.info for port in graph.index.main.input_ports if port.tensor.is_fed}
        names = [size for info in infos.values() for size in protos.declared_shape(info) or () if isinstance(size, str)]
        for name in self.dims or ():
            if name not in names:
                raise InputError(f"no input has a dynamic dimension {name!r}.{did_you_mean(name, names)}")
        for name, shape in (self.shapes or {}).items():
            if name not in infos:
                raise InputError(f"the model has no input {name!r}.{did_you_mean(name, infos)}")
            old = protos.declared_shape(infos[name])
            if not infos[name].type.HasField("tensor_type"):
                raise InputError(f"input {name!r} is not a tensor, and so has no shape.")
            if old is not None and len(old) != len(shape):
                raise InputError(f"input {name!r} has the shape {list(old)}, and {list(shape)} has another rank.")
            protos.set_shape(infos[name], shape)
        for info in infos.values():
            if (dims := self.dims) and (declared := protos.declared_shape(info)) is not None:
                protos.set_shape(info, [dims.get(size, size) if isinstance(size, str) else size for size in declared])


set_input_shapes = immediate(SetInputShapes)


def _static_reshapes(graph: Graph) -> dict[Node, str]:
    """Find Reshape nodes whose static output shape may not fit their input, each with a reason for the user."""
    analysis = Analysis(graph.index, TRUST_DECLARATIONS)
    found = {}
    for node in graph.index.main.nodes:
        if node.op == "Reshape" and node.outputs:
            before, after = analysis[node.inputs[0]], analysis[node.outputs[0]]
            if before.shape is not None and after.static_shape is not None and before.nbytes != after.nbytes:
                found[node] = f"has the shape {list(after.static_shape)} built in"
    return found
