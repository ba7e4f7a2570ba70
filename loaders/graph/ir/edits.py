"""The operations that change a graph's structure. Each keeps the index consistent, including in subgraphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import NodeProto, TensorProto, ValueInfoProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.ir import attributes
from onnxchain.loaders.graph.ir.builder import insert_node
from onnxchain.loaders.graph.ir.core import Index, Node, Port, Scope, Tensor
from onnxchain.loaders.graph.ir.schemas import find_schema


def new_tensor(scope: Scope, stem: str) -> Tensor:
    """Create a tensor that nothing defines yet, with a unique name based on `stem`."""
    return scope.index.local(scope, scope.index.fresh_name(stem))


def add_node(
    scope: Scope,
    op_type: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | str],
    attrs: Mapping[str, Any] | None = None,
    *,
    name: str = "",
    domain: str = "",
) -> Node:
    """Add a node. Its outputs are tensors that nothing defines yet, or the names for new ones.

    An attribute whose value is None is left out. A domain that the model does not import yet gets version 1.
    """
    index = scope.index
    for tensor in inputs:
        _unshadow(tensor, scope)
    names = [output if isinstance(output, str) else output.name for output in outputs]
    for output in names:
        if output in scope.tensors and scope.tensors[output].is_defined:
            raise InputError(f"the graph already has a tensor {output!r}.")
    name = name or index.fresh_node_name(f"{names[0]}/{op_type}")
    proto = NodeProto(op_type=op_type, name=name, input=[t.name for t in inputs], output=names, domain=domain or None)
    if attrs:
        schema = find_schema(op_type, index.opset(domain) or 1, domain)
        proto.attribute.extend(
            attributes.encode(key, value, index.weights, attributes.declared_type(schema, key))
            for key, value in attrs.items()
            if value is not None
        )
    index.edited = True
    index.import_domain(domain)
    return insert_node(scope, proto)


def remove_node(node: Node) -> None:
    """Remove a node. Outputs that still have consumers are left undefined, and the caller must define them again."""
    node.scope.index.edited = True
    del node.scope.nodes[node]
    _disconnect(node)
    for tensor in node.outputs:
        if tensor.producer is node:
            tensor.producer = None


def set_input(node: Node, position: int, tensor: Tensor) -> None:
    """Replace the input of a node at `position`."""
    _unshadow(tensor, node.scope)
    old, node.inputs[position] = node.inputs[position], tensor
    node.proto.input[position] = tensor.name
    if old not in node.inputs:
        old.readers.pop(node, None)
    if tensor:
        tensor.readers[node] = None
    node.mark_edited()


def remove_input(node: Node, position: int) -> None:
    """Remove the input of a node at `position`. Later inputs shift left."""
    set_input(node, position, node.scope.index.omitted)
    del node.inputs[position], node.proto.input[position]


def set_node_inputs(node: Node, tensors: Sequence[Tensor | None]) -> None:
    """Replace all inputs of a node. None stands for an optional input that is left out."""
    omitted = node.scope.index.omitted
    count = max((position + 1 for position, tensor in enumerate(tensors) if tensor), default=0)
    while node.inputs:
        remove_input(node, len(node.inputs) - 1)
    for position, tensor in enumerate(tensors[:count]):
        node.inputs.append(omitted)
        node.proto.input.append("")
        set_input(node, position, tensor or omitted)


def set_output(node: Node, position: int, tensor: Tensor) -> None:
    """Replace the output of a node at `position`. The previous output tensor is left undefined."""
    node.outputs[position].producer = None
    node.outputs[position] = tensor
    node.proto.output[position] = tensor.name
    if tensor:
        tensor.producer = node
    node.mark_edited()


def add_output(node: Node, tensor: Tensor) -> None:
    """Give a node one more output: a tensor that nothing defines yet."""
    node.outputs.append(tensor)
    node.proto.output.append(tensor.name)
    set_output(node, len(node.outputs) - 1, tensor)


def redirect(old: Tensor, new: Tensor, readers: Iterable[Node] | None = None) -> None:
    """Make all consumers of `old`, or only the given `readers`, read `new` instead."""
    for node in list(old.readers if readers is None else readers):
        for position, tensor in enumerate(node.inputs):
            if tensor is old:
                set_input(node, position, new)


def alias(old: Tensor, new: Tensor, keep_name: bool = False) -> None:
    """Give `old`, which has lost its producer, the value of `new`.

    Normally the consumers of `old` are redirected to `new`. A graph output keeps its name: the producer of `new`
    outputs it directly if possible, and otherwise an Identity node is added. With `keep_name`, any other tensor also
    keeps its name if the producer of `new` can output it directly.
    """
    if (old.is_output or keep_name) and new.producer is not None and can_take_over(old, new):
        set_output(new.producer, new.producer.outputs.index(new), old)
        redirect(new, old)
    elif old.is_output:
        add_node(old.scope, "Identity", [new], [old])
    else:
        redirect(old, new)


def can_take_over(output: Tensor, source: Tensor) -> bool:
    """Whether the producer of `source` can produce `output` instead, so that no Identity node is needed."""
    return source.producer is not None and source.scope is output.scope and not source.is_output


def set_initializer(tensor: Tensor, value: TensorProto) -> None:
    """Define a tensor as an initializer, or replace an initializer's value. `value` is stored without a copy."""
    index = tensor.scope.index
    index.edited = True
    if not tensor.is_input:
        allow_unlisted_initializers(index)
    value.name = tensor.name
    tensor.initializer, tensor.sparse = value, None
    tensor.scope.stored[tensor] = None
    # ONNX would trust a `value_info` without a shape over the initializer itself, and misread the value.
    if (info := tensor.scope.value_info.get(tensor)) and not info.type.tensor_type.HasField("shape"):
        set_value_info(tensor, None)


