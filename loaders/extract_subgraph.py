"""`ExtractSubgraph`: extract the part of a model between given tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx import ValueInfoProto

from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import ModelLoader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import (
    TRUST_DECLARATIONS,
    Analysis,
    forget_shapes,
    make_value_info,
    refresh_outputs,
)
from onnxchain.loaders.graph.io import is_surgeon_graph, to_surgeon
from onnxchain.loaders.graph.ir import Port
from onnxchain.loaders.graph.passes import extract, inline_invalid_branches, type_conflict
from onnxchain.loaders.tensor_metadata import TensorSpec, as_specs, element_type

Tensors: TypeAlias = Sequence[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class ExtractSubgraph(ModelLoader[Any]):
    """Extract the part of a model between the given input and output tensors.

    The step fails if an output depends on a model input that is not listed. If the model is given as a `gs.Graph`, the
    result is a `gs.Graph` too.
    """

    model: ModelSource
    """The model to extract from. It is never modified."""
    input_metadata: Tensors = None
    """The new inputs: a list of names, a `TensorMetadata`, or in YAML `{name: {dtype: float32, shape: [batch, 8]}}`.
    Missing types and shapes are inferred. None keeps the model's inputs."""
    output_metadata: Tensors = None
    """The new outputs, in the same forms as `input_metadata`. None keeps the model's outputs."""
    check_meta: bool | None = None
    """If False, accept inputs and outputs of unknown type, and given types and shapes that conflict with the nodes."""

    def load(self, upstream: Upstream) -> Any:
        return_gs_graph = is_surgeon_graph(upstream.peek(self.model))
        graph = upstream.graph(self.model)
        self._extract(graph)
        return to_surgeon(graph) if return_gs_graph else graph

    def _extract(self, graph: Graph) -> None:
        graph.validate()
        inputs, outputs = as_specs(self.input_metadata), as_specs(self.output_metadata)
        if self.output_metadata is not None and not outputs:
            raise InputError("output_metadata is empty. Give None to keep the model's outputs.")
        main = graph.index.main
        analysis = Analysis(graph.index, TRUST_DECLARATIONS)
        new_inputs = None if self.input_metadata is None else _ports(graph, analysis, inputs, main.input_ports)
        new_outputs = None if self.output_metadata is None else _ports(graph, analysis, outputs, main.output_ports)
        extract(graph, new_inputs, new_outputs)
        overrides = any(s.dtype is not None or s.shape is not None for s in (*inputs.values(), *outputs.values()))
        was_consistent = overrides and type_conflict(graph) is None
        if any([_override(port.info, inputs.get(port.tensor.name)) for port in main.input_ports]):  # noqa: C419
            forget_shapes(graph.index, types_too=True)
            refresh_outputs(graph.index)
        for port in main.output_ports:
            _override(port.info, outputs.get(port.tensor.name))
        inline_invalid_branches(graph)
        if self.check_meta is not False:
            _check_metadata(graph, was_consistent)


extract_subgraph = immediate(ExtractSubgraph)


def _ports(graph: Graph, analysis: Analysis, names: Iterable[str], present: list[Port]) -> list[Port]:
    """Return a port for each requested tensor. A tensor that is already an input or output keeps its declaration."""
    known = {port.tensor: port for port in present}
    tensors = map(graph.tensor, names)
    return [known.get(tensor) or Port(tensor, make_value_info(tensor, analysis[tensor])) for tensor in tensors]


def _override(info: ValueInfoProto, spec: TensorSpec | None) -> bool:
    """Write the user's dtype and shape into a declaration, and return whether it changed."""
    before = protos.clone(info)
    if spec is not None and spec.dtype is not None:
        info.type.tensor_type.elem_type = element_type(spec.dtype)
    if spec is not None and spec.shape is not None:
        protos.set_shape(info, spec.shape)
    return info != before


def _check_metadata(graph: Graph, was_consistent: bool) -> None:
    """Reject inputs and outputs of unknown type, and any type conflict that the user's metadata introduced."""
    main = graph.index.main
    plain = [port for port in main.input_ports + main.output_ports if not protos.is_container(port.info)]
    if untyped := [p.tensor.name for p in plain if not dtypes.is_known(p.info.type.tensor_type.elem_type)]:
        raise InputError(f"the type of {listed(untyped)} cannot be inferred. Give it as dtype in the metadata.")
    if unranked := [port.tensor.name for port in plain if protos.declared_shape(port.info) is None]:
        graph.notes.append(f"could not infer the shape of {listed(unranked)}. Some tools need it: give it as shape")
    if was_consistent and (conflict := type_conflict(graph)):
        raise InputError(f"the given types and shapes do not fit the model: {conflict}")
