"""What `onnxchain profile` finds."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class NodeTime:
    """One kernel, under the name of the model's node that it computes."""

    node: str
    op_type: str
    """The op as the backend runs it, which may be a fusion of several nodes."""
    seconds: float
    device: str
    is_quantized: bool
    multiply_adds: int = 0
    weight_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class OpTime:
    op_type: str
    nodes: int
    seconds: float
    multiply_adds: int


@dataclass(frozen=True, kw_only=True)
class Change:
    """The time of one node or op type in both models. It is 0 in a model that lacks it."""

    name: str
    seconds: float
    other_seconds: float


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    """The time and size of one run of a model. All lists have the largest first."""

    format: int = 1
    model: str
    shapes: dict[str, tuple[int, ...]]
    seconds: float
    """The median time of a run without the profiler, whose own work slows small nodes down."""
    multiply_adds: int
    weight_bytes: int
    peak_activation_bytes: int
    ops: list[OpTime]
    nodes: list[NodeTime]
    findings: list[str]
    """The usual reasons for a slow model that apply to this one."""
    against: ModelProfile | None = None
    op_changes: list[Change] = field(default_factory=list)
    """With `against`, how each op type differs, from the one that got slowest."""
    node_changes: list[Change] = field(default_factory=list)

    @property
    def kernel_seconds(self) -> float:
        return sum(node.seconds for node in self.nodes) or 1e-9
