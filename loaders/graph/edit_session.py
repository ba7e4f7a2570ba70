"""A graph in a user's hands: finding what the user names, and keeping the names that must stay."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence

from onnx import TensorProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, IncrementalAnalysis, reconcile_declarations
from onnxchain.loaders.graph.ir import Index, Node, Scope, Tensor, edits


class EditSession:
    """What the editing methods remember between calls."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.scope = index.main
        """Where names are looked up first, and where new nodes go unless their inputs lie deeper."""
        scopes = list(index.main.walk())
        self.undefined = {t for scope in scopes for t in scope.tensors.values() if t.is_used and not t.is_defined}
        """What was wrong with the model before the user had it."""
        self._former: dict[str, Tensor] = {}
        self._nodes: dict[str, dict[Node, None]] = {}
        self._holders: dict[Node, None] = {}
        self._analysis: IncrementalAnalysis | None = None
        for scope in scopes:
            for node in scope.nodes:
                self.node_changed(node)

    @staticmethod
    def of(index: Index) -> EditSession:
        """The index's open session. If it has none, this opens one."""
        if not isinstance(index.observer, EditSession):
            index.observer = EditSession(index)
        return index.observer

    def finalize(self) -> None:
        """Refuse edits that leave the graph broken, and correct the declared types and shapes that they made wrong."""
        for scope in self.index.main.walk():
            _check_links(scope, self.undefined)
        if self.index.edited:
            analysis = Analysis(self.index, Assumptions(names_are_sizes=True))  # which refuses a cycle
            reconcile_declarations(analysis, outputs=True)

    def node_changed(self, node: Node) -> None:
        self._nodes.setdefault(node.name, {})[node] = None
        if node.scope.owner is not None:
            self._holders[node.scope.owner] = None
        if self._analysis is not None:
            self._analysis.node_changed(node)

    @property
    def analysis(self) -> IncrementalAnalysis:
        """The types and shapes of the graph as it is now. Inference starts at the first question."""
        if self._analysis is None:
            self._analysis = IncrementalAnalysis(self.index)
        return self._analysis

    def set_constant(self, tensor: Tensor, value: TensorProto) -> None:
        if tensor.is_input:  # a model before IR 4, whose declaration of this weight may no longer fit
            edits.allow_unlisted_initializers(self.index)
        edits.set_constant(tensor, value)
        if self._analysis is not None:
            self._analysis.constant_changed(tensor)

    def named(self, name: str) -> Node | None:
        found = [node for node in self._nodes.get(name, ()) if name and node.name == name and node.is_present]
        return min(found, key=lambda node: node.scope.owner is not None, default=None)

    def node(self, node: Node | str) -> Node:
        if isinstance(node, Node):
            if node.scope.index is not self.index or not node.is_present:
                raise InputError(f"{node} is not in this graph. It was removed, or it is another graph's.")
            return node
        if (found := self.named(node)) is None:
            raise InputError(f"unknown node {node!r}.{did_you_mean(node, filter(self.named, self._nodes))}")
        return found

    def node_name(self, wanted: str | None, stem: str) -> str:
        """The name for a new node."""
        if wanted and self.named(wanted):
            raise InputError(f"the graph already has a node {wanted!r}.")
        while not wanted or self.named(wanted):
            wanted = self.index.fresh_name(stem)
        return wanted

    def tensor(self, tensor: Tensor | str, scope: Scope | None = None) -> Tensor:
        """The tensor that a name means in a scope, or else in the one subgraph that has it."""
        if isinstance(tensor, Tensor):
            if tensor.scope.index is not self.index:
                raise InputError(f"tensor {tensor.name!r} is another graph's. Give its name.")
            return tensor
        if not isinstance(tensor, str):
            raise InputError(f"expected a tensor or its name, not {tensor!r}. A node's tensors are its `outputs`.")
        if not tensor:
            return self.index.omitted
        if found := self._find(tensor, scope or self.scope) or self._former.get(tensor):
            return found
        names = (name for inner in self.index.main.walk() for name, t in inner.tensors.items() if t.is_defined)
        raise InputError(f"unknown tensor {tensor!r}.{did_you_mean(tensor, names)}")

    def home(self, inputs: Sequence[Tensor], outputs: Iterable[Tensor | str]) -> Scope:
        """The scope for a new node."""
        scope = innermost([self.scope, *(tensor.scope for tensor in inputs)])
        known = [self._find(item, scope) if isinstance(item, str) else self.tensor(item) for item in outputs]
        for tensor in filter(None, known):
            if tensor.is_defined:
                raise InputError(f"the graph already has a tensor {tensor.name!r}.")
            scope = innermost([scope, tensor.scope])
        for tensor in filter(None, known):
            if tensor.is_used and tensor.scope is not scope:
                raise InputError(f"{tensor.name!r} cannot be made from tensors that live inside a subgraph.")
        return scope

    def move_output(self, old: Tensor, new: Tensor) -> None:
        """Make the graph outputs that are one tensor give another's value, under the name that they have."""
        scope, name = old.scope, old.name
        if old.is_input and scope.owner is None:
            raise InputError(f"{name!r} is both an input and an output of the model, so they cannot differ.")
        edits.rename(old, self.index.fresh_name(name))
        if new.producer is not None and new.scope is scope and not new.is_output:
            self._former[new.name] = new
            edits.rename(new, name)
        else:
            new = edits.add_node(scope, "Identity", [new], [self.index.local(scope, name)]).outputs[0]
        for inner in itertools.takewhile(lambda _: old.is_output, scope.walk()):
            for port in [port for port in inner.output_ports if port.tensor is old]:
                edits.set_port(port, new)

    def _find(self, name: str, scope: Scope) -> Tensor | None:
        if (tensor := scope.find(name)) or name not in self.index.names:
            return tensor
        scopes = (inner for holder in self._holders if holder.is_present for inner in holder.subgraphs)
        found = [inner.tensors[name] for inner in scopes if name in inner.tensors]
        if len(found) > 1:
            raise InputError(f"{len(found)} subgraphs have a tensor {name!r}. Give the Tensor, not its name.")
        return found[0] if found else None


