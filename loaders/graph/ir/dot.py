"""Drawing a model in Graphviz's DOT language."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.ir.core import Index, Node, Scope, Tensor

_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"} | dict.fromkeys([*range(32), 127], " ")
_MAX_LABEL_LENGTH = 200


def to_dot(index: Index) -> str:
    """Return a drawing of a model in the DOT language, without reading any weight.

    Nodes are boxes, inputs and outputs are ovals, initializers are notes, and subgraphs are clusters.
    """
    drawing = _Drawing()
    lines = [
        "digraph model {",
        '  node [shape=box, fontname="Helvetica"];',
        '  edge [fontname="Helvetica", fontsize=9];',
    ]
    lines += drawing.scope(index.main, "  ")
    return "\n".join([*lines, *drawing.edges, "}", ""])


class _Drawing:
    """Generates the DOT statements for scopes and nodes, and collects the edges."""

    def __init__(self) -> None:
        self.edges: list[str] = []
        """Edges are written last, because Graphviz puts a node in the cluster that first mentions it."""
        self._ids: dict[object, int] = {}
        self._cluster_numbers = itertools.count()

    def scope(self, scope: Scope, indent: str) -> Iterator[str]:
        for tensor in scope.tensors.values():
            if tensor.producer is None and (tensor.is_defined or tensor.is_used):
                style = "oval" if tensor.is_fed else "note" if tensor.is_stored else "oval, color=red"
                yield f"{indent}{self._id(tensor)} [label={_label(tensor.name, _type_text(tensor))}, shape={style}];"
        for node in scope.nodes:
            yield from self._node(node, indent)
        for port in scope.output_ports:
            label = _label(port.tensor.name, _type_text(port.tensor))
            yield f"{indent}{self._id(port)} [label={label}, shape=oval, peripheries=2];"
            self._edge(port.tensor, port, "")
            if scope.owner is not None:
                self.edges.append(f"  {self._id(port)} -> {self._id(scope.owner)} [style=dashed];")

    def _node(self, node: Node, indent: str) -> Iterator[str]:
        yield f"{indent}{self._id(node)} [label={_label(node.op, node.name)}];"
        for tensor in filter(None, node.inputs):
            self._edge(tensor, node, tensor.name if tensor.producer else "")
        for inner in node.subgraphs:
            yield f"{indent}subgraph cluster_{next(self._cluster_numbers)} {{"
            yield f"{indent}  label={_label(node.name or node.op, inner.attribute)};"
            yield from self.scope(inner, indent + "  ")
            yield f"{indent}}}"

    def _edge(self, tensor: Tensor, reader: object, text: str) -> None:
        label = f" [label={_label(text)}]" if text else ""
        self.edges.append(f"  {self._id(tensor.producer or tensor)} -> {self._id(reader)}{label};")

    def _id(self, thing: object) -> str:
        return f"n{self._ids.setdefault(thing, len(self._ids))}"


def _label(*lines: str) -> str:
    """Join lines into a DOT label, truncated if long and escaped so that Graphviz shows them literally."""
    cut = (line if len(line) <= _MAX_LABEL_LENGTH else f"{line[:_MAX_LABEL_LENGTH]}..." for line in lines if line)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in cut) + '"'


def _type_text(tensor: Tensor) -> str:
    if (stored := tensor.initializer) is not None:
        return dtypes.name_of(stored.data_type) + dtypes.shape_text(stored.dims)
    info = tensor.scope.declared(tensor)
    return protos.type_text(info) if info and info.HasField("type") else ""
