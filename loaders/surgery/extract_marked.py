"""`ExtractMarked`: extract the part of an exported model between `Mark` nodes. It does not need torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto

from onnxchain.errors import InputError
from onnxchain.loaders.base import CheckedTransform, ModelSource, immediate
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, make_value_info
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits
from onnxchain.loaders.graph.passes import extract
from onnxchain.loaders.graph.rewriter import is_constant
from onnxchain.loaders.surgery.local_sizes import localize_sizes
from onnxchain.loaders.surgery.mark_nodes import Mark, find_marks, select, strip_marks


@dataclass(frozen=True)
class ExtractMarked(CheckedTransform):
    """Extract the part of a model between marks that `@mark` added during a PyTorch export.

    The result has no `Mark` nodes. Its inputs and outputs are named after their marks. If a mark has no name, the
    tensor keeps its own.
    """

    start: str | Sequence[str] | None = None
    """The marks that become the new inputs. `add:input` selects the inputs of the function marked `add`, and
    `add[1]:input` those of its second call. None keeps the model's inputs."""
    end: str | Sequence[str] | None = None
    """The marks that become the new outputs, such as `add:output`. None keeps the model's outputs."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        if not (self.start or self.end):
            raise InputError("give the marks to cut at as start, end or both. RemoveMarks keeps the whole model.")
        marks = find_marks(graph)
        starts, ends = (select(marks, side or (), graph.notes) for side in (self.start, self.end))
        tensors = strip_marks(graph, marks, _marks_needing_identity(starts, ends, {mark.node for mark in marks}))
        analysis = Analysis(graph.index, TRUST_DECLARATIONS)
        inputs, outputs = (_ports(side, tensors, analysis) for side in (starts, ends))
        if starts:
            localize_sizes(analysis, [port.tensor for port in inputs])
        extract(graph, list(inputs) or None, list(outputs) or None)
        main = graph.index.main
        if starts and not any(tensor.is_used for tensor in main.inputs):
            raise InputError("none of the end marks depends on a start mark. Check their order.")
        _rename(graph, inputs | outputs)
        graph.choose_outputs(main.output_ports)


extract_marked = immediate(ExtractMarked)


def extract_model(
    model: ModelSource, start: str | Sequence[str] | None = None, end: str | Sequence[str] | None = None
) -> ModelProto:
    """Extract the part of a model between marks. This runs `ExtractMarked` immediately, under MMDeploy's name."""
    return ExtractMarked(model, start, end)()


def _marks_needing_identity(starts: Sequence[Mark], ends: Sequence[Mark], nodes: set[Node]) -> list[Mark]:
    """Return the marks that need their own tensor, because theirs is a constant or is claimed by another name."""
    names: dict[Tensor, str] = {}
    kept = []
    for position, mark in enumerate([*starts, *ends]):
        source = mark.node.inputs[0]
        while source.producer is not None and source.producer in nodes:
            source = source.producer.inputs[0]
        is_end = position >= len(starts)
        if is_end and source.is_fed and not starts:
            names.setdefault(source, source.name)
        if is_constant(source) or names.setdefault(source, mark.name) != mark.name:
            kept.append(mark)
    return kept


def _ports(marks: Sequence[Mark], tensors: dict[Node, Tensor], analysis: Analysis) -> dict[Port, str]:
    """Build an input or output port for each marked tensor, and map it to the mark's name."""
    ports = {}
    for tensor, mark in {tensors[mark.node]: mark for mark in marks}.items():
        info = make_value_info(tensor, analysis[tensor])
        # Inference fails after a custom op, so fall back on the type and shape that the mark recorded.
        info.type.tensor_type.elem_type = info.type.tensor_type.elem_type or mark.dtype
        if protos.declared_shape(info) is None and mark.shape is not None:
            protos.set_shape(info, [None if size < 0 else size for size in mark.shape])
        ports[Port(tensor, info)] = mark.name
    return ports


def _rename(graph: Graph, wanted: dict[Port, str]) -> None:
    """Give each port's tensor the wanted name, and resolve any name clashes that this causes."""
    index = graph.index
    names = {port.tensor: name for port, name in wanted.items() if name}
    taken = {tensor.name for tensor in index.main.inputs + index.main.outputs if tensor not in names}
    for tensor, name in names.items():
        if name in taken:
            graph.notes.append(f"the name {name!r} is taken, so used {(name := index.fresh_name(name))!r} instead")
        taken.add(name)
        for scope in index.main.walk():
            if (other := scope.tensors.get(name)) and other is not tensor:
                edits.rename(other, index.fresh_name(name))
        edits.rename(tensor, name)