def is_within(node: Node, nodes: Container[Node | None]) -> bool:
    """Whether a node is among the nodes, or in a subgraph of one."""
    return node in nodes or (node.scope.owner is not None and is_within(node.scope.owner, nodes))


def innermost(scopes: Iterable[Scope]) -> Scope:
    """The scope that sees all of these."""
    lines = [_lineage(scope) for scope in set(scopes)]
    longest = max(lines, key=len)
    if any(line[0] not in longest for line in lines):
        raise InputError("no node can read tensors of two subgraphs that lie side by side.")
    return longest[0]


def _lineage(scope: Scope) -> list[Scope]:
    return [scope, *(_lineage(scope.parent) if scope.parent else ())]


def _check_links(scope: Scope, excused: set[Tensor]) -> None:
    for name, tensor in scope.tensors.items():
        if tensor.name != name:
            raise InputError(f"the name of tensor {name!r} was assigned to. Use graph.rename(old, new).")
        if tensor.is_used and not tensor.is_defined and tensor not in excused:
            use = f"is read by {next(iter(tensor.readers))}" if tensor.readers else "is an output"
            raise InputError(
                f"tensor {name!r} {use}, but its node was removed. Use replace_all_inputs, or make a node for it."
            )
    for node in scope.nodes:
        if [getattr(t, "name", None) for t in node.inputs + node.outputs] != [*node.proto.input, *node.proto.output]:
            raise InputError(
                f"the inputs or outputs of {node} were changed in place. Use the graph's methods, such as "
                "replace_all_inputs(old, new, ops=[node])."
            )
