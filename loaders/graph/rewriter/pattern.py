"""The compiled form of a pattern, which all three notations produce and the matcher consumes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from onnx import defs

from onnxchain.errors import InputError
from onnxchain.loaders.graph.ir import Node, Tensor

COMMUTATIVE = frozenset(
    {"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"}
)

Reorder: TypeAlias = bool | Literal["commutative"]
"""Whether a node's inputs may match in any order: never, always, or only for commutative ops."""


class OpSet:
    """The set of op types that a pattern node accepts, written as `A|B`, `domain::A` or `*`. Not an ONNX opset.

    A name without a domain means the standard op if there is one, so `Add` does not match a custom domain's `Add`.
    Otherwise it means the op of that name in any domain.
    """

    __slots__ = ("_custom", "names", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        names = frozenset(name.strip() for name in text.split("|"))
        self.names = None if "*" in names else names
        self._custom = frozenset(name for name in names if not defs.has(name))

    def admits(self, node: Node) -> bool:
        return self.names is None or node.op in self.names or (bool(self._custom) and node.op_type in self._custom)


@dataclass(slots=True)
class TensorSlot:
    """A tensor of a pattern. A match binds each slot to a tensor of the graph."""

    label: str = ""
    check: Callable[[Tensor], str | None] | None = None
    """Returns the reason why a tensor does not match, or None if it does."""


@dataclass(slots=True)
class NodeSpec:
    """A node of a pattern. Its inputs and outputs are slot numbers."""

    label: str
    ops: OpSet
    inputs: list[int] | None
    """None accepts any inputs."""
    outputs: list[int]
    any_output: bool = False
    """Whether the single output slot matches whichever of the node's outputs is read."""
    reorder: Reorder = False
    check: Callable[[Node], str | None] | None = None
    """Returns the reason why a node does not match, or None if it does."""
    same_as: int | None = None
    """The number of another spec that must match the same node."""


@dataclass(frozen=True, slots=True)
class SearchStep:
    """One step of a search: find the node for `spec` as the producer or a consumer of an already bound `slot`."""

    spec: int
    slot: int
    is_producer: bool


@dataclass
class Template:
    """A compiled pattern: node specs that are connected through numbered tensor slots.

    Do not change a template once it is in use, because it caches its search routes.
    """

    specs: list[NodeSpec] = field(default_factory=list)
    slots: list[TensorSlot] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    root: int = 0
    """The spec at which a search starts."""
    sealed: bool = False
    """Whether each spec must match a different node, and only `outputs` may be used outside the match."""
    _routes: dict[int, list[SearchStep]] = field(default_factory=dict)

    def add_slot(self, label: str = "", check: Callable[[Tensor], str | None] | None = None) -> int:
        self.slots.append(TensorSlot(label, check))
        return len(self.slots) - 1

    def last_sink(self) -> int:
        """Return the last spec whose outputs no other spec reads.

        It makes a good root: from there a search moves to producers, and a tensor has only one producer to try.
        """
        read = {slot for spec in self.specs for slot in spec.inputs or ()}
        sinks = [number for number, spec in enumerate(self.specs) if read.isdisjoint(spec.outputs)]
        if not sinks:
            raise InputError("the pattern has no nodes.")
        return sinks[-1]

    def route(self, start: int) -> list[SearchStep]:
        """Return the order in which a search that begins at the spec `start` finds the other specs."""
        if start not in self._routes:
            self._routes[start] = self._plan(start)
        return self._routes[start]

    def _plan(self, start: int) -> list[SearchStep]:
        producers = {slot: number for number, spec in enumerate(self.specs) for slot in spec.outputs}
        steps = [SearchStep(start, -1, True)]
        filled: set[int] = set()
        remaining = dict(enumerate(self.specs))
        while True:
            reached = remaining.pop(steps[-1].spec)
            filled.update(reached.inputs or (), reached.outputs)
            if not remaining:
                return steps
            upstream = (slot for slot in sorted(filled) if producers.get(slot) in remaining)
            options = [SearchStep(producers[slot], slot, True) for slot in upstream]
            options = options or [
                SearchStep(number, slot, False)
                for number, spec in remaining.items()
                for slot in spec.inputs or ()
                if slot in filled
            ]
            if not options:
                apart, first = next(iter(remaining.values())).label, self.specs[start].label
                raise InputError(f"the pattern is not connected: no tensor joins {apart!r} to {first!r}.")
            # A tensor from outside the pattern, such as a shared constant, may have any number of consumers.
            steps.append(min(options, key=lambda step: step.slot not in producers))


def is_constant(tensor: Tensor) -> bool:
    """Whether a tensor is an initializer that cannot be fed, or comes from a Constant node."""
    if tensor.producer is not None:
        return tensor.producer.op == "Constant"
    return tensor.is_stored and not tensor.is_fed


def require_constant(tensor: Tensor) -> str | None:
    """A slot check that accepts only constants."""
    return None if is_constant(tensor) else f"{tensor.name!r} is not a constant"
