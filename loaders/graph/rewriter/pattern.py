"""A pattern as the matcher takes it: nodes that are joined by numbered slots, each of which stands for a tensor."""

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
"""Whether inputs may come in another order: never, always, or where that does not change the result."""


class OpSet:
    """The ops that `A|B`, `domain::A` or `*` stands for.

    A bare name is the standard's op if there is one, since another domain's `Add` is not `Add`. Otherwise it is
    the op of that name in any domain.
    """

    __slots__ = ("_custom", "names", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        names = frozenset(name.strip() for name in text.split("|"))
        self.names = None if "*" in names else names
        self._custom = frozenset(name for name in names if not defs.has(name))

    def admits(self, node: Node) -> bool:
        if self.names is None:
            return True
        return node.op_type in self._custom or node.op in self.names


@dataclass(slots=True)
class TensorSlot:
    """A tensor of a pattern."""

    label: str = ""
    check: Callable[[Tensor], str | None] | None = None
    """Says why a tensor does not fit, if it does not."""


@dataclass(slots=True)
class NodeSpec:
    """A node of a pattern."""

    label: str
    ops: OpSet
    inputs: list[int] | None
    """None accepts any inputs."""
    outputs: list[int]
    any_output: bool = False
    """Its one output slot stands for whichever of the node's outputs is read."""
    reorder: Reorder = False
    check: Callable[[Node], str | None] | None = None
    """Says why a node does not fit, if it does not."""
    same_as: int | None = None
    """Another spec, which must be matched by the same node."""


@dataclass(frozen=True, slots=True)
class SearchStep:
    """How the search gets to a node: as the producer or a reader of a slot that it has filled."""

    spec: int
    slot: int
    is_producer: bool


@dataclass
class Template:
    """A whole pattern. Build it, and then leave it alone."""

    specs: list[NodeSpec] = field(default_factory=list)
    slots: list[TensorSlot] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    root: int = 0
    """The spec at which a search starts."""
    sealed: bool = False
    """Whether each spec needs a node of its own, and nothing else may see a tensor that is not among `outputs`."""
    _routes: dict[int, list[SearchStep]] = field(default_factory=dict)

    def add_slot(self, label: str = "", check: Callable[[Tensor], str | None] | None = None) -> int:
        self.slots.append(TensorSlot(label, check))
        return len(self.slots) - 1

    def last_sink(self) -> int:
        """The last spec that no other one reads. From there a search goes to producers, where it has no choice."""
        read = {slot for spec in self.specs for slot in spec.inputs or ()}
        sinks = [number for number, spec in enumerate(self.specs) if read.isdisjoint(spec.outputs)]
        if not sinks:
            raise InputError("the pattern has no nodes.")
        return sinks[-1]

    def route(self, start: int) -> list[SearchStep]:
        """The order in which to find the specs, starting at one of them."""
        if start not in self._routes:
            self._routes[start] = self._plan(start)
        return self._routes[start]

    def _plan(self, start: int) -> list[SearchStep]:
        makers = {slot: number for number, spec in enumerate(self.specs) for slot in spec.outputs}
        moves, filled = [SearchStep(start, -1, True)], set[int]()
        left = dict(enumerate(self.specs))
        while True:
            reached = left.pop(moves[-1].spec)
            filled.update(reached.inputs or (), reached.outputs)
            if not left:
                return moves
            options = [SearchStep(makers[slot], slot, True) for slot in sorted(filled) if makers.get(slot) in left]
            options = options or [
                SearchStep(number, slot, False)
                for number, spec in left.items()
                for slot in spec.inputs or ()
                if slot in filled
            ]
            if not options:
                raise InputError(
                    f"the pattern falls apart: no tensor joins {next(iter(left.values())).label!r} "
                    f"to {self.specs[start].label!r}."
                )
            # A tensor from outside the pattern, such as a shared constant, may have any number of readers.
            moves.append(min(options, key=lambda move: move.slot not in makers))


def is_constant(tensor: Tensor) -> bool:
    """Whether a tensor is an initializer that cannot be fed, or comes from a Constant node."""
    if tensor.producer is not None:
        return tensor.producer.op == "Constant"
    return tensor.is_stored and not tensor.is_fed


def require_constant(tensor: Tensor) -> str | None:
    return None if is_constant(tensor) else f"{tensor.name!r} is not a constant"
