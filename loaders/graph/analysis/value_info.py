"""Updating a model's declared types and shapes (`value_info`, inputs and outputs) from an analysis."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TypeProto, ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.shape_comparison import are_shapes_compatible
from onnxchain.loaders.graph.analysis.shape_inference import Analysis, Assumptions
from onnxchain.loaders.graph.analysis.symbolic_dims import Dim, Shape, contradicts, symbols_in
from onnxchain.loaders.graph.analysis.tensor_info import TensorInfo
from onnxchain.loaders.graph.ir import Index, Port, Tensor, edits

TRUST_DECLARATIONS = Assumptions(names_are_sizes=True, declared_shapes=True)
"""Assumptions for describing a model. They are not safe for transformations that fold the results into it."""


def make_value_info(tensor: Tensor, inferred: TensorInfo) -> ValueInfoProto:
    """Return a `ValueInfoProto` with the inferred type. Other fields of an existing declaration are kept."""
    old = tensor.scope.declared(tensor)
    info = ValueInfoProto(name=tensor.name) if old is None else protos.clone(old)
    if inferred.is_typed:
        info.type.CopyFrom(inferred.to_type())
        if old is not None and old.type.denotation:
            info.type.denotation = old.type.denotation
    return info


def output_ports(index: Index, tensors: Sequence[Tensor]) -> list[Port]:
    """Return output ports for tensors of the main graph. A tensor that is already an output keeps its declaration."""
    ports = {port.tensor: port for port in index.main.output_ports}
    if new := [tensor for tensor in tensors if tensor not in ports]:
        analysis = Analysis(index, TRUST_DECLARATIONS)
        ports |= {tensor: Port(tensor, make_value_info(tensor, analysis[tensor])) for tensor in new}
    return [ports[tensor] for tensor in tensors]


def declare_all(analysis: Analysis) -> list[Tensor]:
    """Declare the inferred type and shape of every computed tensor.

    Returns the tensors of the main graph whose shape is unknown.
    """
    main = analysis.index.main
    unknown = []
    for scope in main.walk():
        for tensor in (tensor for node in scope.sorted_nodes() for tensor in node.outputs if tensor):
            inferred = analysis[tensor]
            if inferred.is_typed and not tensor.is_output:
                edits.set_value_info(tensor, make_value_info(tensor, inferred))
            if scope is main and inferred.shape is None and inferred.container is None:
                unknown.append(tensor)
        for port in scope.output_ports:
            _complete(port.info, analysis[port.tensor], analysis.free_sizes)
            edits.set_value_info(port.tensor, None)
    return unknown


def refresh_outputs(index: Index) -> None:
    """Update the declarations of the graph outputs after the inputs have changed."""
    analysis = Analysis(index, Assumptions(names_are_sizes=True))
    for port in index.main.output_ports:
        inferred, declared = analysis[port.tensor], protos.declared_shape(port.info)
        if inferred.shape is None and declared is not None:
            protos.set_shape(port.info, [None] * len(declared))
        elif inferred.dtype:
            port.info.type.CopyFrom(make_value_info(port.tensor, inferred).type)


def forget_shapes(index: Index, types_too: bool = False) -> None:
    """Drop the shapes that are declared inside a model, and with `types_too` the element types as well.

    The types of custom ops' outputs are always kept, since they cannot be inferred again.
    """
    for scope in index.main.walk():
        for tensor, info in list(scope.value_info.items()):
            if tensor.is_stored or (types_too and tensor.producer is not None and not tensor.producer.domain):
                edits.set_value_info(tensor, None)
            else:
                info.type.CopyFrom(protos.without_shapes(info.type))
        if scope.owner is not None:
            # Backends need the ranks here, and the sizes of a Loop's counter and condition.
            is_loop = scope.owner.op == "Loop"
            for port in scope.input_ports[2 if is_loop else 0 :] + scope.output_ports[1 if is_loop else 0 :]:
                if shape := protos.declared_shape(port.info):
                    protos.set_shape(port.info, [None] * len(shape))


def _complete(info: ValueInfoProto, inferred: TensorInfo, free: set[Dim]) -> None:
    """Fill the gaps in an output's declaration. What is already declared is kept, unless it is stale."""
    declared = protos.declared_shape(info)
    if not inferred.is_typed or (inferred.shape is None and info.HasField("type")):
        return
    if declared is None or inferred.shape is None or len(declared) != len(inferred.shape):
        info.type.CopyFrom(inferred.to_type())
        return
    sizes = list(declared)
    for axis, dim in enumerate(inferred.shape):
        if sizes[axis] is None or isinstance(dim, int) or contradicts(sizes[axis], dim, free):
            sizes[axis] = dim if isinstance(dim, int) else str(dim)
    protos.set_shape(info, sizes)


