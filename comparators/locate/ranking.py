"""Rank layers by what each costs: put its own error into the reference, and measure the outputs."""

from __future__ import annotations

import copy
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import helper

from onnxchain.comparators.diff.quantizers import before_quantizers, is_qdq
from onnxchain.comparators.layer_ranking import BROKEN_COST, LayerRanking
from onnxchain.comparators.locate.failing_case import FailingCase
from onnxchain.comparators.metrics.metric import Observation
from onnxchain.comparators.metrics.task_metric import TaskMetric, comparable_arrays
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits, op_traits
from onnxchain.runners.base import as_backend
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ranking:
    """The most costly layers, in order."""

    metric: str
    costs: dict[Node, float]
    total: float
    """The sum of the costs of all layers."""
    values: Mapping[Node, float] = field(default_factory=dict)
    """The metric's figure for each of those layers alone."""


class _RelativeError(TaskMetric):
    """The relative L2 error of floats, or the root of the share of other values that differ."""

    key = "rel_l2"
    is_smooth = True

    def update(self, observation: Observation) -> None:
        if (pair := comparable_arrays(observation)) and dtypes.is_float(pair[0].dtype):
            a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in pair)
            self.total, self.count = math.sqrt(np.square(a - b).sum() / (np.square(a).sum() or 1)), 1
        elif pair:
            self.total, self.count = math.sqrt(np.count_nonzero(pair[0] != pair[1]) / (pair[0].size or 1)), 1


def is_layer(node: Node) -> bool:
    """Return whether a node is of a kind whose weights get quantized."""
    return op_traits.layer_kind(node.op_type) is not None


def layer_of(cutter: SubmodelExtractor, tensor: Tensor, nodes: Sequence[Node]) -> Node:
    """Return the layer that answers for a tensor's own error. `nodes` compute it from tensors that have counterparts.

    The rounding of a Q/DQ pair counts for the layer that reads it, since that layer is the reason for the pair.
    """
    if all(map(is_qdq, nodes)):
        return next(filter(is_layer, tensor.readers), None) or before_quantizers(tensor).producer or nodes[-1]
    computing = [node for node in nodes if node.op not in (*op_traits.QUANTIZERS, "Cast", "Identity")]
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

    After `seconds`, only the more costly half of a group is followed.
    """
    _log.info("Ranking %d layers by the error that they cause", len(layers))
    end = time.monotonic() + seconds
    cutter = reference.cutter
    part = cutter.cut(cutter.nodes, [cutter.main.tensors[name] for name in case.expected], reference.__getitem__)
    main, added, zeros = part.graph.index.main, {}, {}
    for old in dict.fromkeys(old for tensors in layers.values() for old in tensors.values()):
        if old.name in main.tensors and (form := reference.form(old)):
            added[old] = _add_error_input(main.tensors[old.name], form[0], len(form[1]))
            zeros[added[old]] = np.zeros((1,) * len(form[1]), form[0])
    backend = as_backend(None) if cutter.side.builds_for_feeds else cutter.side.backend
    side = replace(cutter.side, graph=part.graph, backend=backend)
    metrics = case.metrics or dict.fromkeys(case.expected, _RelativeError())
    key = next(iter(metrics.values())).key
    values = {}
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
                return BROKEN_COST
            own = {name: copy.copy(metric) for name, metric in metrics.items() if metric.key == key}
            for name, metric in own.items():
                metric.update(Observation(exact[names[name]], outputs[names[name]], keep=case.keeps[name]))
            costs = {metric: BROKEN_COST if (cost := metric.cost()) is None else cost for metric in own.values()}
            values[group[0]] = max(costs, key=costs.__getitem__).value() or 0.0
            return min(sum(costs.values()), BROKEN_COST)

        ranking = LayerRanking(list(layers), measure)
        while len(ranking.settled) < count and ranking.refine(in_a_hurry=time.monotonic() > end):
            pass
    ranked = sorted(ranking.settled, key=lambda layer: -ranking.costs[layer,])
    return Ranking(key, {layer: ranking.costs[layer,] for layer in ranked}, sum(ranking.costs.values()), values)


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
