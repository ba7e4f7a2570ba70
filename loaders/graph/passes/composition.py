"""Appending one model to another, without reading a weight."""

from __future__ import annotations

from collections.abc import Mapping

from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import are_shapes_compatible, forget_shapes
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Port, edits, find_schema
from onnxchain.loaders.graph.passes.checker import type_conflict
from onnxchain.loaders.graph.passes.function_inlining import inline_functions
from onnxchain.loaders.graph.passes.opset_change import raise_opset


def append_model(graph: Graph, other: Graph, connect: Mapping[str, str], prefix: str) -> None:
    """Add `other` to `graph`. `connect` maps outputs of `graph` to inputs of `other`, which is modified."""
    was_consistent = not (type_conflict(graph) or type_conflict(other))
    _align(graph, other)
    main, second = graph.index.main, other.index.main
    ports = {port.tensor.name: port for port in (*main.input_ports, *main.output_ports)}
    sources = {name: ports[output] for output, name in connect.items()}
    if not prefix:
        shared = (port for port in main.input_ports if not port.tensor.is_stored and port.tensor.name not in sources)
        sources |= {
            p.tensor.name: p for p in shared if p.tensor.name in [t.name for t in second.inputs if not t.is_stored]
        }
    links = {port.tensor: sources[port.tensor.name] for port in second.input_ports if port.tensor.name in sources}
    for port in (port for port in second.input_ports if port.tensor in links):
        _require_fit(links[port.tensor], port)
        if port.tensor.is_stored:
            edits.remove_initializer(port.tensor)
    edits.set_inputs(second, [port for port in second.input_ports if port.tensor not in links])
    graph.choose_outputs([port for port in main.output_ports if port.tensor.name not in connect])
    forget_shapes(other.index)  # a dimension's name may mean something else in the first model
    _separate_names(graph, other, prefix)

    joined, added = graph.skeleton(), other.skeleton()
    for tensor, source in links.items():
        joined.graph.node.add(op_type="Identity", input=[source.tensor.name], output=[tensor.name])
    for field in (
        "node",
        "initializer",
        "sparse_initializer",
        "input",
        "output",
        "value_info",
        "quantization_annotation",
    ):
        getattr(joined.graph, field).extend(getattr(added.graph, field))
    joined.functions.extend(function for function in added.functions if function not in joined.functions)
    joined.opset_import.extend(entry for entry in added.opset_import if entry.domain not in graph.opsets)
    known = {entry.key for entry in joined.metadata_props}
    joined.metadata_props.extend(entry for entry in added.metadata_props if entry.key not in known)
    joined.ir_version = max(joined.ir_version, added.ir_version)
    graph.weights.include(other.weights)
    graph.adopt(joined)
    for link in (graph.tensor(tensor.name) for tensor in links if not tensor.is_output):
        assert link.producer is not None
        value = link.producer.inputs[0]
        edits.remove_node(link.producer)
        edits.alias(link, value)
    if was_consistent and (conflict := type_conflict(graph)):
        raise InputError(f"the two models do not fit together: {conflict}")


def _align(graph: Graph, other: Graph) -> None:
    """Give both models the same opsets, and functions that do not clash."""
    for each in graph, other:
        edits.allow_unlisted_initializers(each.index)
        raise_opset(each, max(graph.opsets.get("", 0), other.opsets.get("", 0)) or 13, "to match the other model")
    own = {(function.domain, function.name, function.overload): function for function in graph.header.functions}
    if any(own.get((f.domain, f.name, f.overload), f) != f for f in other.header.functions):
        inline_functions(other)
    for domain in {*graph.opsets} & {*other.opsets}:
        lower, higher = sorted((graph, other), key=lambda each: each.opsets[domain])
        versions = lower.opsets[domain], higher.opsets[domain]
        for node in (node for node in lower.nodes() if node.domain == domain and versions[0] != versions[1]):
            old, new = (find_schema(node.op_type, version, domain) for version in versions)
            if not (old and new and not new.deprecated and set(node.attrs) <= set(new.attributes)):
                raise InputError(
                    f"{node} needs version {versions[0]} of {domain!r}, and the other model has {versions[1]}."
                )
        for entry in (entry for entry in lower.header.opset_import if entry.domain == domain):
            entry.version = versions[1]


def _require_fit(source: Port, target: Port) -> None:
    shapes = (
        [n if isinstance(n, int) else None for n in shape]
        if (shape := protos.declared_shape(p.info)) is not None
        else None
        for p in (source, target)
    )
    types = {protos.type_name(port.info.type) for port in (source, target)} - {"unknown"}
    if len(types) > 1 or not are_shapes_compatible(*shapes):
        raise InputError(
            f"cannot feed {source.tensor.name!r}, which is {protos.type_text(source.info)}, to the other model's input "
            f"{target.tensor.name!r}, which is {protos.type_text(target.info)}."
        )


def _separate_names(graph: Graph, other: Graph, prefix: str) -> None:
    """Rename what would clash. An inner tensor gives way to an input or an output."""
    first, second = graph.index, other.index
    if prefix:
        names = {name for scope in second.main.walk() for name, tensor in scope.tensors.items() if tensor.is_defined}
        edits.rename_all(second, {name: prefix + name for name in names})
    first.names |= second.names
    first.node_names |= second.node_names
    taken = {name: tensor for scope in reversed(list(first.main.walk())) for name, tensor in scope.tensors.items()}
    for tensor in [tensor for scope in second.main.walk() for tensor in scope.tensors.values() if tensor.name in taken]:
        is_public = [t.scope.owner is None and (t.is_input or t.is_output) for t in (taken[tensor.name], tensor)]
        if all(is_public):
            raise InputError(f"both models have an input or output {tensor.name!r}. Give a prefix.")
        edits.rename(taken[tensor.name] if is_public[1] else tensor, first.fresh_name(tensor.name))
    used = {node.name for node in graph.nodes()}
    for node in (node for node in other.nodes() if node.name):
        node.name = first.fresh_node_name(prefix + node.name) if prefix + node.name in used else prefix + node.name
    second.edited = True
