"""Writing what an analysis found into a model's declarations."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ValueInfoProto

from onnxchain.loaders.graph import editing, protos
from onnxchain.loaders.graph.analysis.dims import Expression
from onnxchain.loaders.graph.analysis.facts import Fact
from onnxchain.loaders.graph.analysis.inference import Analysis, Assumptions
from onnxchain.loaders.graph.ir import Port, Tensor
from onnxchain.loaders.graph.model import Graph

DESCRIPTIVE = Assumptions(names_are_sizes=True, declared_shapes=True)
"""For describing a model, where nothing is built into it."""


def describe(tensor: Tensor, fact: Fact) -> ValueInfoProto:
    """A declaration of the tensor with the type that was found. The rest of an old declaration is kept."""
    old = tensor.scope.declared(tensor)
    info = ValueInfoProto(name=tensor.name) if old is None else protos.clone(old)
    if fact.is_typed:
        info.type.CopyFrom(fact.to_type())
        if old is not None and old.type.denotation:
            info.type.denotation = old.type.denotation
    return info


def output_ports(graph: Graph, tensors: Sequence[Tensor]) -> list[Port]:
    """Ports for tensors of the main graph. Those that are outputs already keep their declarations."""
    ports = {port.tensor: port for port in graph.index.main.output_ports}
    if new := [tensor for tensor in tensors if tensor not in ports]:
        analysis = Analysis(graph, DESCRIPTIVE)
        ports |= {tensor: Port(tensor, describe(tensor, analysis[tensor])) for tensor in new}
    return [ports[tensor] for tensor in tensors]


def drop_stale_shapes(analysis: Analysis) -> int:
    """Remove each `value_info` that the inputs prove wrong, lest a backend build on it. Returns their number."""
    main = analysis.graph.index.main
    free = {dim for tensor in main.inputs for dim in analysis[tensor].shape or () if isinstance(dim, Expression)}
    count = 0
    for tensor, info in list(main.value_info.items()):
        declared, found = protos.declared_shape(info), analysis[tensor].shape
        if declared is None or found is None or not tensor.is_defined:
            continue
        if len(declared) != len(found) or any(
            isinstance(stated, int) and stated != dim and (isinstance(dim, int) or dim in free)
            for stated, dim in zip(declared, found, strict=True)
        ):
            editing.describe(tensor, None)
            count += 1
    return count
