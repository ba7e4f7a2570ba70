"""Where two sides part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """How far one of the candidate's tensors is from its counterpart.

    An error is relative L2, on the whole tensor or on its worst row. It is infinite, and null in JSON, where shapes,
    integers or the places of NaN differ.
    """

    node: str
    op_type: str
    tensor: str
    error: float
    own_error: float
    """The error when the node is given the reference's inputs."""


@dataclass(frozen=True, kw_only=True)
class CulpritInput:
    """One input of the culprit."""

    tensor: str
    type: str
    """Such as `float32[2, 384]`."""
    is_constant: bool
    error: float | None
    """None for a constant, or if the reference has no counterpart."""


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The node where two sides part, in the candidate's names. Errors are as in `LayerError`."""

    node: str
    """Empty if the node has no name."""
    op_type: str
    tensor: str
    kind: Literal["node", "drift", "fusion"] = "node"
    """`node`: its own error is enough to fail the check. `drift`: no one node's is, and this one adds the most.
    `fusion`: the nodes of `among` go wrong only when the backend runs them together."""
    reason: str = ""
    step: str | None = None
    """The step of the candidate's chain after which the check first fails."""
    feed: int = 0
    """The number of the feed that the figures are for."""
    reference_tensor: str | None = None
    own_error: float | None = None
    inherited_error: float | None = None
    """The largest error among its inputs."""
    output_error: float | None = None
    """What its own error alone does to the reference's outputs."""
    inputs: tuple[CulpritInput, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    differences: tuple[str, ...] = ()
    """How it differs from the reference's node: in op, attributes, weights or wiring."""
    among: tuple[str, ...] = ()
    """The tensors made by a group of nodes that can only be judged together, if it is one of such a group."""
    first_non_finite: str | None = None
    """The first tensor with NaN or infinity where the reference has none."""
    first_integer: str | None = None
    """The first integer or boolean tensor that differs."""
    harmless: tuple[str, ...] = ()
    """Tensors that differ by their node's own error, which does not reach an output."""
    layers: tuple[LayerError, ...] = field(default=(), repr=False)
    """Every tensor that has a counterpart, in running order."""
