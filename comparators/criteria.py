"""The settings of a check."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnxchain.arguments import as_dataclass, as_list
from onnxchain.comparators.metrics.detections import Detections
from onnxchain.comparators.metrics.tolerance import TEXT_LIMITS, Tolerance, ToleranceLike, parse_tolerances
from onnxchain.errors import InputError
from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.recurrence.recurrence import with_generation
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs, with_roles
from onnxchain.runners.roles.role import RolesLike, parse_roles

DetectionsLike: TypeAlias = Detections | Mapping[str, Any] | None
OutputsLike: TypeAlias = Sequence[str] | None


@dataclass(frozen=True)
class Criteria:
    """The settings of a check: its inputs, and the limits that the candidate must meet."""

    inputs: Inputs = field(default_factory=Inputs)
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    """By output name or pattern. The key `""` covers all other outputs."""
    mask: str | None = None
    max_slowdown: float | None = None
    outputs: Sequence[str] = ()
    """Names or patterns of the outputs to judge. By default, all are."""
    detections: Detections | None = None

    def __post_init__(self) -> None:
        if self.max_slowdown is not None and not 0 < self.max_slowdown < math.inf:
            raise InputError(f"max_slowdown must be a ratio above 0, such as 1.1, not {self.max_slowdown}.")

    @property
    def needs_text(self) -> bool:
        """Whether a limit is on the text that the model gives."""
        return any(key in TEXT_LIMITS for tolerance in self.tolerances.values() for key in tolerance.limits())

    def generating(self, graph: Graph) -> Criteria:
        """Return the criteria with the number of tokens that a model has to generate for them."""
        return replace(self, inputs=with_generation(self.inputs, graph, self.needs_text))

    @property
    def named_outputs(self) -> list[str]:
        """The names and patterns that the user has given for outputs."""
        return [*self.outputs, *filter(None, self.tolerances)]


def make_criteria(
    inputs: InputsLike,
    tolerance: ToleranceLike,
    mask: str | None,
    outputs: OutputsLike,
    detections: DetectionsLike,
    roles: RolesLike,
    max_slowdown: float | None = None,
) -> Criteria:
    """Build the criteria from the arguments that `compare` and its relatives share."""
    boxes = as_dataclass(Detections, detections, "detections")
    return Criteria(
        with_roles(as_inputs(inputs), parse_roles(roles)),
        parse_tolerances(tolerance),
        mask,
        max_slowdown,
        tuple(as_list(outputs)),
        boxes,
    )
