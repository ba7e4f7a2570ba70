"""`GraphPattern`: onnx-graphsurgeon's way to write a pattern, for any kind of model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import EditSession, Graph
from onnxchain.loaders.graph.io import is_surgeon_graph
from onnxchain.loaders.graph.rewriter import (
    DagPattern,
    InvalidPatternError,
    PatternDefinition,
    PatternMapping,
    PatternPart,
    View,
    identity_view,
    in_graph_order,
)
from onnxchain.loaders.sources import to_graph
from onnxchain.loaders.surgery.graphsurgeon_view import GraphsurgeonView


class GraphPattern:
    """A pattern of nodes and sub-patterns. Its tensors are the numbers that its methods return.

    A tensor that it makes and does not declare as an output must not be a graph output, or be read outside it.
    """

    def __init__(self) -> None:
        self._sketch = PatternDefinition()

    def variable(self) -> int:
        """A new input of the pattern, which matches any tensor."""
        self._sketch.inputs.append(self._new_tensor())
        return self._sketch.inputs[-1]

    def constant(self, name: str | None = None) -> int:
        """A tensor that matches an initializer or a Constant node's output. One name is one tensor."""
        name = name or f"unnamed_constant_tensor_{self._sketch.tensor_count}"
        if name not in self._sketch.constants:
            self._sketch.constants[name] = self._new_tensor()
        return self._sketch.constants[name]

    def add(
        self,
        name: str,
        op: str | GraphPattern,
        inputs: Sequence[int] | None = None,
        check_func: Callable[[Any], object] | None = None,
        num_output_tensors: int = 1,
    ) -> Any:
        """Add a node or a sub-pattern, and get its output, a tuple of several, or None.

        `op` may be `A|B`, `domain::A` or `*`. `check_func` gets the node, or the sub-pattern's mapping.
        """
        # By position, onnx-graphsurgeon takes these two the other way round.
        given: Any = (
            (check_func, inputs) if callable(inputs) or isinstance(check_func, Sequence) else (inputs, check_func)
        )
        if name in self._sketch.parts:
            raise InputError(f"the pattern already has a node {name!r}.")
        if op is self or not isinstance(op, str | GraphPattern):
            raise InputError(f"the op of {name!r} must be a name or another GraphPattern, not {op!r}.")
        read = self._own(given[0] or [])
        made = [self._new_tensor() for _ in range(num_output_tensors)]
        self._sketch.parts[name] = PatternPart(op if isinstance(op, str) else op._sketch, read, made, given[1])
        return made[0] if len(made) == 1 else tuple(made) or None

    def set_output_tensors(self, output_tensors: Sequence[int]) -> None:
        """Declare the tensors that may be used outside the pattern."""
        outputs, made = self._own(output_tensors), {n for part in self._sketch.parts.values() for n in part.outputs}
        if not made.issuperset(outputs):
            raise InputError("an output of a pattern must come from one of its nodes.")
        self._sketch.outputs = outputs

    def match_all(self, graph: ModelSource) -> list[PatternMapping]:
        """The matches in a model, in its subgraphs too. They may overlap.

        For a `Graph` or a `gs.Graph` they hold its own nodes and tensors, ready to be edited.
        """
        opened, view = _open(graph)
        try:
            dag = DagPattern(self._sketch, view)
        except InvalidPatternError:
            return []
        nodes = opened.get_nodes(subgraphs=True)
        return [dag.mapping(match) for match in in_graph_order(dag.matcher.match_all(nodes), nodes)]

    def explain(self, graph: ModelSource, node: Any) -> str | None:
        """Why no match holds a node, which may be given by name. None if one does."""
        opened, view = _open(graph)
        own = next((own for own in opened.nodes() if view(own) is node), None)
        own = own or EditSession.of(opened.index).node(node if isinstance(node, str) else node.name)
        try:
            miss = DagPattern(self._sketch, view).matcher.miss(own, anywhere=True)
        except InvalidPatternError as error:
            return str(error)
        return miss.reason if miss else None

    def _new_tensor(self) -> int:
        self._sketch.tensor_count += 1
        return self._sketch.tensor_count - 1

    def _own(self, tensors: Sequence[int]) -> list[int]:
        if not isinstance(tensors, Sequence) or any(t not in range(self._sketch.tensor_count) for t in tensors):
            raise InputError(f"expected a list of what variable(), constant() and add() returned, not {tensors!r}.")
        return list(tensors)


def _open(model: ModelSource) -> tuple[Graph, View]:
    value = model if isinstance(model, Graph) else Evaluation([model]).result(model)
    if is_surgeon_graph(value):
        mirror = GraphsurgeonView(value)
        return mirror.graph, mirror.originals.__getitem__
    return to_graph(value), identity_view


def definition_of(pattern: GraphPattern) -> PatternDefinition:
    """A pattern in the form that the rewriter compiles."""
    return pattern._sketch
