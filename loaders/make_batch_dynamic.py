"""`MakeBatchDynamic`: let a model that was exported at a fixed batch size take any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import Assumptions
from onnxchain.loaders.graph.passes import (
    ConstantFolder,
    fix_batch,
    free_batch,
    inline_functions,
    is_foldable,
    pinned_batch,
    raise_opset,
)


@dataclass(frozen=True)
class MakeBatchDynamic(CheckedTransform):
    """Free a fixed batch size, also where Reshapes and constants have it built in.

    Each sample then gives the result that it gave before. If a node mixes the samples, the step fails and names it.
    Constants are folded first, and local functions are inlined.
    """

    name: str = "batch"
    """The name of the new dimension."""
    inputs: Sequence[str] | Mapping[str, int] | None = None
    """The inputs that have the batch on their first axis, or a mapping from each input to its batch axis. The default
    is every input whose first axis has the same size as that of the first input with two axes or more."""

    def transform(self, graph: Graph) -> None:
        if not self.name.isidentifier():
            raise InputError(f"name must be a word, such as 'batch', not {self.name!r}.")
        if not is_foldable(graph):
            return
        axes, size = self._batch_axes(graph)
        name = size if isinstance(size, str) and size.isidentifier() and self.name == "batch" else self.name
        if not isinstance(size, int):
            if (size := pinned_batch(graph, axes)) is None:
                graph.notes.append(f"left the model alone, since the batch of {listed(axes, 3)} is dynamic already")
                return
            graph.notes.append(f"the batch is declared as dynamic, but a size of {size} is built in")
            fix_batch(graph, axes, size)
        inline_functions(graph)
        least = 12 if any(node.op == "GatherND" for node in graph.nodes()) else 11
        raise_opset(graph, least, "which a dynamic batch needs")
        ConstantFolder(graph, Assumptions(), "auto").fold()
        free_batch(graph, {graph.tensor(key): axis for key, axis in axes.items()}, size, name)
        graph.notes.append(f"freed the batch of {listed(axes, 4)}, which was {size}")

    def _batch_axes(self, graph: Graph) -> tuple[dict[str, int], int | str | None]:
        ports = (port for port in graph.index.main.input_ports if not port.tensor.is_stored)
        shapes = {port.tensor.name: protos.declared_shape(port.info) or () for port in ports}
        axes = dict(self.inputs) if isinstance(self.inputs, Mapping) else dict.fromkeys(as_list(self.inputs), 0)
        if not axes:
            first = max(shapes.values(), key=lambda shape: min(len(shape), 2), default=())[:1]
            axes = {name: 0 for name, shape in shapes.items() if first and shape[:1] == first}
        if not axes:
            raise InputError("no input has a declared shape, so none can have a batch.")
        for name, axis in axes.items():
            if name not in shapes:
                raise InputError(f"the model has no input {name!r}.{did_you_mean(name, shapes)}")
            if not 0 <= axis < len(shapes[name]):
                raise InputError(f"input {name!r} has the shape {list(shapes[name])}, without an axis {axis}.")
        sizes = {name: shapes[name][axis] for name, axis in axes.items()}
        size, *others = dict.fromkeys(sizes.values())
        if others or size == 0:
            raise InputError(f"the inputs need one batch size above 0, and have {sizes}.")
        if isinstance(size, int) and any(self.name in shape for shape in shapes.values()):
            raise InputError(f"the model already has a dimension {self.name!r}. Give another name.")
        return axes, size


make_batch_dynamic = immediate(MakeBatchDynamic)
