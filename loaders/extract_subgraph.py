"""The step that cuts a part out of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from onnx import ValueInfoProto

from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import Loader, ModelSource, immediate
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
class ExtractSubgraph(Loader[Any]):
    """Keep the part of a model that lies between some tensors. A `gs.Graph` in gives a `gs.Graph` out.

    An output that depends on an input which is not listed is an error.
    """

    continues_model: ClassVar[bool] = True

    model: ModelSource
    """The model. It is never changed."""
    input_metadata: Tensors = None
    """The new inputs: names, a `TensorMetadata`, or in YAML `{name: {dtype: float32, shape: [batch, 8]}}`. A type or
    shape that is not given is inferred. None keeps the model's own."""
    output_metadata: Tensors = None
    """The new outputs, in the same forms."""
    check_meta: bool | None = None
    """False accepts an input whose type is unknown, and types and shapes that do not fit the nodes."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Any:
        wants_surgeon = is_surgeon_graph(upstream.peek(self.model))
        graph = upstream.graph(self.model)
        self._cut(graph)
        return to_surgeon(graph) if wants_surgeon else graph

    def _cut(self, graph: Graph) -> None:
        graph.validate()
        inputs, outputs = (
            None if side is None else as_specs(side) for side in (self.input_metadata, self.output_metadata)
        )
        if outputs is not None and not outputs:
            raise InputError("output_metadata is empty. Give None to keep the model's outputs.")
        analysis, main = Analysis(graph.index, TRUST_DECLARATIONS), graph.index.main
        extract(
            graph,
            _ports(graph, analysis, inputs, main.input_ports),
            _ports(graph, analysis, outputs, main.output_ports),
        )
        fitted = type_conflict(graph) is None if _states_any(inputs) or _states_any(outputs) else None
        if any([_override(port.info, (inputs or {}).get(port.tensor.name)) for port in main.input_ports]):  # noqa: C419
            forget_shapes(graph.index, types_too=True)
            refresh_outputs(graph.index)
        for port in main.output_ports:
            _override(port.info, (outputs or {}).get(port.tensor.name))
        inline_invalid_branches(graph)
        if self.check_meta is not False:
            _check(graph, fitted)


extract_subgraph = immediate(ExtractSubgraph)


def _ports(
    graph: Graph, analysis: Analysis, specs: Mapping[str, TensorSpec] | None, present: list[Port]
) -> list[Port] | None:
    if specs is None:
        return None
    known = {port.tensor: port for port in present}
    tensors = map(graph.tensor, specs)
    return [known.get(tensor) or Port(tensor, make_value_info(tensor, analysis[tensor])) for tensor in tensors]


def _states_any(specs: Mapping[str, TensorSpec] | None) -> bool:
    return any(spec.dtype is not None or spec.shape is not None for spec in (specs or {}).values())


def _override(info: ValueInfoProto, spec: TensorSpec | None) -> bool:
    """Declare what the user gave. Returns whether that changes anything."""
    before = protos.clone(info)
    if spec is not None and spec.dtype is not None:
        info.type.tensor_type.elem_type = element_type(spec.dtype)
    if spec is not None and spec.shape is not None:
        protos.set_shape(info, spec.shape)
    return info != before


def _check(graph: Graph, fitted: bool | None) -> None:
    main = graph.index.main
    plain = [port for port in main.input_ports + main.output_ports if not _is_container(port.info)]
    if untyped := [p.tensor.name for p in plain if not dtypes.is_known(p.info.type.tensor_type.elem_type)]:
        raise InputError(f"the type of {listed(untyped)} cannot be inferred. Give it as dtype in the metadata.")
    if unranked := [port.tensor.name for port in plain if protos.declared_shape(port.info) is None]:
        graph.notes.append(f"could not infer the shape of {listed(unranked)}. Some tools need it: give it as shape")
    if fitted and (conflict := type_conflict(graph)):
        raise InputError(f"the given types and shapes do not fit the model: {conflict}")


def _is_container(info: ValueInfoProto) -> bool:
    return info.type.WhichOneof("value") not in ("tensor_type", None)
