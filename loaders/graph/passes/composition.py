"""Appending one model to another, without reading a weight."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxchain.errors import InputError, did_you_mean, listed
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, are_shapes_compatible, forget_shapes
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Port, Tensor, edits, find_schema
from onnxchain.loaders.graph.passes.checker import type_conflict
from onnxchain.loaders.graph.passes.function_inlining import inline_functions
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.opset_change import raise_opset

_WORD = re.compile(r"[A-Za-z_]\w*")


@dataclass(frozen=True)
class Wiring:
    """Where each input of the second of two models comes from."""

    links: Mapping[str, str]
    """The first model's output for each connected input."""
    inputs: Mapping[str, str]
    """The name that each other input has in the whole. That of an input of the first model means that it is shared."""
    prefix: str


def plan_wiring(graph: Graph, other: Graph, connect: Mapping[str, str | Sequence[str]] | None, prefix: str) -> Wiring:
    """Decide how `other` follows `graph`, or raise `InputError`. Neither is modified."""
    links, inputs = _links(graph, other, connect), dict[str, str]()
    own = {port.tensor.name: port for port in graph.index.main.input_ports if not port.tensor.is_stored}
    outputs = {port.tensor.name: port for port in graph.index.main.output_ports}
    ports = other.index.main.input_ports
    joined = dict(pair for p in ports if p.tensor.name in links for pair in _sizes(outputs[links[p.tensor.name]], p))
    for port in (port for port in ports if port.tensor.name not in links):
        name = port.tensor.name
        inputs[name] = prefix + name
        # A decoder has one name for the encoder's length, and another for that of its own `input_ids`.
        pairs = _sizes(own[name], port)[1:] if name in own and not prefix else []
        if any(isinstance(a, str) and isinstance(b, str) and joined.get(a, b) != b for a, b in pairs):
            inputs[name] = _unused(name, graph.index.names | other.index.names)
    return Wiring(links, inputs, prefix)


def _links(graph: Graph, other: Graph, connect: Mapping[str, str | Sequence[str]] | None) -> dict[str, str]:
    outputs = [tensor.name for tensor in graph.index.main.outputs]
    inputs = [tensor.name for tensor in other.index.main.inputs if tensor.is_fed]
    required = [tensor.name for tensor in other.index.main.inputs if not tensor.is_stored]
    if connect is None and not (connect := {name: name for name in outputs if name in inputs}):
        if not len(outputs) == len(required) == 1:
            raise InputError(
                f"give connect, to lead any of the outputs {listed(outputs)} to inputs {listed(required)}. "
                "An empty one puts the models side by side."
            )
        connect = {outputs[0]: required[0]}
    links: dict[str, str] = {}
    for output, names in connect.items():
        if output not in outputs:
            raise InputError(f"the first model has no output {output!r}.{did_you_mean(output, outputs)}")
        for name in [names] if isinstance(names, str) else names:
            if name not in inputs:
                raise InputError(f"the other model has no input {name!r}.{did_you_mean(name, inputs)}")
            if links.setdefault(name, output) != output:
                raise InputError(f"connect leads two outputs to the input {name!r}.")
    return links


def _sizes(first: Port, second: Port) -> list[tuple[int | str | None, int | str | None]]:
    """Return the declared sizes of two tensors, axis by axis."""
    return list(zip(protos.declared_shape(first.info) or (), protos.declared_shape(second.info) or (), strict=False))


def _unused(name: str, taken: set[str]) -> str:
    return next(new for number in itertools.count(2) if (new := f"{name}_{number}") not in taken)


def append_model(graph: Graph, other: Graph, wiring: Wiring) -> None:
    """Add `other`, which is modified, to `graph`."""
    was_consistent = not (type_conflict(graph) or type_conflict(other))
    _align(graph, other)
    main, second = graph.index.main, other.index.main
    outputs = {port.tensor.name: port for port in main.output_ports}
    required = {port.tensor.name: port for port in main.input_ports if not port.tensor.is_stored}
    joints: list[tuple[Port, Port]] = []
    for port in second.input_ports:
        if (name := port.tensor.name) in wiring.links:
            joints.append((outputs[wiring.links[name]], port))
        elif wiring.inputs[name] != wiring.prefix + name:
            graph.warn(f"the other model's input {name!r} has other dimensions, and so becomes {wiring.inputs[name]!r}")
            edits.rename(port.tensor, wiring.inputs[name])
        elif not wiring.prefix and name in required and not port.tensor.is_stored:
            joints.append((required[name], port))
            text = f"both models take the input {name!r}, which is now one. Give a prefix to keep them apart"
            graph.warn(text) if wiring.links else graph.notes.append(text)
    for source, port in joints:
        _require_fit(source, port)
    _separate_dimensions(graph, other, joints)
    links = {port.tensor: _with_fixed_sizes(graph, source, port) for source, port in joints}
    for tensor in (tensor for tensor in links if tensor.is_stored):
        edits.remove_initializer(tensor)
    edits.set_inputs(second, [port for port in second.input_ports if port.tensor not in links])
    graph.choose_outputs([port for port in main.output_ports if port.tensor.name not in wiring.links.values()])
    forget_shapes(other.index)
    _separate_names(graph, other, wiring.prefix)
    _join(graph, other, links)
    if was_consistent and (conflict := type_conflict(graph)):
        raise InputError(f"the two models do not fit together: {conflict}")


