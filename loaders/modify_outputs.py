"""`ModifyOutputs`: choose which tensors are a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.loaders.graph.passes import inline_invalid_branches
from onnxchain.name_patterns import matching

MARK_ALL: Final = "mark-all"
"""Pass this as the `outputs` of `ModifyOutputs` to make every tensor that the main graph computes an output."""


@dataclass(frozen=True)
class ModifyOutputs(Transform):
    """Choose which tensors are the model's outputs. Nodes that become unused are kept; `FoldConstants` removes them."""

    outputs: Sequence[str] | Literal["all", "mark-all"] | None = None
    """The new outputs, as names or glob patterns such as `conv_*`. `MARK_ALL` (in YAML, `all`) keeps the current
    outputs and adds every computed tensor."""
    exclude_outputs: Sequence[str] | None = None
    """Names or glob patterns of tensors to exclude from the outputs."""
    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""
    mark_types: Sequence[str] | None = None
    """Op types (case-insensitive) whose results are added to the outputs."""

    def transform(self, graph: Graph) -> None:
        main = graph.index.main
        wanted = main.outputs
        optional = []
        if self.outputs in (MARK_ALL, "all"):
            optional = [tensor for node in main.nodes if node.op != "Constant" for tensor in node.outputs if tensor]
        elif self.outputs is not None:
            wanted = _select(graph, self.outputs)
        wanted += _outputs_of_op_types(graph, self.mark_types)

        excluded = set(_select(graph, self.exclude_outputs))
        required = set(wanted)
        ports = output_ports(graph.index, [t for t in dict.fromkeys(wanted + optional) if t not in excluded])
        ports = [port for port in ports if port.tensor in required or not protos.is_container(port.info)]
        if not ports:
            raise InputError("the model would have no outputs left.")
        graph.choose_outputs(ports)
        inline_invalid_branches(graph)


modify_outputs = immediate(ModifyOutputs)


def _select(graph: Graph, patterns: Iterable[str] | None) -> list[Tensor]:
    """Return the main graph's tensors that match the names or glob patterns. An entry without a match is an error."""
    names = {name: None for name, tensor in graph.index.main.tensors.items() if tensor.is_defined}
    return [graph.tensor(name) for pattern in as_list(patterns) for name in matching(pattern, names) or [pattern]]


def _outputs_of_op_types(graph: Graph, op_types: Iterable[str] | None) -> list[Tensor]:
    nodes = graph.index.main.nodes
    present = {node.op_type.lower(): node.op_type for node in nodes}
    for op_type in as_list(op_types):
        if op_type.lower() not in present:
            raise InputError(f"the main graph has no {op_type!r} node.{did_you_mean(op_type, present.values())}")
    chosen = {op_type.lower() for op_type in as_list(op_types)}
    return [tensor for node in nodes if node.op_type.lower() in chosen for tensor in node.outputs if tensor]
