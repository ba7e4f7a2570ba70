"""An encoder and a decoder as one graph, which is saved and run as two.

Each input that the decoder takes from the encoder is the output of a *link*. That is a node of an op which no step
knows, so nothing is fused, folded or shared across it. Where the graph leaves onnxchain whole, a link is an Identity.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnx import ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits, eliminate_dead_code


@dataclass(frozen=True)
class Parts:
    encoder: Graph
    decoder: Graph
    links: Mapping[str, str]
    """For each input of the decoder that is linked, the encoder's output or input that it takes."""


def has_parts(graph: Graph) -> bool:
    return protos.LINK_DOMAIN in graph.opsets and bool(_links(graph))


def link_parts(graph: Graph, links: Mapping[str, str]) -> None:
    """Feed some inputs of a graph with two unconnected parts from the named outputs or inputs of its other part."""
    main = graph.index.main
    ports = {port.tensor.name: port for port in (*main.input_ports, *main.output_ports)}
    edits.set_inputs(main, [port for port in main.input_ports if port.tensor.name not in links])
    edits.set_outputs(main, [port for port in main.output_ports if port.tensor.name not in links.values()])
    for target, source in links.items():
        attributes = {"source": source, "target": target, "type": ports[target].info.type}
        attributes["source_type"] = ports[source].info.type
        tensors = [ports[source].tensor], [ports[target].tensor]
        edits.add_node(main, "Link", *tensors, attributes, domain=protos.LINK_DOMAIN)


def split_parts(graph: Graph) -> Parts:
    """Return the two models. An output of the whole goes to the encoder if the links need the node that makes it."""
    encoder, decoder = graph.copy(), graph.copy()
    main, links = encoder.index.main, {}
    own = set(main.sorted_nodes(filter(None, (link.inputs[0].producer for link in _links(encoder)))))
    outputs = [port for port in main.output_ports if port.tensor.producer in own]
    taken = {port.tensor.name for port in outputs}
    for link in _links(encoder):
        source = link.inputs[0]
        if not (source.is_input or source.is_output):
            _name(source, link.attribute("source"))
            outputs.append(Port(source, ValueInfoProto(name=source.name, type=link.attribute("source_type"))))
        links[link.attribute("target")] = source.name
    edits.set_outputs(main, outputs)
    main = decoder.index.main
    edits.set_outputs(main, [port for port in main.output_ports if port.tensor.name not in taken])
    inputs = list(main.input_ports)
    for link in _links(decoder):
        edits.remove_node(link)
        edits.set_value_info(target := link.outputs[0], None)
        _name(target, link.attribute("target"))
        inputs.append(Port(target, ValueInfoProto(name=target.name, type=link.attribute("type"))))
    edits.set_inputs(main, inputs)
    for part in encoder, decoder:
        eliminate_dead_code(main := part.index.main)
        edits.set_inputs(main, [port for port in main.input_ports if port.tensor.is_used])
        part.adopt(protos.without_links(part.skeleton()))
    return Parts(encoder, decoder, links)


def _links(graph: Graph) -> list[Node]:
    return [node for node in graph.index.main.nodes if node.domain == protos.LINK_DOMAIN]


def _name(tensor: Tensor, name: str) -> None:
    if (other := tensor.scope.tensors.get(name)) is not tensor:
        if other is not None:
            edits.rename(other, tensor.scope.index.fresh_name(name))
        edits.rename(tensor, name)