def _join(graph: Graph, other: Graph, links: Mapping[Tensor, Tensor]) -> None:
    joined, added = graph.skeleton(), other.skeleton()
    for tensor, source in links.items():
        joined.graph.node.add(op_type="Identity", input=[source.name], output=[tensor.name])
    for field in (*protos.GRAPH_CONTENTS, "quantization_annotation"):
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


def _separate_dimensions(graph: Graph, other: Graph, joints: Sequence[tuple[Port, Port]]) -> None:
    """Name each dimension of `other` as the first model does where they are joined, and apart from it elsewhere."""
    ours, theirs = ([*each.index.main.input_ports, *each.index.main.output_ports] for each in (graph, other))
    taken, own = (
        {word for port in ports for size in protos.declared_shape(port.info) or () for word in _WORD.findall(str(size))}
        - {"None"}
        for ports in (ours, theirs)
    )
    new: dict[str, int | str] = {name: _unused(name, taken | own) for name in own & taken}
    for source, port in reversed(joints):
        new |= {name: size for name, size in _sizes(port, source) if isinstance(name, str) and size is not None}

    def renamed(size: str) -> int | str:
        return new.get(size) or _WORD.sub(lambda word: _as_term(new.get(word[0], word[0])), size)

    for port in theirs:
        if shape := protos.declared_shape(port.info):
            is_joined = any(port is each for _, each in joints)
            protos.set_shape(port.info, [renamed(n) if isinstance(n, str) and not is_joined else n for n in shape])
    other.index.edited = True


def _as_term(size: int | str) -> str:
    return str(size) if isinstance(size, int) or size.isidentifier() else f"({size})"


def _with_fixed_sizes(graph: Graph, source: Port, target: Port) -> Tensor:
    """Return the tensor for an input of the other model, such that the whole refuses the sizes that it did."""
    wanted = protos.declared_shape(target.info) or ()
    if not any(isinstance(size, int) and size > 0 for size in wanted):
        return source.tensor
    analysis, main = Analysis(graph.index, Assumptions(names_are_sizes=True)), graph.index.main
    found = analysis[source.tensor].shape or [None] * len(wanted)
    pairs = zip(found, wanted, strict=False)
    fixed: dict[object, int | str | None] = {
        own: size for own, size in pairs if isinstance(size, int) and size > 0 and not isinstance(own, int)
    }
    if fixed:
        graph.notes.append(f"the other model fixes sizes of {target.tensor.name!r}, and so the whole does too")
    for port in (*main.input_ports, *main.output_ports) if analysis.free_sizes.intersection(fixed) else ():
        stated, real = protos.declared_shape(port.info) or (), analysis[port.tensor].shape or ()
        if stated and len(stated) == len(real):
            protos.set_shape(port.info, [fixed.get(own, size) for size, own in zip(stated, real, strict=True)])
            graph.index.edited = True
    if analysis.free_sizes.issuperset(fixed):
        return source.tensor
    # Expand fails on any other size but 1, and Reshape on that.
    new, sizes = NodeBuilder(main, source.tensor.name), [n if isinstance(n, int) and n > 0 else 0 for n in wanted]
    expanded = new.op("Expand", source.tensor, new.constant([size or 1 for size in sizes]))
    return new.op("Reshape", expanded, new.op("Shape", source.tensor))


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
                raise InputError(f"{node} needs version {versions[0]} of {domain!r}, and the other has {versions[1]}.")
        for entry in (entry for entry in lower.header.opset_import if entry.domain == domain):
            entry.version = versions[1]


def _require_fit(source: Port, target: Port) -> None:
    shapes = (protos.declared_shape(port.info) for port in (source, target))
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
