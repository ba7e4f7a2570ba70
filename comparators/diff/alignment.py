"""Which tensor of one graph stands for which of another, going by names and structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from onnx import AttributeProto, TensorProto

from onnxchain.loaders.graph.ir import Node, Scope, Tensor, constant_node_value, stored_or_default_value
from onnxchain.loaders.graph.weights import Span

_SAMPLE = 256


def computing_nodes(scope: Scope) -> list[Node]:
    """The nodes in running order. A Constant node counts as a weight."""
    return [node for node in scope.sorted_nodes() if constant_node_value(node) is None]


def computed_inputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.dependencies() if stored_or_default_value(tensor) is None]


class Alignment:
    """Pairs the inputs and computed tensors of a new graph with those of an old one.

    The pairs go on past a changed node, since they spread backwards from the outputs as well as forwards.
    """

    def __init__(self) -> None:
        self.pairs: dict[Tensor, Tensor] = {}
        """From new to old."""
        self._taken: set[Tensor] = set()
        self._signatures: dict[Tensor, int] = {}

    def align(self, old: Scope, new: Scope) -> None:
        """Pair the tensors of the main graphs, or of two subgraphs whose outer scopes are aligned."""
        for scope in (old, new):
            self._sign(scope)
        self._pair_all(_ports(new.inputs, old.inputs, new))
        start = dict(self.pairs), set(self._taken)
        self._complete(old, new, namesakes := _namesakes(old, new))
        # A tool that numbers tensors anew from some node on gives old names to other tensors.
        if namesakes and (misfit := self._misfit(new)) > 1:
            by_name, (self.pairs, self._taken) = (self.pairs, self._taken), start
            self._complete(old, new, ())
            if self._misfit(new) >= misfit:
                self.pairs, self._taken = by_name

    def fits(self, node: Node) -> bool:
        """Whether a new node has the op of its counterpart, and reads the counterparts of what that reads."""
        other = self.counterpart(node)
        if other is None or other.op != node.op:
            return False
        return {self.pairs.get(tensor) for tensor in computed_inputs(node)} == set(computed_inputs(other))

    def _misfit(self, new: Scope) -> float:
        """The number of nodes that do not fit. One that has only other constants counts half."""

        def cost(node: Node) -> float:
            other = self.counterpart(node)
            if other is None or not self.fits(node):
                return 1
            ours, theirs = (
                {self._signature(t) for t in n.inputs if stored_or_default_value(t) is not None} for n in (node, other)
            )
            return (ours != theirs) / 2

        return sum(map(cost, computing_nodes(new)))

    def _complete(self, old: Scope, new: Scope, given: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._pair_all(given)
        self._pair_all(_ports(new.outputs, old.outputs, new))
        self._spread_backwards(list(self.pairs) if new.owner is None else [t for t in self.pairs if t.scope is new])
        twins: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in reversed(_results(old)):
            if tensor not in self._taken:
                twins[self._signatures[tensor]].append(tensor)
        for tensor in _results(new):
            if tensor not in self.pairs and (equal := twins[self._signatures[tensor]]):
                self._pair(tensor, equal.pop())
        self.spread_forwards(new)

    def counterpart(self, node: Node) -> Node | None:
        """The old node that makes what a new one makes."""
        return next((self.pairs[t].producer for t in node.outputs if t in self.pairs), None)

    def insist(self, new: Tensor, old: Tensor) -> None:
        """Pair two tensors on other evidence, whatever they were paired with."""
        self.pairs[new] = old
        self._taken.add(old)

    def spread_forwards(self, new: Scope) -> None:
        """Pair each node that is left with a like one that reads the same."""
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
            self.insist(new, old)
        return is_free

    def _pair_all(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [new for new, old in pairs if self._pair(new, old)]

    def _spread_backwards(self, pending: list[Tensor]) -> None:
        for tensor in pending:
            new, old = tensor.producer, self.pairs[tensor].producer
            if new is None or old is None:
                continue
            if new.op == old.op:
                pending += self._pair_all(zip(new.outputs, old.outputs, strict=False))
            ours, theirs = computed_inputs(new), computed_inputs(old)
            by_place = list(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else []
            # Inputs that are computed alike belong together even if they have changed places.
            signed = {self._signature(b): b for b in reversed(theirs)}
            anywhere = by_place + [(a, signed[self._signature(a)]) for a in ours if self._signature(a) in signed]
            pending += self._pair_all((a, b) for a, b in anywhere if self._signature(a) == self._signature(b))
            for a, b in by_place:
                if a.producer and b.producer and self._resemble(a.producer, b.producer):
                    # A reader may have moved to another output of the same node.
                    alike = zip(a.producer.outputs, b.producer.outputs, strict=False)
                    is_open = a not in self.pairs and b not in self._taken and a.producer.op == b.producer.op
                    pending += self._pair_all([*alike, (a, b)] if is_open else [(a, b)])

    def _resemble(self, new: Node, old: Node) -> bool:
        ours, theirs = ({self._signature(t) for t in computed_inputs(node)} for node in (new, old))
        return new.op == old.op or ours == theirs

    def _sign(self, scope: Scope) -> None:
        """Give tensors equal numbers if they are computed in the same way from the same inputs."""
        for position, tensor in enumerate(scope.inputs):
            if stored_or_default_value(tensor) is None:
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
    """Enough of a constant to tell it from the others of its model."""
    weights = tensor.scope.index.weights
    if weight := weights.find(stored):
        return bytes(Span(weight.span.file, weight.span.offset, min(weight.span.length, _SAMPLE)).read())
    if weights.is_absent(stored) or stored.data_type == TensorProto.STRING:
        return b"".join(stored.string_data)
    return weights.read(stored).tobytes()[:_SAMPLE]


def _results(scope: Scope) -> list[Tensor]:
    return [tensor for node in computing_nodes(scope) for tensor in node.outputs if tensor]


def _ports(new: list[Tensor], old: list[Tensor], scope: Scope) -> list[tuple[Tensor, Tensor]]:
    if scope.owner is not None:
        return list(zip(new, old, strict=False))
    named = {tensor.name: tensor for tensor in old}
    return [(tensor, named[tensor.name]) for tensor in new if tensor.name in named]


def _namesakes(old: Scope, new: Scope) -> list[tuple[Tensor, Tensor]]:
    """Tensors of one name, unless most of those are made in unlike ways."""
    named = {tensor.name: tensor for tensor in _results(old) + old.inputs}
    found = [(tensor, named[tensor.name]) for tensor in _results(new) + new.inputs if tensor.name in named]
    makers = [(a.producer, b.producer) for a, b in found if a.producer and b.producer and not a.is_output]
    alike = sum(
        a.op == b.op and any(x.name == y.name for x, y in zip(a.inputs, b.inputs, strict=False)) for a, b in makers
    )
    return found if 2 * alike >= len(makers) else []
