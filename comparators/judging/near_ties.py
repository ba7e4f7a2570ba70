"""Tell a decision that rounding has flipped on a near tie from one that is wrong.

A decision is an op, such as ArgMax or NonMaxSuppression, that turns a small change in its scores into a large change
in the outputs. When such outputs differ, the reference is run again, and each of its decisions is given the scores
that the candidate had there. The difference is harmless if those scores are within the tolerance of the reference's
own, and the reference then gives the candidate's outputs. A wrong threshold or a fault after the decision fails that.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxchain.comparators.metrics.task_metric import share_slack
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.reference.baseline import Outputs
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Node, Port, edits, op_traits
from onnxchain.loaders.graph.passes import add_observed_output
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_LABELS = {"ArgMax", "ArgMin", "Hardmax", *op_traits.ORDERINGS}
_CONSTANT_ROUNDING = Tolerance(rtol=4e-3, atol=1e-7)
"""A threshold may be rounded to 16 bits, but not changed."""
_MIN_SAME_LABELS = {"fp32": 0.97, "fp16": 0.97, "bf16": 0.8, "int8": 0.8, "int4": 0.6}
"""If more labels flip than this leaves, the precision is too coarse for the gaps between the scores."""


def find_decisions(graph: Graph) -> list[Node]:
    """Return the decisions of the main graph that depend on the values of its inputs, in topological order."""
    if not any(node.op in op_traits.DECISIONS for node in graph.index.main.nodes):
        return []
    varying, found = {tensor for tensor in graph.index.main.inputs if not tensor.is_stored}, []
    for node in graph.index.main.sorted_nodes():
        if node.op not in ("Shape", "Size") and not varying.isdisjoint(node.dependencies()):
            varying.update(filter(None, node.outputs))
            found.append(node)
    return [node for node in found if node.op in op_traits.DECISIONS]


def outputs_after(graph: Graph, nodes: Collection[Node]) -> list[str]:
    """Return the outputs that depend on any of some nodes."""
    reached = {tensor for node in nodes for tensor in node.outputs if tensor}
    for node in graph.index.main.sorted_nodes() if nodes else ():
        if not reached.isdisjoint(node.dependencies()):
            reached.update(filter(None, node.outputs))
    return [tensor.name for tensor in graph.index.main.outputs if tensor in reached]


class NearTies:
    """Explains the differences of one check by near ties, as long as it can. Close it after use."""

    def __init__(self, reference: ModelSide, candidate: ModelSide, seed: int) -> None:
        self._sides, self._seed = (reference, candidate), seed
        self._stack = ExitStack()
        self._runners: dict[int, BaseRunner] = {}
        self._scores: list[tuple[str, str, str, bool]] = []
        """For each float input of a decision: its name as an output of the candidate, as an input and as an output of
        the reference, and whether it is a constant."""
        self._results: list[tuple[str, str, str]] = []
        """For each decision of the reference: its op, and its result on its own scores and on the candidate's."""
        self._types: dict[str, tuple[Any, Any]] = {}
        self.is_trying = True
        self.flips: dict[str, int] = {}
        """How many decisions have differed, by op type."""
        self._labels = 0

    def close(self) -> None:
        self._stack.close()

    def too_many(self, runs: int, explained: int, preset: str) -> bool:
        """Return whether more labels have flipped in `runs` runs, of which some were explained, than ties allow for."""
        flipped, total = sum(self.flips.get(op, 0) for op in _LABELS), self._labels * runs / max(explained, 1)
        return bool(flipped) and 1 - flipped / total + share_slack(total - flipped, total) < _MIN_SAME_LABELS[preset]

    def explain(self, feeds: tuple[Feed, Feed], actual: Outputs, tolerances: Mapping[str, Tolerance]) -> Outputs | None:
        """Return the outputs that the reference gives on the candidate's scores, if they match the `actual` ones.

        After one failure the check is a mismatch anyway, so nothing more is tried.
        """
        if self.is_trying:
            _log.info("Looking for near ties in %s", self._sides[1].name)
            with suppress(BackendError):
                for outputs in self._on_candidate_scores(feeds, max(tolerances.values(), key=lambda t: t.rel_l2 or 0)):
                    if all(_agree(outputs[name], actual[name], limit) for name, limit in tolerances.items()):
                        self._count(outputs)
                        return {name: outputs[name] for name in tolerances}
        self.is_trying = False
        self.close()
        return None

    def _on_candidate_scores(self, feeds: tuple[Feed, Feed], tolerance: Tolerance) -> Iterator[Outputs]:
        if not self._results:
            self._sides = self._instrumented()
        if not self._scores:
            return
        scores = self._run(1, feeds[1])
        # A CPU backend may skip the rounding to float16 before a decision, so the scores are tried both ways.
        for rounds in (False, True):
            given = {
                fed: scores[name].astype(self._types[name][1] if rounds else float).astype(self._types[name][0])
                for name, fed, _, _ in self._scores
            }
            outputs = self._run(0, feeds[0] | given)
            if all(
                _agree(outputs[own], given[fed], _CONSTANT_ROUNDING if is_constant else tolerance)
                for _, fed, own, is_constant in self._scores
            ):
                yield outputs

    def _run(self, side: int, feed: Feed) -> Outputs:
        if self._sides[side].builds_for_feeds:
            with self._sides[side].start([feed], self._seed) as runner:
                return runner.infer(feed, check_inputs=False)
        if side not in self._runners:
            self._runners[side] = self._stack.enter_context(self._sides[side].start([feed], self._seed))
        return self._runners[side].infer(feed, check_inputs=False)

    def _count(self, outputs: Outputs) -> None:
        for op, own, forced in self._results:
            a, b = outputs[own], outputs[forced]
            if op == "NonMaxSuppression":
                kept = [set(map(tuple, rows.tolist())) for rows in (a, b)]
                count = len(kept[0] ^ kept[1]) or int((a != b).any(1).sum())
            else:
                count = int(np.count_nonzero(a != b))
            self._labels += a.size if op in _LABELS else 0
            if count:
                self.flips[op] = self.flips.get(op, 0) + count

    def _instrumented(self) -> tuple[ModelSide, ModelSide]:
        """Return a reference whose decisions take their scores as inputs, and a candidate that returns its scores."""
        graphs = [side.graph.copy() for side in self._sides]
        analyses = [Analysis(graph.index, TRUST_DECLARATIONS) for graph in graphs]

        def floats(side: int, node: Node) -> list[int]:
            types = (analyses[side][tensor].dtype if tensor else 0 for tensor in node.inputs)
            return [i for i, dtype in enumerate(types) if dtype and dtypes.is_float(dtypes.to_numpy(dtype))]

        decisions = [[node for node in find_decisions(graph) if floats(i, node)] for i, graph in enumerate(graphs)]
        for ours, theirs in _paired(*decisions):
            if floats(0, ours) != floats(1, theirs):
                continue
            twin = [edits.new_tensor(ours.scope, "own_decision") for _ in ours.outputs]
            edits.add_node(ours.scope, ours.op_type, ours.inputs, twin, dict(ours.attrs))
            self._results.append((ours.op, add_observed_output(twin[-1]), add_observed_output(ours.outputs[-1])))
            for position in floats(0, ours):
                own, other = analyses[0][ours.inputs[position]], analyses[1][theirs.inputs[position]]
                wide = TensorProto.DOUBLE if other.dtype == TensorProto.DOUBLE else TensorProto.FLOAT
                name = add_observed_output(theirs.inputs[position], wide)
                fed = edits.new_tensor(ours.scope, "candidate_scores")
                self._scores.append((name, fed.name, add_observed_output(ours.inputs[position]), own.constant))
                self._types[name] = dtypes.to_numpy(own.dtype), dtypes.to_numpy(other.dtype)
                info = helper.make_tensor_value_info(
                    fed.name, own.dtype, None if own.shape is None else [None] * len(own.shape)
                )
                edits.set_inputs(ours.scope, [*ours.scope.input_ports, Port(fed, info)])
                edits.set_input(ours, position, fed)
        return replace(self._sides[0], graph=graphs[0]), replace(self._sides[1], graph=graphs[1])


def _paired(ours: list[Node], theirs: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Pair the decisions of two models by the names of their results, and the others by their order."""
    by_name = {(node.op, node.outputs[-1].name): node for node in theirs}
    named = {node: other for node in ours if (other := by_name.get((node.op, node.outputs[-1].name)))}
    yield from named.items()
    for op in sorted(op_traits.DECISIONS):
        left = [node for node in ours if node.op == op and node not in named]
        right = [node for node in theirs if node.op == op and node not in named.values()]
        yield from zip(left, right, strict=True) if len(left) == len(right) else ()


def _agree(reference: Any, candidate: Any, tolerance: Tolerance) -> bool:
    return compare_values(reference, candidate, tolerance).verdict is Verdict.PASS
