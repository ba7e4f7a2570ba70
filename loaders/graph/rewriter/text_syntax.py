"""Parsing a few nodes in ONNX's text syntax, with or without a graph header such as `(x) => (y)`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, ValueInfoProto, helper, parser

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph import protos

OTHER_ATTRIBUTES = "_"
"""The wildcard attribute name, as in `_=@others`. It matches all attributes that a node does not list."""

_HEADER = re.compile(r"[^=]*=>")
_COMMENT_OR_STRING = re.compile(r'"(?:[^"\\]|\\.)*"|#.*')
_POSITION = re.compile(r"line: (\d+) column: \d+\)\]\s*Error context:.*?\n(.*)", re.DOTALL)


@dataclass(frozen=True)
class Snippet:
    """The parsed text of a pattern or a replacement."""

    nodes: list[NodeProto]
    """The nodes in order. The initializers of a header come first, as Constant nodes."""
    inputs: list[ValueInfoProto] | None
    """The inputs that the header declares. None without a header."""
    outputs: list[str] | None
    """The outputs that the header declares. None without a header."""

    @property
    def made(self) -> list[str]:
        """The names of the tensors that the nodes produce."""
        return [name for node in self.nodes for name in node.output if name]

    @property
    def read(self) -> set[str]:
        """The names of the tensors that the nodes read."""
        return {name for node in self.nodes for name in node.input}

    @property
    def free(self) -> list[str]:
        """The names of the tensors that the nodes read but do not produce."""
        made = {"", *self.made}
        return list(dict.fromkeys(name for node in self.nodes for name in node.input if name not in made))


def parse_snippet(text: str, what: str) -> Snippet:
    """Parse and validate a snippet. `what` names the text in error messages, such as "pattern"."""
    bare = _COMMENT_OR_STRING.sub(lambda found: "" if found[0].startswith("#") else '"s"', text)
    has_header = bool(_HEADER.match(bare))
    # ONNX's parser stops at the closing brace, and would silently drop what follows.
    if bare.count("{") != bare.count("}") or (has_header and not bare.rstrip().endswith("}")):
        raise InputError(f"cannot read the {what}: its braces do not enclose its nodes.")
    graph = _parse(text, has_header, what)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    inputs = list(graph.input) if has_header else None
    outputs = [info.name for info in graph.output] if has_header else None
    snippet = Snippet(constants + list(graph.node), inputs, outputs)
    _check(snippet, what)
    return snippet


def _parse(text: str, has_header: bool, what: str) -> GraphProto:
    header = ("rule " if text.lstrip().startswith("(") else "") if has_header else "rule () => () {"
    try:
        return parser.parse_graph(header + text + ("" if has_header else "\n}"))
    except (parser.ParseError, ValueError, IndexError) as error:
        message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else one_line(error)
        if not (found := _POSITION.search(message)):
            raise InputError(f"cannot read the {what}: {message}") from error
        lines = text.splitlines() or [""]
        number = min(int(found[1]), len(lines))
        reason = " ".join(found[2].split())
        raise InputError(f"cannot read line {number} of the {what}, {lines[number - 1].strip()!r}: {reason}") from error


def _check(snippet: Snippet, what: str) -> None:
    known = {"", *(snippet.free if snippet.inputs is None else (info.name for info in snippet.inputs))}
    for node in snippet.nodes:
        if any(protos.subgraphs(node)):
            raise InputError(f"the {what} defines a subgraph of {node.op_type} inline. Refer to one as `body=@body`.")
        for name in node.input:
            if name not in known:
                raise InputError(f"the {what} reads {name!r} before it is defined.")
        for name in filter(None, node.output):
            if name in known:
                raise InputError(f"the {what} defines {name!r} twice.")
            known.add(name)
    for name in snippet.outputs or ():
        if name not in known:
            raise InputError(f"the {what} does not define its output {name!r}.")