def reconcile_declarations(analysis: Analysis, outputs: bool = False) -> int:
    """Drop each `value_info` that the analysis proves wrong, and return how many were dropped.

    A backend refuses a model that declares a wrong type, and may plan its memory from a wrong shape. With `outputs`,
    wrong declarations of graph outputs are corrected too.
    """
    checker = DeclarationChecker(analysis)
    dropped = 0
    for scope in analysis.index.main.walk():
        for port in scope.output_ports if outputs else ():
            if checker.is_stale(port.info, port.tensor):
                port.info = _corrected(port.tensor, port.info, analysis[port.tensor])
        for tensor, info in list(scope.value_info.items()):
            if tensor.is_defined and checker.is_stale(info, tensor):
                del scope.value_info[tensor]
                scope.index.edited = True
                dropped += 1
    return dropped


class DeclarationChecker:
    """Decides which declared types and shapes an analysis proves wrong.

    If the analysis assumes that dimensions of the same name are equal, so does the checker, because backends reuse
    buffers on that assumption. The first declaration checked then binds a name to a size, and later ones must agree.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._free = analysis.free_sizes
        self._size_by_name: dict[str, Dim] = {str(size): size for size in self._free}

    def is_stale(self, info: ValueInfoProto, tensor: Tensor) -> bool:
        """Whether a declaration gives a tensor a different type, rank or size from the inferred one."""
        inferred = self._analysis[tensor]
        stated, found = _unwrapped(info.type), _unwrapped(inferred.to_type())
        if stated.HasField("sequence_type") and found.HasField("sequence_type"):
            items = [ValueInfoProto(type=kind.sequence_type.elem_type) for kind in (stated, found)]
            shapes = map(protos.declared_shape, items)
            return _types_differ(*(item.type for item in items)) or not are_shapes_compatible(*shapes)
        return _types_differ(stated, found) or self._shapes_differ(protos.declared_shape(info), inferred.shape)

    def _shapes_differ(self, declared: Sequence[int | str | None] | None, found: Shape | None) -> bool:
        if declared is None or found is None:
            return False
        if len(declared) != len(found):
            return True
        sizes = list(zip(declared, found, strict=True))
        if any(contradicts(stated, size, self._free) for stated, size in sizes):
            return True
        names = [(name, size) for name, size in sizes if isinstance(name, str)]
        return self._analysis.assumptions.names_are_sizes and any(self._is_bound_to_other_size(*pair) for pair in names)

    def _is_bound_to_other_size(self, name: str, size: Dim) -> bool:
        bound_size = self._size_by_name.setdefault(name, size)
        # Two sizes that the analysis could not infer may still be equal.
        return bound_size != size and symbols_in(bound_size) - self._free == symbols_in(size) - self._free


def _unwrapped(kind: TypeProto) -> TypeProto:
    """Strip the optional wrapper from a type, since a plain value is allowed where an optional one is declared."""
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def _types_differ(stated: TypeProto, found: TypeProto) -> bool:
    kinds = {kind.WhichOneof("value") for kind in (stated, found)}
    elements = {kind.tensor_type.elem_type for kind in (stated, found)}
    return len(kinds - {None, "sparse_tensor_type"}) > 1 or len(elements - {0}) > 1


def _corrected(tensor: Tensor, old: ValueInfoProto, inferred: TensorInfo) -> ValueInfoProto:
    if inferred.container is not None:
        return make_value_info(tensor, inferred.type_alone())
    if inferred.shape is not None or not old.type.HasField("tensor_type"):
        return make_value_info(tensor, inferred)
    info = protos.clone(old)
    info.type.tensor_type.elem_type = inferred.dtype
    return info