def set_constant(tensor: Tensor, value: TensorProto) -> None:
    """Replace the value of a constant, whether it is an initializer or the output of a Constant node."""
    if tensor.producer is None:
        set_initializer(tensor, value)
    else:
        tensor.producer.proto.ClearField("attribute")
        tensor.producer.attrs["value"] = value


def add_constant(scope: Scope, stem: str, value: TensorProto) -> Tensor:
    """Add an initializer with a unique name based on `stem`."""
    tensor = new_tensor(scope, stem)
    set_initializer(tensor, value)
    return tensor


def remove_initializer(tensor: Tensor) -> None:
    """Remove an initializer. Also remove it from the inputs if it is listed there only because IR 3 requires that."""
    scope = tensor.scope
    scope.index.edited = True
    if tensor.is_input and not tensor.is_fed:
        scope.input_ports = [port for port in scope.input_ports if port.tensor is not tensor]
        tensor.is_input = False
    del scope.stored[tensor]
    tensor.initializer = tensor.sparse = None


def set_inputs(scope: Scope, ports: Iterable[Port]) -> None:
    """Replace the input list of a graph or subgraph."""
    scope.index.edited = True
    ports = list(ports)
    for port in scope.input_ports:
        port.tensor.is_input = False
    scope.input_ports = ports
    for port in ports:
        port.tensor.is_input = True


def set_outputs(scope: Scope, ports: Iterable[Port]) -> None:
    """Replace the output list of a graph or subgraph."""
    scope.index.edited = True
    ports = list(ports)
    for port in scope.output_ports:
        port.tensor.output_count -= 1
    scope.output_ports = ports
    for port in ports:
        port.tensor.output_count += 1


def set_port(port: Port, tensor: Tensor) -> None:
    """Make a graph output return another tensor. The output takes that tensor's name."""
    tensor.scope.index.edited = True
    port.tensor.output_count -= 1
    port.tensor = tensor
    tensor.output_count += 1
    if tensor.scope.owner is not None:
        tensor.scope.owner.mark_edited()


def set_attribute(node: Node, name: str, value: Any) -> None:
    """Set an attribute, which becomes the node's last one. A value of None removes the attribute."""
    while name in node.attrs:
        del node.attrs[name]
    if value is not None:
        node.attrs[name] = value


def set_value_info(tensor: Tensor, info: ValueInfoProto | None) -> None:
    """Set or drop the `value_info` of a tensor."""
    scope = tensor.scope
    if info is not None:
        scope.value_info[tensor] = info
    elif scope.value_info.pop(tensor, None) is None:
        return
    scope.index.edited = True


