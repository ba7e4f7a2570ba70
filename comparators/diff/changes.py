"""List the differences between two aligned graphs or nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from onnx import AttributeProto, TensorProto, helper

from onnxchain.comparators.diff.alignment import Alignment, computing_nodes, has_value
from onnxchain.comparators.diff.constants import StoredTensor, constant_change
from onnxchain.comparators.diff.trees import tree_change
from onnxchain.errors import listed
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, attributes, stored_or_default_value

_MAX_TEXT_LENGTH = 80


@dataclass(frozen=True)
class Change:
    """One difference between two models."""

    kind: Literal["model", "input", "output", "node", "attribute", "weight", "name", "quantization"]
    action: Literal["added", "removed", "changed"]
    name: str
    """The name of the input, output, node or weight, taken from the second model if it exists there. An unnamed node is
    identified by its first output."""
    detail: str
    """The difference as a sentence."""


def node_name(node: Node) -> str:
    """Return a node's name, or the name of its first output if it has none."""
    return node.name or next((tensor.name for tensor in node.outputs if tensor), "")


def stored(tensor: Tensor) -> StoredTensor | None:
    """Return a tensor's constant or default value, or None if it has neither."""
    message = stored_or_default_value(tensor)
    return None if message is None else StoredTensor(message, tensor.scope.index.weights)


def attribute_text(node: Node, attribute: AttributeProto) -> str:
    """Format an attribute's value as a short string."""
    if attribute.ref_attr_name:
        return f"@{attribute.ref_attr_name}"
    if attribute.HasField("g"):
        return f"a graph of {len(attribute.g.node)} nodes"
    if attribute.HasField("t"):
        return str(StoredTensor(attribute.t, node.scope.index.weights))
    value = attributes.decode(attribute, node.scope.index.weights)
    text = f"{value:.7g}" if isinstance(value, float) else " ".join(repr(value).split())
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


