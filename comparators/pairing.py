"""Match the candidate's inputs and outputs to tensors of the reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxchain.errors import listed
from onnxchain.name_patterns import by_name
from onnxchain.runners.side import ModelSide, Side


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


def pair(reference: Side, candidate: Side, outputs: Sequence[str] = ()) -> Pairing:
    """Decide which outputs to compare, and which of the candidate's inputs the reference must compute.

    `outputs` are the reference's, for a side that shows them only by running.
    """

    def computes(name: str) -> bool:
        return isinstance(reference, ModelSide) and reference.computes(name)

    outputs = outputs or reference.outputs
    gone = candidate.graph.origin.dropped_outputs if isinstance(candidate, ModelSide) else frozenset()
    dropped = [name for name in outputs if name in gone and name not in candidate.outputs]  # a name may be reused
    extra = [name for name in candidate.outputs if name not in outputs]
    # Where new outputs replace dropped ones, they are the only way left to check that part of the model.
    replacements = [name for name in extra if dropped and computes(name)]
    warnings = []
    if unjudged := [name for name in extra if name not in replacements]:
        warnings.append(f"not compared, since only the candidate has them as outputs: {listed(unjudged, 4)}")
    taken = candidate.inputs | candidate.optional_inputs
    if isinstance(candidate, ModelSide) and (lost := [name for name in reference.optional_inputs if name not in taken]):
        warnings.append(f"the candidate no longer takes these inputs, which have a default: {listed(lost, 4)}")
    fed = reference.inputs
    inner = [name for name in candidate.inputs if name not in fed and computes(name)]
    return Pairing([name for name in dict.fromkeys(outputs) if name not in dropped] + replacements, inner, warnings)
