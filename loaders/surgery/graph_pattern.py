"""`GraphPattern`: onnx-graphsurgeon's API for building patterns, usable on a model in any form."""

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
)
from onnxchain.loaders.sources import to_graph
from onnxchain.loaders.surgery.graphsurgeon_view import GraphsurgeonView


class GraphPattern:
    """A pattern of nodes and sub-patterns. Its tensors are identified by the integer ids that its methods return.

    A tensor that the pattern produces but does not declare as an output is internal: it only matches a tensor that is
    not a graph output and has no consumer outside the match.
    """

    def __init__(self) -> None:
        self._definition = PatternDefinition()

    def variable(self) -> int:
        """Add a pattern input that matches any tensor, and return its id."""
        self._definition.inputs.append(self._new_tensor())
        return self._definition.inputs[-1]

    def constant(self, name: str | None = None) -> int:
        """Return the id of a tensor that matches an initializer or a Constant's output. Equal names share an id."""
        name = name or f"unnamed_constant_tensor_{self._definition.tensor_count}"
        if name not in self._definition.constants:
            self._definition.constants[name] = self._new_tensor()
        return self._definition.constants[name]

    def add(
        self,
        name: str,
        op: str | GraphPattern,
        inputs: Sequence[int] | None = None,
        check_func: Callable[[Any], object] | None = None,
        num_output_tensors: int = 1,
    ) -> Any:
        """Add a node or sub-pattern. Return the id of its output, a tuple of ids for several, or None for no output.

        `op` is an op type, `A|B` for alternatives, `domain::A`, or `*` for any op. `check_func` is an extra condition,
        which is called with the matched node, or with the `PatternMapping` of a sub-pattern.
        """
        # onnx-graphsurgeon takes `check_func` before `inputs`, so accept the two positional arguments in either order.
        is_swapped = callable(inputs) or isinstance(check_func, Sequence)
        given: Any = (check_func, inputs) if is_swapped else (inputs, check_func)
        if name in self._definition.parts:
            raise InputError(f"the pattern already has a node {name!r}.")
        if op is self or not isinstance(op, str | GraphPattern):
            raise InputError(f"the op of {name!r} must be a name or another GraphPattern, not {op!r}.")
        input_ids = self._checked_ids(given[0] or [])
        produced = [self._new_tensor() for _ in range(num_output_tensors)]
        part = op if isinstance(op, str) else op._definition
        self._definition.parts[name] = PatternPart(part, input_ids, produced, given[1])
        return produced[0] if len(produced) == 1 else tuple(produced) or None

    def set_output_tensors(self, output_tensors: Sequence[int]) -> None:
        """Declare the tensors that may be used outside the pattern."""
        outputs = self._checked_ids(output_tensors)
        produced = {n for part in self._definition.parts.values() for n in part.outputs}
        if not produced.issuperset(outputs):
            raise InputError("an output of a pattern must come from one of its nodes.")
        self._definition.outputs = outputs

    def match_all(self, graph: ModelSource) -> list[PatternMapping]:
        """Return all matches in a model, including its subgraphs. Matches may overlap.

        If `graph` is a `Graph` or a `gs.Graph`, the matches refer to its own nodes and tensors, so they can be edited.
        """
        opened, view = _open(graph)
        try:
            dag = DagPattern(self._definition, view)
        except InvalidPatternError:
            return []
        nodes = opened.get_nodes(subgraphs=True)
        positions = {node: position for position, node in enumerate(nodes)}
        matches = sorted(dag.matcher.match_all(nodes), key=lambda match: positions[match.nodes[0]])
        return [dag.mapping(match) for match in matches]

    def explain(self, graph: ModelSource, node: Any) -> str | None:
        """Explain why no match contains a node, or return None if one does. The node may be given by name."""
        opened, view = _open(graph)
        graph_node = next((graph_node for graph_node in opened.nodes() if view(graph_node) is node), None)
        graph_node = graph_node or EditSession.of(opened.index).node(node if isinstance(node, str) else node.name)
        try:
            miss = DagPattern(self._definition, view).matcher.miss(graph_node, anywhere=True)
        except InvalidPatternError as error:
            return str(error)
        return miss.reason if miss else None

    def _new_tensor(self) -> int:
        self._definition.tensor_count += 1
        return self._definition.tensor_count - 1

    def _checked_ids(self, tensors: Sequence[int]) -> list[int]:
        """Check that all ids belong to this pattern, and return them as a list."""
        if not isinstance(tensors, Sequence) or any(t not in range(self._definition.tensor_count) for t in tensors):
            raise InputError(f"expected a list of what variable(), constant() and add() returned, not {tensors!r}.")
        return list(tensors)


def _open(model: ModelSource) -> tuple[Graph, View]:
    """Return a model's `Graph`, and a function that maps its nodes and tensors to the caller's own objects."""
    value = model if isinstance(model, Graph) else Evaluation([model]).result(model)
    if is_surgeon_graph(value):
        mirror = GraphsurgeonView(value)
        return mirror.graph, mirror.originals.__getitem__
    return to_graph(value), identity_view


def definition_of(pattern: GraphPattern) -> PatternDefinition:
    """Return the pattern's definition, in the form that the rewriter compiles."""
    return pattern._definition