class Differ:
    """Lists the changes from an old graph to a new one. A weight that several nodes share is listed once."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._compared: dict[tuple[Tensor, Tensor], None] = {}
        self._renamed: dict[tuple[str, str], None] = {}

    def scopes(self, old: Scope, new: Scope) -> Iterator[Change]:
        """Align two graphs or subgraphs, and yield the changes to their nodes, outputs and weights."""
        self._alignment.align(old, new)
        unmatched = dict.fromkeys(computing_nodes(old))
        for node in computing_nodes(new):
            other = self._alignment.counterpart(node)
            if other is not None and other in unmatched:
                del unmatched[other]
                yield from self.nodes(other, node)
            else:
                yield Change("node", "added", node_name(node), f"{node} is new")
        yield from (Change("node", "removed", node_name(node), f"{node} is gone") for node in unmatched)
        yield from self._outputs(old, new)
        yield from self._other_weights(old, new)

    def renamings(self) -> Iterator[Change]:
        """Yield a single change that summarizes all the renamed nodes and tensors seen so far, if there are any."""
        if renamed := [names for names in self._renamed if names[0] != names[1]]:
            old, new = renamed[0]
            more = f", and {len(renamed) - 1:,} more names differ" if len(renamed) > 1 else ""
            yield Change("name", "changed", new, f"{old!r} is now called {new!r}{more}")

    def nodes(self, old: Node, new: Node) -> Iterator[Change]:
        """Yield the changes between two paired nodes: op, outputs, inputs, weights and attributes."""
        name = node_name(new)
        self._renamed[old.name, new.name] = None
        self._renamed |= {(a.name, b.name): None for a, b in zip(old.outputs, new.outputs, strict=False) if a and b}
        if old.op != new.op or old.proto.overload != new.proto.overload:
            yield Change("node", "changed", name, f"{new} was {old.op}")
        places = [old.outputs.index(t) for t in map(self._alignment.pairs.get, new.outputs) if t and t in old.outputs]
        if _used(old.outputs) != _used(new.outputs) or places != sorted(places):
            outputs = [listed(tensor.name for tensor in node.outputs) for node in (new, old)]
            yield Change("node", "changed", name, f"{new} has the outputs {outputs[0]}, and had {outputs[1]}")
        yield from self._inputs(old, new)
        yield from self._attributes(old, new)

    def _inputs(self, old: Node, new: Node) -> Iterator[Change]:
        name, before, after = node_name(new), _trimmed(old.inputs), _trimmed(new.inputs)
        wrong = [i for i, (a, b) in enumerate(zip(before, after, strict=False)) if not self._same_role(a, b)]
        if len(before) == len(after) and len(wrong) == 2:
            i, j = wrong
            if self._same_role(before[i], after[j]) and self._same_role(before[j], after[i]):
                yield Change("node", "changed", name, f"{new} has its inputs {i} and {j} swapped")
                after[i], after[j], wrong = after[j], after[i], []
        if len(before) != len(after):
            yield Change("node", "changed", name, f"{new} has {len(after)} inputs, and had {len(before)}")
        for i, (a, b) in enumerate(zip(before, after, strict=False)):
            if i in wrong:
                yield Change("node", "changed", name, f"input {i} of {new} is {_role(b)}, was {_role(a)}")
            else:
                yield from self._weight(a, b)

    def _same_role(self, old: Tensor, new: Tensor) -> bool:
        """Return whether two tensors are paired, both constant, or both omitted."""
        if not (old and new):
            return not (old or new)
        if has_value(old) and has_value(new) and not (old.is_fed and new.is_fed):
            return True
        both_sparse = old.sparse is not None and new.sparse is not None
        return both_sparse or self._alignment.pairs.get(new) is old

    def _weight(self, old: Tensor, new: Tensor) -> Iterator[Change]:
        if (old, new) in self._compared:
            return
        before, after = stored(old), stored(new)
        if before is not None and after is not None:
            change = constant_change(before, after)
        elif old.sparse is not None and new.sparse is not None:
            parts = ([sparse.values, sparse.indices] for sparse in (old.sparse, new.sparse))
            is_same = not _first_change(old.scope, new.scope, *parts) and old.sparse.dims == new.sparse.dims
            change = None if is_same else "differs"
        elif old.is_stored and new.is_stored:
            change = "changed between sparse and dense storage"
        else:
            return
        self._compared[old, new] = self._renamed[old.name, new.name] = None
        if change:
            word = "the constant" if after is not None and after.size <= 8 else "the weight"
            yield Change("weight", "changed", new.name, f"{word} {new.name!r} {change}")

    def _attributes(self, old: Node, new: Node) -> Iterator[Change]:
        before, after, node = _with_defaults(old), _with_defaults(new), node_name(new)
        for name in dict.fromkeys(a.name for a in (*old.proto.attribute, *new.proto.attribute)):
            a = before.get(name)
            b = after.get(name)
            subject = f"the attribute {name!r} of {new}"
            if a is None or b is None:
                text = f"is new: {attribute_text(new, b)}" if b is not None else "is gone"
                yield Change("attribute", "added" if a is None else "removed", node, f"{subject} {text}")
            elif a.HasField("g") and b.HasField("g"):
                yield from self.scopes(old.subgraph(name), new.subgraph(name))
            elif change := _attribute_change(old, a, new, b):
                yield Change("attribute", "changed", node, f"{subject} {change}")

    def _outputs(self, old: Scope, new: Scope) -> Iterator[Change]:
        """Yield changes to which tensors the graph outputs are. These can differ even if all nodes are the same."""
        if new.owner is None:
            named = {tensor.name: tensor for tensor in old.outputs}
            pairs = [(named[tensor.name], tensor) for tensor in new.outputs if tensor.name in named]
        else:
            pairs = list(zip(old.outputs, new.outputs, strict=False))
            if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
                detail = f"a subgraph of {new.owner} has a different number of inputs or outputs"
                yield Change("node", "changed", node_name(new.owner), detail)
        for a, b in pairs:
            if not self._same_role(a, b):
                yield Change("output", "changed", b.name, f"the output {b.name!r} is {_role(b)}, was {_role(a)}")
            yield from self._weight(a, b)

    def _other_weights(self, old: Scope, new: Scope) -> Iterator[Change]:
        """Yield changes to the weights that were not already compared as inputs of paired nodes."""
        seen = {tensor for pair in self._compared for tensor in pair}
        before, after = ({t.name: t for t in _constants(scope) if t not in seen} for scope in (old, new))
        for name, tensor in after.items():
            if name in before:
                yield from self._weight(before[name], tensor)
            else:
                yield Change("weight", "added", name, f"{_role(tensor)} is new")
        for name in (name for name in before if name not in after):
            yield Change("weight", "removed", name, f"{_role(before[name])} is gone")


def _constants(scope: Scope) -> list[Tensor]:
    return [tensor for tensor in scope.tensors.values() if tensor.is_stored or has_value(tensor)]


def _role(tensor: Tensor) -> str:
    """Describe a node's input or a graph's output for a message."""
    if (value := stored(tensor)) is not None:
        return f"the constant {tensor.name!r} ({value})"
    return repr(tensor.name) if tensor else "left out"


def _trimmed(tensors: list[Tensor]) -> list[Tensor]:
    """Drop omitted optional tensors from the end of a list."""
    return tensors[: max((i + 1 for i, tensor in enumerate(tensors) if tensor), default=0)]


def _used(tensors: list[Tensor]) -> list[bool]:
    return list(map(bool, _trimmed(tensors)))


def _with_defaults(node: Node) -> dict[str, AttributeProto]:
    schema = node.schema
    formals = schema.attributes.items() if schema is not None else ()
    defaults = {name: formal.default_value for name, formal in formals if formal.default_value.type}
    return defaults | {attribute.name: attribute for attribute in node.proto.attribute}


def _attribute_change(old: Node, a: AttributeProto, new: Node, b: AttributeProto) -> str | None:
    if a.ref_attr_name or b.ref_attr_name:  # inside a function, it may refer to an attribute of the calling node
        is_same = a.ref_attr_name == b.ref_attr_name
        return None if is_same else f"is {attribute_text(new, b)}, was {attribute_text(old, a)}"
    if new.op_type.startswith("TreeEnsemble") and (change := tree_change(old, new, b.name)):
        return change
    before, after = helper.get_attribute_value(a), helper.get_attribute_value(b)
    if a.type == b.type and a.type in (AttributeProto.TENSOR, AttributeProto.TENSORS):
        lists: list[list[TensorProto]] = [value if isinstance(value, list) else [value] for value in (before, after)]
        if len(lists[0]) == len(lists[1]):
            return _first_change(old.scope, new.scope, *lists)
    # Compare as text, so that NaN equals NaN.
    return None if repr(before) == repr(after) else f"is {attribute_text(new, b)}, was {attribute_text(old, a)}"


def _first_change(old: Scope, new: Scope, before: list[TensorProto], after: list[TensorProto]) -> str | None:
    """Describe the first difference between two equally long lists of constants."""
    for a, b in zip(before, after, strict=True):
        if change := constant_change(StoredTensor(a, old.index.weights), StoredTensor(b, new.index.weights)):
            return change
    return None
