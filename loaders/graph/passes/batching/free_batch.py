"""Following the batch through a graph, node by node, and removing its fixed size wherever that is built in."""

from __future__ import annotations

from collections.abc import Mapping

from onnxchain.errors import StepError, one_line
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, NotKnownError, divide_exactly, forget_shapes
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, eliminate_dead_code
from onnxchain.loaders.graph.passes.batching.batch_axes import Batch, BatchAxis, MixesSamplesError
from onnxchain.loaders.graph.passes.batching.op_rules import RULES


def free_batch(graph: Graph, axes: Mapping[Tensor, int], size: int, name: str) -> None:
    """Make the batch, which the inputs have on `axes` with a fixed `size`, a dynamic dimension. Raise `StepError`."""
    main = graph.index.main
    nodes = main.sorted_nodes()
    analysis = Analysis(graph.index, Assumptions(names_are_sizes=True))
    batch = Batch(analysis, size, *next(iter(axes.items())))
    batch.axes |= {tensor: BatchAxis(axis) for tensor, axis in axes.items()}
    for node in (node for node in nodes if any(tensor in batch.axes for tensor in node.dependencies())):
        _follow(batch, node)
    forget_shapes(graph.index)
    for port in (port for port in (*main.input_ports, *main.output_ports) if port.tensor in batch.axes):
        if batch.axes[port.tensor].outer != 1:
            raise StepError(
                f"cannot free the batch: the output {port.tensor.name!r} would have the samples interleaved, "
                "since a reshape merges the batch with an axis before it."
            )
        shape, axis = analysis[port.tensor].shape or (), batch.axes[port.tensor].axis
        sizes = list(protos.declared_shape(port.info) or map(analysis.symbols.declarable, shape))
        each = divide_exactly(shape[axis], size)
        sizes[axis] = name if each == 1 else f"{each}*{name}" if isinstance(each, int) else None
        protos.set_shape(port.info, sizes)
    eliminate_dead_code(main)


def _follow(batch: Batch, node: Node) -> None:
    outputs = list(node.outputs)
    try:
        if node.op_type not in RULES or node.domain not in ("", "com.microsoft"):
            raise MixesSamplesError("is not known to keep the samples of a batch apart")
        places = RULES[node.op_type](batch, node)
        for tensor in filter(None, outputs if isinstance(places, BatchAxis) else ()):
            batch.shape(tensor)
    except MixesSamplesError as error:
        raise StepError(f"cannot free the batch: {node} {error}.") from None
    except NotKnownError:
        raise StepError(f"cannot free the batch: the shapes at {node} are not known.") from None
    except (ArithmeticError, IndexError, ValueError) as error:
        raise StepError(f"cannot free the batch at {node}: {type(error).__name__}: {one_line(error)}") from error
    each = [places] * len(outputs) if isinstance(places, BatchAxis) else places or []
    batch.axes |= {tensor: place for tensor, place in zip(outputs, each, strict=False) if tensor}
