"""Match the tensors of one graph to those of another, by name and by structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from onnx import AttributeProto, TensorProto

from onnxchain.loaders.graph.ir import Node, Scope, Tensor, constant_node_value, stored_or_default_value
from onnxchain.loaders.graph.weights import Span

_SAMPLE_BYTES = 256


def computing_nodes(scope: Scope) -> list[Node]:
    """Return a scope's nodes in topological order, except Constant nodes, which count as weights."""
    return [node for node in scope.sorted_nodes() if constant_node_value(node) is None]


def has_value(tensor: Tensor) -> bool:
    """Return whether a tensor is a dense constant, or an input with a default value."""
    return stored_or_default_value(tensor) is not None


def computed_inputs(node: Node) -> list[Tensor]:
    """Return the tensors that a node depends on, except constants and inputs with a default value."""
    return [tensor for tensor in node.dependencies() if not has_value(tensor)]


class Alignment:
    """Pairs the inputs and computed tensors of a new graph with those of an old one.

    Pairs propagate backwards from the outputs as well as forwards from the inputs, so the tensors on both sides of a
    changed node are still paired.
    """

    def __init__(self) -> None:
        self.pairs: dict[Tensor, Tensor] = {}
        """Maps each tensor of the new graph to its counterpart in the old one."""
        self._taken: set[Tensor] = set()
        self._signatures: dict[Tensor, int] = {}

    def align(self, old: Scope, new: Scope) -> None:
        """Pair the tensors of the main graphs, or of two subgraphs whose outer scopes are aligned."""
        for scope in (old, new):
            self._compute_signatures(scope)
        self._pair_all(_ports(new.inputs, old.inputs, new))
        start = dict(self.pairs), set(self._taken)
        self._complete(old, new, same_name := _pairs_by_name(old, new))
        # Names can mislead: a tool that renumbers tensors gives old names to other tensors. So also try without them.
        if same_name and (mismatches := self._count_mismatches(new)) > 1:
            by_name, (self.pairs, self._taken) = (self.pairs, self._taken), start
            self._complete(old, new, ())
            if self._count_mismatches(new) >= mismatches:
                self.pairs, self._taken = by_name

    def fits(self, node: Node) -> bool:
        """Return whether a new node has the same op as its counterpart, and their computed inputs are paired."""
        other = self.counterpart(node)
        if other is None or other.op != node.op:
            return False
        return {self.pairs.get(tensor) for tensor in computed_inputs(node)} == set(computed_inputs(other))

    def _count_mismatches(self, new: Scope) -> float:
        """Count the nodes that do not match their counterparts. A node that differs only in constants counts half."""

        def cost(node: Node) -> float:
            other = self.counterpart(node)
            if other is None or not self.fits(node):
                return 1
            ours, theirs = ({self._signature(t) for t in each.inputs if has_value(t)} for each in (node, other))
            return 0 if ours == theirs else 0.5

        return sum(map(cost, computing_nodes(new)))

    def _complete(self, old: Scope, new: Scope, given: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Add the `given` pairs, then pair the remaining tensors by structure."""
        self._pair_all(given)
        self._pair_all(_ports(new.outputs, old.outputs, new))
        self._spread_backwards(list(self.pairs) if new.owner is None else [t for t in self.pairs if t.scope is new])
        by_signature: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in reversed(_results(old)):
            if tensor not in self._taken:
                by_signature[self._signatures[tensor]].append(tensor)
        for tensor in _results(new):
            if tensor not in self.pairs and (equal := by_signature[self._signatures[tensor]]):
                self._pair(tensor, equal.pop())
        self.spread_forwards(new)

    def counterpart(self, node: Node) -> Node | None:
        """Return the old node whose outputs are paired with a new node's outputs, if there is one."""
        return next((self.pairs[t].producer for t in node.outputs if t in self.pairs), None)

    def force_pair(self, new: Tensor, old: Tensor) -> None:
        """Pair two tensors even if either is already paired, for example because their values match."""
        self.pairs[new] = old
        self._taken.add(old)

    def spread_forwards(self, new: Scope) -> None:
        """Pair each unpaired node with an unpaired old node that has the same op and corresponding inputs."""
        for node in computing_nodes(new):
            read = [self.pairs.get(tensor) for tensor in computed_inputs(node)]
            if not read or read[0] is None or any(tensor in self.pairs for tensor in node.outputs):
                continue
            free = [other for other in read[0].readers if other.op == node.op and self._taken.isdisjoint(other.outputs)]
            if alike := [other for other in free if set(computed_inputs(other)) == set(read)]:
                wanted = set(map(self._signature, node.inputs))
                best = max(alike, key=lambda other: len(wanted.intersection(map(self._signature, other.inputs))))
                self._pair_all(zip(node.outputs, best.outputs, strict=False))

    def _pair(self, new: Tensor, old: Tensor) -> bool:
        is_free = bool(new and old) and new not in self.pairs and old not in self._taken
        if is_free:
            self.force_pair(new, old)
        return is_free

    def _pair_all(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [new for new, old in pairs if self._pair(new, old)]

    def _spread_backwards(self, pending: list[Tensor]) -> None:
        """Starting from paired tensors, pair the inputs of their producers, and continue towards the graph inputs."""
        for tensor in pending:
            new, old = tensor.producer, self.pairs[tensor].producer
            if new is None or old is None:
                continue
            if new.op == old.op:
                pending += self._pair_all(zip(new.outputs, old.outputs, strict=False))
            new_inputs, old_inputs = computed_inputs(new), computed_inputs(old)
            by_position = list(zip(new_inputs, old_inputs, strict=True)) if len(new_inputs) == len(old_inputs) else []
            # Inputs with the same signature belong together, even if their positions have changed.
            by_signature = {self._signature(b): b for b in reversed(old_inputs)}
            pending += self._pair_all((a, b) for a, b in by_position if self._signature(a) == self._signature(b))
            pending += self._pair_all((a, b) for a in new_inputs if (b := by_signature.get(self._signature(a))))
            for a, b in by_position:
                if a.producer and b.producer and self._resemble(a.producer, b.producer):
                    # A consumer may have moved to another output of the same node.
                    alike = zip(a.producer.outputs, b.producer.outputs, strict=False)
                    is_open = a not in self.pairs and b not in self._taken and a.producer.op == b.producer.op
                    pending += self._pair_all([*alike, (a, b)] if is_open else [(a, b)])

    def _resemble(self, new: Node, old: Node) -> bool:
        new_inputs, old_inputs = ({self._signature(t) for t in computed_inputs(node)} for node in (new, old))
        return new.op == old.op or new_inputs == old_inputs

    def _compute_signatures(self, scope: Scope) -> None:
        """Give each tensor a structural hash. Tensors computed the same way from the same inputs get equal ones."""
        for position, tensor in enumerate(scope.inputs):
            if not has_value(tensor):
                self._signatures[tensor] = hash(tensor.name if scope.owner is None else position)
        for node in computing_nodes(scope):
            plain = [a for a in node.proto.attribute if a.type not in (AttributeProto.GRAPH, AttributeProto.TENSOR)]
            attributes = frozenset(attribute.SerializeToString() for attribute in plain)
            signature = (node.op, attributes, *map(self._signature, node.dependencies()))
            self._signatures |= {tensor: hash((signature, i)) for i, tensor in enumerate(node.outputs) if tensor}

    def _signature(self, tensor: Tensor) -> int:
        if tensor not in self._signatures:
            stored = stored_or_default_value(tensor)
            self._signatures[tensor] = 0 if stored is None else hash((*stored.dims, _sample(tensor, stored)))
        return self._signatures[tensor]


def _sample(tensor: Tensor, stored: TensorProto) -> bytes:
    """Return the first bytes of a constant, which are enough to tell it from the model's other constants."""
    weights = tensor.scope.index.weights
    if weight := weights.find(stored):
        return bytes(Span(weight.span.file, weight.span.offset, min(weight.span.length, _SAMPLE_BYTES)).read())
    if weights.is_absent(stored) or stored.data_type == TensorProto.STRING:
        return b"".join(stored.string_data)
    return weights.read(stored).tobytes()[:_SAMPLE_BYTES]


def _results(scope: Scope) -> list[Tensor]:
    return [tensor for node in computing_nodes(scope) for tensor in node.outputs if tensor]


def _ports(new: list[Tensor], old: list[Tensor], scope: Scope) -> list[tuple[Tensor, Tensor]]:
    """Pair inputs or outputs: by name in the main graph, and by position in a subgraph."""
    if scope.owner is not None:
        return list(zip(new, old, strict=False))
    named = {tensor.name: tensor for tensor in old}
    return [(tensor, named[tensor.name]) for tensor in new if tensor.name in named]


def _pairs_by_name(old: Scope, new: Scope) -> list[tuple[Tensor, Tensor]]:
    """Pair tensors that have the same name. Return no pairs if most of them have dissimilar producers."""
    named = {tensor.name: tensor for tensor in _results(old) + old.inputs}
    pairs = [(tensor, named[tensor.name]) for tensor in _results(new) + new.inputs if tensor.name in named]
    producers = [(a.producer, b.producer) for a, b in pairs if a.producer and b.producer and not a.is_output]
    same_op = [zip(a.inputs, b.inputs, strict=False) for a, b in producers if a.op == b.op]
    alike = sum(any(x.name == y.name for x, y in inputs) for inputs in same_op)
    return pairs if 2 * alike >= len(producers) else []
