"""The summary of a model that `onnxchain inspect` shows. Weights are read only if they look like copies."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import ValueInfoProto

from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.ir import constant_node_value, find_faults, is_dead
from onnxchain.loaders.graph.passes import blocked_folding, checker_error, transposed_copies, type_conflict
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES
from onnxchain.loaders.pretrained.folders import needs_export
from onnxchain.loaders.sources import open_model
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.input_roles import input_roles
from onnxchain.runners.onnxrt_versions import OldestRuntime, oldest_runtime
from onnxchain.runners.roles.outputs import output_roles
from onnxchain.runners.roles.role import Role
from onnxchain.runners.support import Unsupported, fallbacks, unsupported_nodes

FORMAT = 1


@dataclass(frozen=True)
class Value:
    """The name, type and declared shape of a tensor."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Input(Value):
    """A graph input. It has a default if an initializer has the same name."""

    has_default: bool


@dataclass(frozen=True)
class Weight(Value):
    """An initializer or a large Constant node, with the size of its data."""

    bytes: int


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A model's interface, ops, weights and problems."""

    format: int = FORMAT
    ir_version: int
    producer: str
    opsets: dict[str, int]
    metadata: dict[str, str]
    inputs: list[Input]
    outputs: list[Value]
    ops: dict[str, int]
    """The count of each op, the most common first."""
    functions: list[str]
    weights: list[Weight]
    """Initializers and large Constant nodes, the largest first."""
    problems: list[str]
    advice: list[str] = field(default_factory=list)
    """What a step could improve."""
    target: str | None = None
    unsupported: list[Unsupported] = field(default_factory=list)
    """What the runner `target` cannot run."""
    roles: dict[str, Role] = field(default_factory=dict)
    """What the inputs and outputs mean, as far as that is known without a run."""
    oldest_onnxruntime: OldestRuntime | None = None
    fallbacks: list[str] = field(default_factory=list)
    """What `target` leaves to the CPU."""


def open_leniently(location: str) -> tuple[Graph, list[str]]:
    """Open a model even if its external data is missing or invalid. Return the graph and any error message."""
    without_data = open_model(location, ignore_external_data=True)
    if needs_export(location) or location.startswith("hf://"):  # inspecting is not worth downloading the data
        return without_data, []
    try:
        return open_model(location), []
    except InputError as error:
        return without_data, [str(error)]


def inspect(model: ModelSource, target: BackendLike = None) -> Inspection:
    """Summarize a model's inputs, outputs, ops, weights and problems, as `onnxchain inspect` does.

    The weights are not loaded. With a `target`, the model is loaded on that runner, to find what it cannot run.
    """
    if isinstance(model, str | os.PathLike) and not target:
        graph, problems = open_leniently(os.fspath(model))
    else:
        graph, problems = Evaluation([model]).graph(model), []
    backend = as_backend(target) if target else None
    header, main = graph.header, graph.index.main
    ops = Counter(f"{n.domain}::{n.op_type}" if n.domain else n.op_type for n in protos.all_nodes(header))
    fed_ports = (port for port in main.input_ports if port.tensor.is_fed)
    is_sound = not any(find_faults(graph.index))
    unsupported = unsupported_nodes(graph, backend) if backend else []
    left = fallbacks(graph, backend) if backend and not unsupported else []
    return Inspection(
        ir_version=header.ir_version,
        producer=f"{header.producer_name} {header.producer_version}".strip(),
        opsets={domain or "ai.onnx": version for domain, version in graph.opsets.items()},
        metadata={entry.key: entry.value for entry in header.metadata_props},
        inputs=[Input(*_name_type_shape(port.info), has_default=port.tensor.is_stored) for port in fed_ports],
        outputs=[Value(*_name_type_shape(port.info)) for port in main.output_ports],
        ops=dict(ops.most_common()),
        functions=[f"{function.domain}::{function.name}" for function in header.functions],
        weights=sorted(_weights(graph), key=lambda weight: -weight.bytes),
        problems=problems + list(_problems(graph)),
        advice=list(_advice(graph)),
        roles={}
        if problems or not is_sound
        else input_roles(graph) | output_roles(graph, {t.name: [] for t in main.outputs}, {}),
        oldest_onnxruntime=oldest_runtime(graph) if is_sound and not problems else None,
        target=backend.target().name if backend else None,
        unsupported=unsupported,
        fallbacks=left,
    )


def _name_type_shape(info: ValueInfoProto) -> tuple[str, str, tuple[int | str | None, ...] | None]:
    return info.name, protos.type_name(info.type), protos.declared_shape(info)


def _weights(graph: Graph) -> Iterator[Weight]:
    for scope in graph.index.main.walk():
        for tensor in scope.tensors.values():
            stored = constant_node_value(tensor.producer) if tensor.producer else tensor.initializer
            stored = tensor.sparse.values if tensor.sparse else stored
            if stored is not None:
                is_sized = dtypes.is_known(stored.data_type) and not stored.string_data
                size = dtypes.byte_size(stored.data_type, stored.dims) if is_sized else stored.ByteSize()
                if tensor.is_stored or size >= LARGE_TENSOR_BYTES:
                    shape = tuple((tensor.sparse or stored).dims)
                    yield Weight(tensor.name, dtypes.name_of(stored.data_type), shape, size)


def _problems(graph: Graph) -> Iterator[str]:
    if faults := list(find_faults(graph.index)):
        yield from faults
        return
    if message := checker_error(graph) or type_conflict(graph):
        yield f"ONNX's checker says: {message}"
    main = graph.index.main
    names = Counter(node.name for node in main.nodes if node.name)
    findings = {
        "nodes share a name": [name for name, count in names.items() if count > 1],
        "unused inputs": [tensor.name for tensor in main.inputs if not tensor.is_used and tensor.is_fed],
        "unused weights": [tensor.name for tensor in main.stored if not tensor.is_used],
        "unused node outputs": [node.outputs[0].name for node in main.nodes if is_dead(node)],
    }
    yield from (f"{finding}: {listed(found, 4)}." for finding, found in findings.items() if found)


def _advice(graph: Graph) -> Iterator[str]:
    if blocked := blocked_folding(graph):
        yield f"Simplify {blocked}."
    for table, copy in transposed_copies(graph.index):
        yield f"{copy.name!r} is a transposed copy of the embedding {table.name!r}. Simplify stores it once."
