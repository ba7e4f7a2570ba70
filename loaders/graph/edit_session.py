"""The state behind a user's edits: looking up nodes and tensors by name, and validating the edited graph."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence

from onnx import TensorProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.analysis import Analysis, Assumptions, IncrementalAnalysis, reconcile_declarations
from onnxchain.loaders.graph.ir import Index, Node, Scope, Tensor, edits


class EditSession:
    """The state that the editing methods of `Graph` keep between calls. It observes the index to follow edits."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.scope = index.main
        """The scope in which names are looked up first. New nodes go here, unless an input is in a deeper scope."""
        scopes = list(index.main.walk())
        self.undefined = {t for scope in scopes for t in scope.tensors.values() if not t.is_defined and t.is_used}
        """Tensors that were already used but undefined when the session opened. `finalize` tolerates these."""
        self._by_former_name: dict[str, Tensor] = {}
        self._nodes_by_name: dict[str, dict[Node, None]] = {}
        self._subgraph_owners: dict[Node, None] = {}
        self._analysis: IncrementalAnalysis | None = None
        for scope in scopes:
            for node in scope.nodes:
                self.node_changed(node)

    @staticmethod
    def of(index: Index) -> EditSession:
        """Return the open session of an index, opening one if there is none."""
        if not isinstance(index.observer, EditSession):
            index.observer = EditSession(index)
        return index.observer

    def finalize(self) -> None:
        """Raise if the edits left the graph broken, and correct the declared types and shapes that are now stale."""
        for scope in self.index.main.walk():
            _check_links(scope, self.undefined)
        if self.index.edited:
            analysis = Analysis(self.index, Assumptions(names_are_sizes=True))  # raises on a cycle
            reconcile_declarations(analysis, outputs=True)

    def node_changed(self, node: Node) -> None:
        self._nodes_by_name.setdefault(node.name, {})[node] = None
        if node.scope.owner is not None:
            self._subgraph_owners[node.scope.owner] = None
        if self._analysis is not None:
            self._analysis.node_changed(node)

    @property
    def analysis(self) -> IncrementalAnalysis:
        """The inferred types and shapes of the graph in its current state. Inference starts on first use."""
        if self._analysis is None:
            self._analysis = IncrementalAnalysis(self.index)
        return self._analysis

    def set_constant(self, tensor: Tensor, value: TensorProto) -> None:
        """Replace the value of a constant, and invalidate the shapes that were inferred from it."""
        if tensor.is_input:  # before IR 4 a weight is also declared as an input, which may not fit the new value
            edits.allow_unlisted_initializers(self.index)
        edits.set_constant(tensor, value)
        if self._analysis is not None:
            self._analysis.constant_changed(tensor)

    def named(self, name: str) -> Node | None:
        """Return the node with this name, preferring one in the main graph, or None."""
        if not name or name not in self._nodes_by_name:
            return None
        found = [node for node in self._nodes_by_name[name] if node.name == name and node.is_present]
        return min(found, key=lambda node: node.scope.owner is not None, default=None)

    def node(self, node: Node | str) -> Node:
        """Resolve a node or its name to a node of this graph. Raise `InputError` if there is none."""
        if isinstance(node, Node):
            if node.scope.index is not self.index or not node.is_present:
                raise InputError(f"{node} is not in this graph. It was removed, or it belongs to another graph.")
            return node
        if (found := self.named(node)) is None:
            raise InputError(f"unknown node {node!r}.{did_you_mean(node, filter(self.named, self._nodes_by_name))}")
        return found

    def node_name(self, wanted: str | None, stem: str) -> str:
        """Return the name for a new node: `wanted`, which must be free, or else a unique name based on `stem`."""
        if wanted and self.named(wanted):
            raise InputError(f"the graph already has a node {wanted!r}.")
        while not wanted or self.named(wanted):
            wanted = self.index.fresh_name(stem)
        return wanted

    def tensor(self, tensor: Tensor | str, scope: Scope | None = None) -> Tensor:
        """Resolve a tensor or its name. A name is looked up in `scope`, and then in the one subgraph that has it."""
        if isinstance(tensor, Tensor):
            if tensor.scope.index is not self.index:
                raise InputError(f"tensor {tensor.name!r} belongs to another graph. Pass its name instead.")
            return tensor
        if not isinstance(tensor, str):
            raise InputError(f"expected a tensor or its name, not {tensor!r}. A node's tensors are its `outputs`.")
        if not tensor:
            return self.index.omitted
        if found := self._find(tensor, scope or self.scope) or self._by_former_name.get(tensor):
            return found
        names = (name for inner in self.index.main.walk() for name, t in inner.tensors.items() if t.is_defined)
        raise InputError(f"unknown tensor {tensor!r}.{did_you_mean(tensor, names)}")

    def home(self, inputs: Sequence[Tensor], outputs: Iterable[Tensor | str]) -> Scope:
        """Return the scope in which a new node with these inputs and outputs belongs."""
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
        """Make the graph outputs that return `old` return the value of `new`. The outputs keep their name."""
        scope, name = old.scope, old.name
        if old.is_input and scope.owner is None:
            raise InputError(f"{name!r} is both an input and an output of the model, so they cannot differ.")
        edits.rename(old, self.index.fresh_name(name))
        if new.producer is not None and new.scope is scope and not new.is_output:
            self._by_former_name[new.name] = new
            edits.rename(new, name)
        else:
            new = edits.add_node(scope, "Identity", [new], [self.index.local(scope, name)]).outputs[0]
        for inner in itertools.takewhile(lambda _: old.is_output, scope.walk()):
            for port in [port for port in inner.output_ports if port.tensor is old]:
                edits.set_port(port, new)

    def _find(self, name: str, scope: Scope) -> Tensor | None:
        if (tensor := scope.find(name)) or name not in self.index.names:
            return tensor
        scopes = (inner for holder in self._subgraph_owners if holder.is_present for inner in holder.subgraphs)
        found = [inner.tensors[name] for inner in scopes if name in inner.tensors]
        if len(found) > 1:
            raise InputError(f"{len(found)} subgraphs have a tensor {name!r}. Give the Tensor, not its name.")
        return found[0] if found else None


def is_within(node: Node, nodes: Container[Node | None]) -> bool:
    """Whether a node is one of `nodes`, or is nested in a subgraph of one of them."""
    return node in nodes or (node.scope.owner is not None and is_within(node.scope.owner, nodes))


def innermost(scopes: Iterable[Scope]) -> Scope:
    """Return the innermost of the scopes, which sees the tensors of all others. Raise if they are not nested."""
    chains = [[scope, *scope.enclosing()] for scope in set(scopes)]
    longest = max(chains, key=len)
    if any(chain[0] not in longest for chain in chains):
        raise InputError("a node cannot read tensors from two subgraphs unless one contains the other.")
    return longest[0]


def _check_links(scope: Scope, already_undefined: set[Tensor]) -> None:
    """Raise if a used tensor lost its producer, or if a name or a node's inputs or outputs were changed directly."""
    for name, tensor in scope.tensors.items():
        if tensor.name != name:
            raise InputError(f"the name of tensor {name!r} was set directly. Use graph.rename(old, new).")
        if not tensor.is_defined and tensor.is_used and tensor not in already_undefined:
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
