"""Rank layers by what each costs: put its own error into the reference, and measure the outputs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from onnxchain.comparators.diff.quantizers import before_quantizers, is_qdq
from onnxchain.comparators.locate.failing_case import FailingCase
from onnxchain.comparators.metrics.class_scores import ClassAgreement
from onnxchain.comparators.metrics.metric import Metric, Observation
from onnxchain.comparators.metrics.output_kinds import ClassScores, class_scores
from onnxchain.comparators.metrics.task_metrics import MeanCosine, comparable_arrays
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import QUANTIZING_OPS, Node, Port, Tensor, edits
from onnxchain.runners.registry import as_backend
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace

_log = logging.getLogger(__name__)
_LAYER_WORDS = ("Conv", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "Attention")
_FIRST_GROUPS, _BROKEN = 4, 1e6


@dataclass(frozen=True)
class Ranking:
    """The most costly layers, in order. Costs are KL, one less the mean cosine, or the squared relative L2 error."""

    metric: str
    costs: dict[Node, float]
    total: float
    """The sum of the costs of all layers."""


def is_layer(node: Node) -> bool:
    """Return whether a node is of a kind whose weights get quantized."""
    return any(word in node.op_type for word in _LAYER_WORDS)


def layer_of(cutter: SubmodelExtractor, tensor: Tensor, nodes: Sequence[Node]) -> Node:
    """Return the layer that answers for a tensor's own error. `nodes` compute it from tensors that have counterparts.

    The rounding of a Q/DQ pair counts for the layer that reads it, since that layer is the reason for the pair.
    """
    if all(map(is_qdq, nodes)):
        return next(filter(is_layer, tensor.readers), None) or before_quantizers(tensor).producer or nodes[-1]
    computing = [node for node in nodes if node.op not in (*QUANTIZING_OPS, "Cast", "Identity")]
    return next(filter(is_layer, reversed(computing)), (computing or nodes)[-1])


def rank_layers(
    case: FailingCase,
    reference: Trace,
    layers: Mapping[Node, Mapping[Tensor, Tensor]],
    own_error: Callable[[Tensor], Array],
    count: int,
    seconds: float,
) -> Ranking:
    """Return the `count` layers that cost the most. Each layer comes with its tensors and their counterparts.

    Groups of neighbouring layers are measured, and the most costly group is halved until it is a single layer. Errors
    add up roughly as squares, so one run gives the costs of both halves. After `seconds`, only the more costly half of
    a group is followed.
    """
    _log.info("Ranking %d layers by the error that they cause", len(layers))
    end, cutter = time.monotonic() + seconds, reference.cutter
    part = cutter.cut(cutter.nodes, [cutter.main.tensors[name] for name in case.expected], reference.__getitem__)
    main, added, zeros = part.graph.index.main, {}, {}
    for old in dict.fromkeys(old for tensors in layers.values() for old in tensors.values()):
        if old.name in main.tensors and (form := reference.form(old)):
            added[old] = _add_error_input(main.tensors[old.name], form[0], len(form[1]))
            zeros[added[old]] = np.zeros((1,) * len(form[1]), form[0])
    backend = as_backend(None) if cutter.side.builds_for_feeds else cutter.side.backend
    side = replace(cutter.side, graph=part.graph, backend=backend)
    metric = next(iter(case.metrics.values()), "rel_l2")
    names = dict(zip(case.expected, side.outputs, strict=True))
    with side.start([part.feed | zeros], case.seed) as runner:
        exact = runner.infer(part.feed | zeros, check_inputs=False)

        def measure(group: Sequence[Node]) -> float:
            errors = dict(zeros)
            for new, old in (pair for layer in group for pair in layers[layer].items() if pair[1] in added):
                errors[added[old]] = np.asarray(errors[added[old]] + own_error(new), zeros[added[old]].dtype)
            try:
                outputs = runner.infer(part.feed | errors, check_inputs=False)
            except BackendError:  # the error has led to an invalid size or index
                return _BROKEN
            judged = (name for name in names if case.metrics.get(name, "rel_l2") == metric)
            return sum(_cost(case, name, exact[names[name]], outputs[names[name]]) for name in judged)

        nodes, size = tuple(layers), -(-len(layers) // _FIRST_GROUPS)
        costs = {(group := nodes[start : start + size]): measure(group) for start in range(0, len(nodes), size)}
        measured, ranked, halves = set(costs), dict[Node, float](), list[tuple[Node, ...]]()
        while costs and len(ranked) < count:
            group = max(halves if halves and time.monotonic() > end else costs, key=costs.__getitem__)
            cost, halves = costs.pop(group), []
            if len(group) > 1:
                halves = [group[: len(group) // 2], group[len(group) // 2 :]]
                costs[halves[0]] = measure(halves[0])
                costs[halves[1]] = abs(cost - costs[halves[0]])
                measured.add(halves[0])
            elif group in measured:
                ranked[group[0]] = cost
            else:
                costs[group] = measure(group)
                measured.add(group)
                halves = [group]
    return Ranking(
        metric, dict(sorted(ranked.items(), key=lambda item: -item[1])), sum([*costs.values(), *ranked.values()])
    )


def _add_error_input(tensor: Tensor, dtype: np.dtype[Any], rank: int) -> str:
    """Add an input that is added to a tensor, and return its name."""
    main, readers = tensor.scope, list(tensor.readers)
    error, total = edits.new_tensor(main, "own_error"), edits.new_tensor(main, "with_error")
    info = helper.make_tensor_value_info(error.name, dtypes.from_numpy(dtype), [None] * rank)
    edits.set_inputs(main, [*main.input_ports, Port(error, info)])
    edits.add_node(main, "Add", [tensor, error], [total])
    edits.redirect(tensor, total, readers)
    for port in (port for port in main.output_ports if port.tensor is tensor):
        edits.set_port(port, total)
    return error.name


def _cost(case: FailingCase, name: str, exact: Any, actual: Any) -> float:
    observation = Observation(exact, actual, keep=case.keeps[name])
    if (pair := comparable_arrays(observation)) is None:
        return _BROKEN
    if kind := case.metrics.get(name):
        scores = class_scores(case.candidate.graph, name, exact, case.candidate.outputs) or ClassScores()
        metric: Metric = ClassAgreement(scores.axis, None, None) if kind == "kl" else MeanCosine(0)
        metric.update(observation)
        cost = metric.result().kl or 0 if kind == "kl" else 1 - (metric.result().mean_cosine or 0)
    elif dtypes.is_float(pair[0].dtype):
        a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in pair)
        cost = float(np.square(a - b).sum() / (np.square(a).sum() or 1))
    else:
        cost = np.count_nonzero(pair[0] != pair[1]) / (pair[0].size or 1)
    return min(float(cost), _BROKEN)