def rename(tensor: Tensor, name: str) -> None:
    """Rename a tensor wherever it is defined or read. The new name must be free in the tensor's scope."""
    scope, old = tensor.scope, tensor.name
    scope.index.edited = True
    scope.index.names.add(name)
    del scope.tensors[old]
    scope.tensors[name] = tensor
    tensor.name = name
    if tensor.producer is not None:
        tensor.producer.proto.output[tensor.producer.outputs.index(tensor)] = name
    if tensor.initializer is not None:
        tensor.initializer.name = name
    if tensor.sparse is not None:
        tensor.sparse.values.name = name
    redirect(tensor, tensor)
    for annotation in scope.proto.quantization_annotation:
        if annotation.tensor_name == old:
            annotation.tensor_name = name
        for entry in annotation.quant_parameter_tensor_names:
            if entry.value == old:
                entry.value = name


def move_contents(inner: Scope, outer: Scope) -> None:
    """Move all nodes and tensors of a subgraph to an enclosing scope. The caller must resolve name clashes first."""
    outer.index.edited = True
    for tensor in inner.tensors.values():
        tensor.scope = outer
    for node in inner.nodes:
        node.scope = outer
    outer.tensors |= inner.tensors
    outer.nodes |= inner.nodes
    outer.stored |= inner.stored
    inner.nodes = {}


def sort_nodes(index: Index) -> None:
    """Put the nodes of every scope in topological order."""
    for scope in list(index.main.walk()):
        scope.nodes = dict.fromkeys(scope.sorted_nodes())
    index.edited = True


def make_results_unique(index: Index) -> None:
    """Rename the node outputs in subgraphs whose names an enclosing graph also defines.

    Such a name is valid while the enclosing graph defines it only after the subgraph, but an edit or a new node order
    can break that.
    """
    for scope in index.main.walk():
        if outer := scope.parent:
            for tensor in list(scope.tensors.values()):
                if tensor.producer and (other := outer.find(tensor.name)) and other.is_defined:
                    rename(tensor, index.fresh_name(tensor.name))


def _unshadow(tensor: Tensor, reader: Scope) -> None:
    """Rename any tensors that would shadow `tensor` in a scope that is about to read it."""
    scope: Scope | None = reader
    while scope is not None and scope is not tensor.scope:
        if shadowing := scope.tensors.get(tensor.name):
            rename(shadowing, scope.index.fresh_name(shadowing.name))
        scope = scope.parent


def _disconnect(node: Node) -> None:
    for tensor in node.inputs:
        tensor.readers.pop(node, None)
    for scope in node.subgraphs:
        set_outputs(scope, [])
        for inner in scope.nodes:
            _disconnect(inner)


def allow_unlisted_initializers(index: Index) -> None:
    """Upgrade an older model to IR 4, where initializers need not be listed as inputs.

    The initializers are removed from the input lists, because IR 4 would treat them as defaults that can be overridden.
    """
    if index.model.ir_version < 4:
        for scope in index.main.walk():
            set_inputs(scope, [port for port in scope.input_ports if port.tensor.is_fed])
        index.model.ir_version = 4


def rename_all(index: Index, names: Mapping[str, str]) -> None:
    """Rename tensors in every scope at once, so that names can be swapped. If one name is refused, none changes."""
    scopes = list(index.main.walk())

    def defined(name: str) -> list[Tensor]:
        return [scope.tensors[name] for scope in scopes if name in scope.tensors and scope.tensors[name].is_defined]

    moving = {old: defined(old) for old in names}
    taken: set[str] = set()
    for old, new in names.items():
        if not moving[old]:
            known = (name for scope in scopes for name, tensor in scope.tensors.items() if tensor.is_defined)
            raise InputError(f"unknown tensor {old!r}.{did_you_mean(old, known)}")
        others = [] if new in names else [scope.tensors[new] for scope in scopes if new in scope.tensors]
        if not new or new in taken or any(tensor.is_defined or tensor.is_used for tensor in others):
            raise InputError(f"cannot rename {old!r} to {new!r}: that name is {'taken' if new else 'empty'}.")
        taken.add(new)
    index.names.update(taken)
    for tensor in (tensor for tensors in moving.values() for tensor in tensors):
        rename(tensor, index.fresh_name("renaming"))
    for old, new in names.items():
        for tensor in moving[old]:
            rename(tensor, new)
