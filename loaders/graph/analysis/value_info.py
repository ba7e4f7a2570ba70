"""Writing what an analysis found into a model's declarations."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TypeProto, ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.shape_comparison import are_shapes_compatible
from onnxchain.loaders.graph.analysis.shape_inference import Analysis, Assumptions
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Expression, symbols_in
from onnxchain.loaders.graph.analysis.tensor_info import Fact
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.ir.core import Port, Tensor
from onnxchain.loaders.graph.ir.topological_sort import sorted_nodes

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
    free = free_sizes(analysis)
    stated = ((scope, tensor, info) for scope in main.walk() for tensor, info in scope.value_info.items())
    stale = [(scope, t) for scope, t, info in stated if t.is_defined and has_stale_shape(info, analysis[t], free)]
    for scope, tensor in stale:
        del scope.value_info[tensor]
        scope.index.edited = True
    return len(stale)


def has_stale_shape(info: ValueInfoProto, fact: Fact, free: set[Dim]) -> bool:
    """Whether a declaration states another rank or size than was found, or fixes one that the caller chooses."""
    declared, found = protos.declared_shape(info), fact.shape
    if declared is None or found is None:
        return False
    return len(declared) != len(found) or any(_contradicts(*pair, free) for pair in zip(declared, found, strict=True))


def declare_all(analysis: Analysis) -> list[Tensor]:
    """State what was found of every computed tensor. Returns those of the main graph whose shape is unknown."""
    main, unknown = analysis.graph.index.main, []
    free = free_sizes(analysis)
    for scope in main.walk():
        for tensor in (tensor for node in sorted_nodes(scope) for tensor in node.outputs if tensor):
            fact = analysis[tensor]
            if fact.is_typed and not tensor.is_output:
                edits.describe(tensor, describe(tensor, fact))
            if scope is main and fact.shape is None and fact.container is None:
                unknown.append(tensor)
        for port in scope.output_ports:
            _complete(port.info, analysis[port.tensor], free)
            edits.describe(port.tensor, None)
    return unknown


def refresh_outputs(graph: Graph) -> None:
    """Bring the outputs' declarations in line with inputs that have changed."""
    analysis = Analysis(graph, Assumptions(names_are_sizes=True))
    for port in graph.index.main.output_ports:
        fact, declared = analysis[port.tensor], protos.declared_shape(port.info)
        if fact.shape is None and declared is not None:
            protos.set_shape(port.info, [None] * len(declared))
        elif fact.dtype:
            port.info.type.CopyFrom(describe(port.tensor, fact).type)


def forget_shapes(graph: Graph, types_too: bool = False) -> None:
    """Drop the sizes that are stated inside a model. The types of what custom ops make have no other source."""
    for scope in graph.index.main.walk():
        for tensor, info in list(scope.value_info.items()):
            if tensor.is_stored or (types_too and tensor.producer is not None and not tensor.producer.domain):
                edits.describe(tensor, None)
            else:
                info.type.CopyFrom(protos.without_shapes(info.type))
        if scope.owner is not None:
            # Backends need the ranks here, and the sizes of a Loop's counter and condition.
            fixed = scope.owner.op == "Loop"
            for port in scope.input_ports[2 * fixed :] + scope.output_ports[fixed:]:
                if shape := protos.declared_shape(port.info):
                    protos.set_shape(port.info, [None] * len(shape))


def _complete(info: ValueInfoProto, fact: Fact, free: set[Dim]) -> None:
    """Fill in an output's declaration. What it says already stands, unless it is stale."""
    declared = protos.declared_shape(info)
    if not fact.is_typed or (fact.shape is None and info.HasField("type")):
        return
    if declared is None or fact.shape is None or len(declared) != len(fact.shape):
        info.type.CopyFrom(fact.to_type())
        return
    sizes = (
        (dim if isinstance(dim, int) else str(dim))
        if stated is None or isinstance(dim, int) or _contradicts(stated, dim, free)
        else stated
        for stated, dim in zip(declared, fact.shape, strict=True)
    )
    protos.set_shape(info, list(sizes))


def free_sizes(analysis: Analysis) -> set[Dim]:
    """The sizes that the caller chooses."""
    inputs = analysis.graph.index.main.inputs
    return {dim for tensor in inputs for dim in analysis[tensor].shape or () if isinstance(dim, Expression)}


def _contradicts(stated: int | str | None, dim: Dim, free: set[Dim]) -> bool:
    if not isinstance(stated, int) or isinstance(dim, int):
        return isinstance(stated, int) and stated != dim
    return not free.isdisjoint(symbols_in(dim))


class Audit:
    """Goes through the declarations of a graph that was analysed with names as sizes.

    A backend reuses memory between sizes of one name, so a name keeps the meaning that it has where it is first met.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._free = free_sizes(analysis)
        self._meanings: dict[str, Dim] = {str(size): size for size in self._free}

    def refutes(self, info: ValueInfoProto, fact: Fact) -> bool:
        stated, found = _unwrapped(info.type), _unwrapped(fact.to_type())
        if stated.HasField("sequence_type") and found.HasField("sequence_type"):
            items = [ValueInfoProto(type=kind.sequence_type.elem_type) for kind in (stated, found)]
            return _types_differ(*(item.type for item in items)) or not are_shapes_compatible(
                *map(protos.declared_shape, items)
            )
        if _types_differ(stated, found):
            return True
        sizes = zip(protos.declared_shape(info) or (), fact.shape or (), strict=False)
        return has_stale_shape(info, fact, self._free) or any(
            isinstance(name, str) and self._differ(self._meanings.setdefault(name, size), size) for name, size in sizes
        )

    def _differ(self, a: Dim, b: Dim) -> bool:
        """Two sizes that the analysis could not work out may well be equal."""
        return a != b and symbols_in(a) - self._free == symbols_in(b) - self._free


def _unwrapped(kind: TypeProto) -> TypeProto:
    """A plain value may stand where an optional one is declared."""
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def _types_differ(stated: TypeProto, found: TypeProto) -> bool:
    kinds = {kind.WhichOneof("value") for kind in (stated, found)}
    elements = {kind.tensor_type.elem_type for kind in (stated, found)}
    return len(kinds - {None, "sparse_tensor_type"}) > 1 or len(elements - {0}) > 1
