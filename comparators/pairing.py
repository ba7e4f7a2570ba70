"""Match the candidate's inputs and outputs to tensors of the reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from onnx import TensorProto

from onnxchain.errors import listed
from onnxchain.loaders.cache_names import STATES
from onnxchain.loaders.graph.passes import quantize
from onnxchain.loaders.pretrained.folders import ENCODER, with_encoder
from onnxchain.loaders.pretrained.sidecars import find_sidecar
from onnxchain.loaders.sources import open_model
from onnxchain.name_patterns import by_name
from onnxchain.runners.inputs.spec import Inputs, feed_sources
from onnxchain.runners.side import Side

_S = TypeVar("_S", bound=Side)


@dataclass(frozen=True)
class Pairing:
    """The tensors of the reference that the candidate is compared with, and those that it takes as inputs."""

    outputs: list[str]
    """The tensors of the reference that the candidate's outputs must match."""
    inner_inputs: list[str]
    """The candidate's inputs that are intermediate tensors of the reference, as in an extracted subgraph."""
    warnings: list[str]

    def selecting(self, patterns: Sequence[str]) -> Pairing:
        """Return the pairing of only those outputs that the user chose, or of all if there are no patterns."""
        if not patterns:
            return self
        chosen = by_name(
            dict.fromkeys(patterns), self.outputs, "outputs names {}, which is not an output of both sides."
        )
        return replace(self, outputs=[name for name in self.outputs if name in chosen], warnings=[])


def in_floats(side: _S, floats: Collection[str]) -> _S:
    """Return a side whose quantized inputs and outputs of these names take and give the floats that they stand for."""
    graph = quantize.with_float_io(side.graph, floats) if side.traceable else side.graph
    return side if graph is side.graph else replace(side, graph=graph)


def float_ports(side: Side) -> set[str]:
    """Return the names of a side's float32 inputs and outputs."""
    ports = (*side.graph.index.main.input_ports, *side.graph.index.main.output_ports)
    return {port.tensor.name for port in ports if port.info.type.tensor_type.elem_type == TensorProto.FLOAT}


def with_common_types(reference: Side, candidate: Side) -> tuple[Side, Side]:
    """Return two sides that both use floats wherever one does and the other has quantized them."""
    if reference.graph is candidate.graph and not reference.traceable:  # such as a module, which borrows the interface
        graph = quantize.with_float_io(candidate.graph, quantize.integer_ports(candidate.graph))
        reference = reference if graph is reference.graph else replace(reference, graph=graph)
    floats = float_ports(reference) | float_ports(candidate)
    return in_floats(reference, floats), in_floats(candidate, floats)


def with_encoders(reference: Side, candidate: Side, inputs: Inputs) -> tuple[Side, Side]:
    """Give two decoders the encoder that lies beside one of them, if text, images or audio have to be encoded."""
    paths = (
        side.graph.origin.path for side in (reference, candidate) if feed_sources(inputs) and STATES in side.inputs
    )
    path = next((found for path in paths if (found := find_sidecar(path, ENCODER, fetches=True))), None)
    if path is None:
        return reference, candidate
    encoder = open_model(path)
    first, second = (
        replace(side, graph=with_encoder(encoder, side.graph)) if STATES in side.inputs else side
        for side in (reference, candidate)
    )
    return first, second


def pair(reference: Side, candidate: Side, outputs: Sequence[str] = ()) -> Pairing:
    """Decide which outputs to compare, and which of the candidate's inputs the reference must compute.

    `outputs` are the reference's, for a side that shows them only by running.
    """

    outputs = outputs or reference.outputs
    gone = candidate.origin.dropped_outputs
    dropped = [name for name in outputs if name in gone and name not in candidate.outputs]  # a name may be reused
    extra = [name for name in candidate.outputs if name not in outputs]
    # Where new outputs replace dropped ones, they are the only way left to check that part of the model.
    replacements = [name for name in extra if dropped and reference.computes(name)]
    warnings = []
    if unjudged := [name for name in extra if name not in replacements]:
        warnings.append(f"not compared, since only the candidate has them as outputs: {listed(unjudged, 4)}")
    taken = candidate.inputs | candidate.optional_inputs
    if candidate.traceable and (lost := [name for name in reference.optional_inputs if name not in taken]):
        warnings.append(f"the candidate no longer takes these inputs, which have a default: {listed(lost, 4)}")
    fed = reference.inputs
    inner = [name for name in candidate.inputs if name not in fed and reference.computes(name)]
    return Pairing([name for name in dict.fromkeys(outputs) if name not in dropped] + replacements, inner, warnings)
