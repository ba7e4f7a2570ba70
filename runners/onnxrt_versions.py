"""The oldest ONNX Runtime that runs a model, by a table of what each release's CPU provider first had."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Node, find_schema, stored_value
from onnxchain.loaders.graph.passes import inline_functions

_Table = Mapping[str, Mapping[str, str]]
_OWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class OldestRuntime:
    """A release of ONNX Runtime, and what rules out those before it."""

    version: str | None
    """None if no known release runs the model."""
    reason: str | None
    """None for the oldest known release, so that a still older one may do."""


def oldest_runtime(graph: Graph) -> OldestRuntime:
    """Return the first release whose CPU provider has all that a model needs, and no known fault with it."""
    table: _Table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    found = OldestRuntime(table["opset 7"][""], None)
    for version, reason in _needs(graph, table):
        if version is None:
            return OldestRuntime(None, reason)
        if _numbers(version) > _numbers(found.version):
            found = OldestRuntime(version, reason)
    return found


def _numbers(version: str | None) -> list[int]:
    return [int(part) for part in str(version).split(".")]


def _needs(graph: Graph, table: _Table) -> Iterator[tuple[str | None, str]]:
    subjects = [f"opset {max(graph.opsets.get('', 7), 7)}", f"IR version {max(graph.header.ir_version, 3)}"]
    if "ai.onnx.ml" in graph.opsets:
        subjects.append(f"opset {graph.opsets['ai.onnx.ml']} of ai.onnx.ml")
    yield from ((table.get(subject, {}).get(""), subject) for subject in subjects)
    if graph.header.functions:
        graph = graph.copy()
        inline_functions(graph)
    analysis = Analysis(graph.index, TRUST_DECLARATIONS)
    for node in graph.nodes():
        if node.domain in _OWN_DOMAINS and node.op != "Constant":
            yield from _needs_of_node(node, analysis, table)
            yield from _needs_for_values(node, analysis)


def _needs_of_node(node: Node, analysis: Analysis, table: _Table) -> Iterator[tuple[str | None, str]]:
    schema = find_schema(node.op_type, analysis.index.opset(node.domain), node.domain)
    version = schema.since_version if schema else 1
    first = table.get(f"{node.op}-{version}", {})
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
    if not is_function:  # which is spelt out where it has no kernel
        yield first.get(""), node.op + (f" of opset {version}" if schema else "")
    tensors = [*node.inputs, *node.outputs]
    if schema:
        formals = [*zip(node.inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)]
        tensors = [tensor for tensor, formal in formals if len(formal.types) > 1]
    # Float16 runs without a kernel of its own, between Casts.
    types = {analysis[tensor].dtype for tensor in tensors if tensor} - {0, TensorProto.FLOAT16}
    features = {f"tensor({TensorProto.DataType.Name(each).lower()})": dtypes.name_of(each) for each in sorted(types)}
    features |= {f"attribute {name}": f"the attribute {name}" for name in node.attrs}
    features |= {f"input {n}": f"an input number {n}" for n, tensor in enumerate(node.inputs) if tensor}
    yield from ((first[key], f"{node.op} with {text}") for key, text in features.items() if key in first)


def _needs_for_values(node: Node, analysis: Analysis) -> Iterator[tuple[str, str]]:
    """Yield what no schema shows, because a release refuses only some values, or computes them wrongly."""
    if node.op == "com.microsoft::MatMulNBits" and (bits := node.attribute("bits", 4)) != 4:
        yield "1.22" if bits == 8 else "1.23", f"{node.op} with {bits} bits"
    elif node.op == "com.microsoft::MultiHeadAttention" and any(node.inputs[5:6]):
        yield "1.21", f"{node.op} with an attention bias, which older releases compute wrongly"
    elif node.op == "com.microsoft::GatherBlockQuantized" and analysis[node.inputs[0]].dtype == TensorProto.UINT8:
        scales = stored_value(node.inputs[2])
        if node.attribute("bits", 4) == 4 and any(node.inputs[3:]) and scales and scales.dims[-1] % 2:
            yield "1.27", "a 4-bit table with an odd number of blocks in a row, which older releases compute wrongly"
