"""Which branches and tree leaves of the reference the feeds of a check have reached."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxchain.errors import listed
from onnxchain.loaders.graph.analysis import Analysis, taken_branch
from onnxchain.loaders.graph.ir import Node, Port, Scope, Tensor, edits
from onnxchain.runners.inputs.trees import Forest, is_tree_ensemble
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import ModelSide, Side

_BRANCHES = {1: "then_branch", 0: "else_branch"}
_NOT_RUN = -1
_SQUEEZE_OPS = {"Constant", "Identity", "Squeeze"}
"""PyTorch exports `squeeze(dim)` as an If with only these ops. One of its branches usually cannot run."""


class Coverage:
    """Observes the runs of a side. Run `side`, which also returns the conditions of Ifs and the inputs of trees."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._seen: dict[str, tuple[Node, set[int]]] = {}
        self._forests: dict[str, tuple[Forest, set[int]]] = {}
        self.extra_outputs: list[str] = []
        if not isinstance(side, ModelSide) or not any(n.op == "If" or is_tree_ensemble(n) for n in side.graph.nodes()):
            return
        graph = side.graph.copy()
        main = graph.index.main
        self._goes_inside = isinstance(side.backend, OnnxrtBackend) and graph.opsets.get("", 0) >= 11
        for node in filter(is_tree_ensemble, list(main.nodes)):
            with suppress(KeyError, IndexError, ValueError):  # the backend reports a malformed ensemble
                forest = Forest(node)
                rows = _cast(main, node.inputs[0], TensorProto.DOUBLE)
                _add_output(main, rows, TensorProto.DOUBLE)
                self._forests[rows.name] = forest, set()
        for node, condition in self._conditions(main):
            _add_output(main, condition, TensorProto.INT32)
            self._seen[condition.name] = node, set()
        self.extra_outputs = [*self._forests, *self._seen]
        self.side = replace(side, graph=graph) if self.extra_outputs else side

    @property
    def misses_a_branch(self) -> bool:
        return any(len(seen) < 2 for _, seen in self._seen.values())

    def takes_new_branch(self, outputs: Mapping[str, Any]) -> bool:
        return any(_value(outputs[name]) not in {_NOT_RUN, *seen} for name, (_, seen) in self._seen.items())

    def observe(self, outputs: Mapping[str, Any]) -> None:
        """Count the branches and leaves that one run has reached."""
        for name, (_, seen) in self._seen.items():
            seen.update({_value(outputs[name])} - {_NOT_RUN})
        for name, (forest, leaves) in self._forests.items():
            if len(leaves) < forest.leaf_count:
                leaves.update(forest.leaves_reached(outputs[name]).tolist())

    def warnings(self) -> Iterator[str]:
        """Yield what no run has reached."""
        if one_sided := [(node, seen) for node, seen in self._seen.values() if len(seen) == 1]:
            analysis = Analysis(one_sided[0][0].scope.index)
            missed = [
                f"the {_BRANCHES[1 - min(seen)]} of the If node {listed([node.name or node.outputs[0].name])}"
                for node, seen in one_sided
                if taken_branch(analysis[node.inputs[0]]) is None
            ]
            if missed:
                more = f", nor {len(missed) - 3} other branches" * (len(missed) > 3)
                yield f"no feed took {' or '.join(missed[:3])}{more}, so that part of the model is not checked"
        reached = sum(len(leaves) for _, leaves in self._forests.values())
        if reached < (total := sum(forest.leaf_count for forest, _ in self._forests.values())):
            share = f"{reached * 100 // total}%"
            yield f"the feeds reached {share} of the tree leaves ({reached:,} of {total:,}). The rest is not checked"

    def _conditions(self, scope: Scope) -> list[tuple[Node, Tensor]]:
        """Return the Ifs in and below a scope, each with a tensor of that scope that says which branch it took."""
        found = []
        for node in [node for node in scope.nodes if node.op == "If" and len(node.subgraphs) == 2 and node.inputs]:
            if all(inner.op in _SQUEEZE_OPS for branch in node.subgraphs for inner in branch.nodes):
                continue
            found.append((node, _cast(scope, node.inputs[0], TensorProto.INT32)))
            for branch, other in (node.subgraphs, node.subgraphs[::-1]) if self._goes_inside else ():
                for inner, condition in self._conditions(branch):
                    not_run = edits.new_tensor(other, "not_run")
                    edits.add_node(other, "Constant", [], [not_run], {"value": np.array(_NOT_RUN, np.int32)})
                    _add_output(branch, condition, TensorProto.INT32)
                    _add_output(other, not_run, TensorProto.INT32)
                    found.append((inner, edits.new_tensor(scope, "branch_taken")))
                    edits.add_output(node, found[-1][1])
        return found


def _cast(scope: Scope, tensor: Tensor, dtype: int) -> Tensor:
    result = edits.new_tensor(scope, f"{tensor.name}_observed")
    edits.add_node(scope, "Cast", [tensor], [result], {"to": int(dtype)})
    return result


def _add_output(scope: Scope, tensor: Tensor, dtype: int) -> None:
    edits.set_outputs(
        scope, [*scope.output_ports, Port(tensor, helper.make_tensor_value_info(tensor.name, dtype, None))]
    )


def _value(condition: Any) -> int:
    return int(np.ravel(condition)[0])
