"""The results of `locate`: the node where two sides diverge, and the error of each tensor, and what layers cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """The error of one tensor of the candidate against its counterpart, the matching tensor of the reference.

    An error is the relative L2 error of the whole tensor or of its worst row, whichever is larger. It is infinite (null
    in JSON) if the shapes, integer values or positions of NaN differ.
    """

    node: str
    op_type: str
    tensor: str
    error: float
    own_error: float
    """The error that remains when the node runs on the reference's values for its inputs."""


@dataclass(frozen=True, kw_only=True)
class CulpritInput:
    """One input of the culprit node."""

    tensor: str
    type: str
    """The element type and shape, such as `float32[2, 384]`."""
    is_constant: bool
    error: float | None
    """The error against the reference. None for a constant, or if the reference has no matching tensor."""


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The node where the candidate diverges from the reference.

    Node and tensor names are the candidate's. Errors are measured as in `LayerError`.
    """

    node: str
    """The node's name, which is empty if it has none."""
    op_type: str
    tensor: str
    kind: Literal["node", "drift", "fusion", "decision"] = "node"
    """`node`: this node's own error is enough to fail the check. `drift`: no single node's error is enough, and this
    node contributes the most. `fusion`: the nodes in `among` go wrong only when the backend runs them together.
    `decision`: the node, such as an ArgMax, turns harmless rounding into another result."""
    reason: str = ""
    step: str | None = None
    """The step of the candidate's chain after which the check first fails."""
    feed: int = 0
    """The index of the feed on which the errors were measured."""
    reference_tensor: str | None = None
    own_error: float | None = None
    """The error that remains when the node runs on the reference's values for its inputs."""
    inherited_error: float | None = None
    """The largest error among the node's inputs."""
    output_error: float | None = None
    """The error in the reference's outputs when only this node's own error is injected into the reference."""
    inputs: tuple[CulpritInput, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    differences: tuple[str, ...] = ()
    """How the node differs from the reference's node in op type, attributes, weights or connections."""
    among: tuple[str, ...] = ()
    """If the node is in a group that can only be compared as a whole, the tensors that the group produces."""
    first_non_finite: str | None = None
    """The first tensor with NaN or infinity where the reference has none."""
    first_integer: str | None = None
    """The first integer or boolean tensor that differs."""
    harmless: tuple[str, ...] = ()
    """Tensors that differ because of their producer's own error, but whose error does not reach an output."""
    layers: tuple[LayerError, ...] = field(default=(), repr=False)
    """The errors of every tensor that has a counterpart in the reference, in topological order."""
    path: tuple[str, ...] = ()
    """The branches, loop iterations and function calls that lead to the node, outermost first."""
    margin: float | None = None
    """For a decision, the widest gap between the reference's choice and the candidate's, in the reference's scores."""
    module: str | None = None
    """If the reference is a PyTorch module, the name of the first submodule whose own result differs."""
    module_class: str | None = None
    module_nodes: tuple[str, ...] = ()
    """The nodes that were made from that submodule."""


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """What one layer costs: the error of the outputs if it is the only one in the candidate's precision."""

    node: str
    """The name by which `keep_nodes` finds the layer."""
    op_type: str
    metric: str
    """The key of the smooth metric by which the check judges the outputs, such as `kl`, or else `rel_l2`."""
    value: float
    share: float
    """The layer's share of the error of all layers."""
