"""Patterns that are built node by node, as in onnx-graphsurgeon."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.rewriter.matcher import Match, Matcher
from onnxchain.loaders.graph.rewriter.pattern import NodeSpec, OpSet, Template, TensorSlot, require_constant

View = Callable[[Node | Tensor], Any]
"""Converts a node or tensor of the index to the object that the user sees, such as an onnx-graphsurgeon node."""


def identity_view(item: Node | Tensor) -> Node | Tensor:
    return item


class PatternMapping(dict[str, "PatternMapping"]):
    """The result of a match: maps the name of each pattern node and sub-pattern to its own `PatternMapping`."""

    def __init__(self, onnx_node: Any = None) -> None:
        super().__init__()
        self.onnx_node = onnx_node
        """The matched node, if this is the mapping of a single pattern node."""
        self.inputs: list[Any] = [] if onnx_node is None else list(onnx_node.inputs)
        """The tensors that the variables matched, in order."""
        self.outputs: list[Any] = [] if onnx_node is None else list(onnx_node.outputs)
        self.constants: dict[str, Any] = {}
        """The tensors that the constants matched, by name."""

    def get(self, name: str) -> Any:  # type: ignore[override]
        """Return the node that matched the pattern node `name`, or the mapping of the sub-pattern `name`."""
        if name not in self:
            raise InputError(f"the pattern has no node {name!r}.{did_you_mean(name, self)}")
        return self[name] if self[name].onnx_node is None else self[name].onnx_node

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return super().__repr__() if self.onnx_node is None else repr(self.onnx_node.name)


@dataclass(frozen=True)
class PatternPart:
    """A node or a sub-pattern in a `PatternDefinition`. Its inputs and outputs are tensor numbers."""

    op: str | PatternDefinition
    inputs: list[int]
    outputs: list[int]
    check: Callable[[Any], object] | None


@dataclass
class PatternDefinition:
    """A pattern as the user built it, before compilation. Its tensors are numbered from 0."""

    parts: dict[str, PatternPart] = field(default_factory=dict)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: dict[str, int] = field(default_factory=dict)
    tensor_count: int = 0


@dataclass
class Layout:
    """Maps a pattern's named parts and its tensors to the specs and slots of its compiled `Template`."""

    inputs: list[int]
    outputs: list[int]
    constants: dict[str, int]
    parts: dict[str, int | Layout] = field(default_factory=dict)

    def mapping(self, match: Match, view: View = identity_view) -> PatternMapping:
        """Convert a match to the `PatternMapping` that the user sees."""
        result = PatternMapping()
        # A variable that no node reads matches nothing.
        result.inputs = [view(match.tensors[slot]) if slot in match.tensors else None for slot in self.inputs]
        result.outputs = [view(match.tensors[slot]) for slot in self.outputs]
        result.constants = {name: view(match.tensors[s]) for name, s in self.constants.items() if s in match.tensors}
        for name, part in self.parts.items():
            result[name] = (
                PatternMapping(view(match.nodes[part])) if isinstance(part, int) else part.mapping(match, view)
            )
        return result


class InvalidPatternError(InputError):
    """A sub-pattern was added with the wrong number of inputs or outputs, so the pattern can never match."""


class DagPattern:
    """A `PatternDefinition` compiled for the matcher, with its sub-patterns expanded."""

    def __init__(self, definition: PatternDefinition, view: View = identity_view) -> None:
        self.template = template = Template(sealed=True)
        self._view = view
        self._checks: list[tuple[str, Layout, Callable[[Any], object]]] = []
        self.layout = self._compile(definition, {}, "")
        template.inputs, template.outputs = self.layout.inputs, self.layout.outputs
        template.root = template.last_sink()
        self.matcher = Matcher(template, lambda match: next(self._objections(match), None))

    def mapping(self, match: Match) -> PatternMapping:
        return self.layout.mapping(match, self._view)

    def _objections(self, match: Match) -> Iterator[str]:
        for label, layout, check in self._checks:
            if not check(layout.mapping(match, self._view)):
                yield f"check_func rejected the sub-pattern {label!r}"

    def _compile(self, definition: PatternDefinition, bound_slots: dict[int, int], prefix: str) -> Layout:
        """Add a pattern to the template. `bound_slots` maps the tensors shared with an outer pattern to its slots."""
        numbers = range(definition.tensor_count)
        slots = [bound_slots[n] if n in bound_slots else self.template.add_slot() for n in numbers]
        constants = {name: slots[number] for name, number in definition.constants.items()}
        for name, slot in constants.items():
            self.template.slots[slot] = TensorSlot(prefix + name, require_constant)
        layout = Layout([slots[n] for n in definition.inputs], [slots[n] for n in definition.outputs], constants)
        for name, part in definition.parts.items():
            inputs, outputs = [slots[n] for n in part.inputs], [slots[n] for n in part.outputs]
            layout.parts[name] = self._add_part(prefix + name, part, inputs, outputs)
        return layout

    def _add_part(self, label: str, part: PatternPart, inputs: list[int], outputs: list[int]) -> int | Layout:
        if isinstance(part.op, str):
            spec = NodeSpec(label, OpSet(part.op), inputs, outputs, check=self._node_check(part.check))
            self.template.specs.append(spec)
            return len(self.template.specs) - 1
        bound_slots: dict[int, int] = {}
        for kind, own, outer in (("inputs", part.op.inputs, inputs), ("outputs", part.op.outputs, outputs)):
            bound_slots |= zip(own, outer, strict=False)
            if len(own) != len(outer):
                raise InvalidPatternError(
                    f"the sub-pattern {label!r} has {len(own)} {kind}, and is added with {len(outer)}"
                )
        layout = self._compile(part.op, bound_slots, f"{label}.")
        if part.check is not None:
            self._checks.append((label, layout, part.check))
        return layout

    def _node_check(self, check: Callable[[Any], object] | None) -> Callable[[Node], str | None] | None:
        return check and (lambda node: None if check(self._view(node)) else "check_func rejected it")
