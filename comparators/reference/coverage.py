"""Which branches and tree leaves of the reference the feeds of a check have reached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis, taken_branch
from onnxchain.loaders.graph.ir import Node, Scope
from onnxchain.loaders.graph.passes import add_observed_output, expose
from onnxchain.runners.inputs.generated.trees import Forest, is_tree_ensemble
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import Side

_BRANCHES = {1: "then_branch", 0: "else_branch"}
_SQUEEZE_OPS = {"Constant", "Identity", "Squeeze"}
"""PyTorch exports `squeeze(dim)` as an If with only these ops. One of its branches usually cannot run."""


class Coverage:
    """Observes the runs of a side. Run `side`, which also returns the conditions of Ifs and the inputs of trees."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._seen: dict[str, tuple[Node, set[int]]] = {}
        self._forests: dict[str, tuple[Forest, set[int]]] = {}
        self.extra_outputs: list[str] = []
        if not (model := side.traceable) or not any(n.op == "If" or is_tree_ensemble(n) for n in model.graph.nodes()):
            return
        graph = side.graph.copy()
        main = graph.index.main
        goes_inside = isinstance(model.backend, OnnxrtBackend) and graph.opsets.get("", 0) >= 11
        for node in filter(is_tree_ensemble, list(main.nodes)):
            with suppress(KeyError, IndexError, ValueError):  # the backend reports a malformed ensemble
                forest = Forest(node)
                self._forests[add_observed_output(node.inputs[0], TensorProto.DOUBLE)] = forest, set()
        for node in list(_branching_nodes(main, goes_inside)):
            if condition := node.inputs[0] if node.scope is main else expose(node.inputs[0], node.scope):
                self._seen[add_observed_output(condition, TensorProto.INT32)] = node, set()
        self.extra_outputs = [*self._forests, *self._seen]
        self.side = replace(side, graph=graph) if self.extra_outputs else side

    @property
    def misses_a_branch(self) -> bool:
        return any(len(seen) < 2 for _, seen in self._seen.values())

    def takes_new_branch(self, outputs: Mapping[str, Any]) -> bool:
        return any(not seen.issuperset(np.ravel(outputs[name])) for name, (_, seen) in self._seen.items())

    def observe(self, outputs: Mapping[str, Any]) -> None:
        """Count the branches and leaves that one run has reached."""
        for name, (_, seen) in self._seen.items():
            seen.update(np.ravel(outputs[name]).tolist())
        for name, (forest, leaves) in self._forests.items():
            if len(leaves) < forest.leaf_count:
                leaves.update(forest.leaves_reached(outputs[name]).tolist())

    def main_branches_missed(self) -> list[str]:
        """Describe each branch that no run has taken, and that has more nodes than all the rest of the model."""
        return [text for text, branch in self._missed() if 2 * _size(branch) > _size(branch.index.main)]

    def _missed(self) -> Iterator[tuple[str, Scope]]:
        one_sided = [(node, 1 - min(seen)) for node, seen in self._seen.values() if len(seen) == 1]
        analysis = Analysis(one_sided[0][0].scope.index) if one_sided else None
        for node, side in one_sided:
            if analysis and taken_branch(analysis[node.inputs[0]]) is None:
                names = [attribute.name for attribute in node.proto.attribute if attribute.name in _BRANCHES.values()]
                text = f"the {_BRANCHES[side]} of the If node {listed([node.name or node.outputs[0].name])}"
                yield text, node.subgraphs[names.index(_BRANCHES[side])]

    def warnings(self) -> Iterator[str]:
        """Yield what no run has reached."""
        if missed := list(self._missed()):
            more = f", nor {len(missed) - 3} other branches" if len(missed) > 3 else ""
            branches = " or ".join(text for text, _ in missed[:3])
            yield f"no feed took {branches}{more}, so that part of the model is not checked"
        reached = sum(len(leaves) for _, leaves in self._forests.values())
        if reached < (total := sum(forest.leaf_count for forest, _ in self._forests.values())):
            share = f"{reached * 100 // total}%"
            yield f"the feeds reached {share} of the tree leaves ({reached:,} of {total:,}). The rest is not checked"


def _branching_nodes(scope: Scope, goes_inside: bool) -> Iterator[Node]:
    """Yield the Ifs of a scope and, if it `goes_inside`, those in their branches."""
    for node in (node for node in scope.nodes if node.op == "If" and len(node.subgraphs) == 2 and node.inputs):
        if not all(inner.op in _SQUEEZE_OPS for branch in node.subgraphs for inner in branch.nodes):
            yield node
            for branch in node.subgraphs if goes_inside else ():
                yield from _branching_nodes(branch, goes_inside)


def _size(scope: Scope) -> int:
    return sum(node.op not in ("Constant", "Cast", "If") for inner in scope.walk() for node in inner.nodes)
