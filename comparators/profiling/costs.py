"""Count the multiply-adds, weight bytes and activation memory of a model on one feed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxchain.loaders.graph.analysis import multiply_adds
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import memory_budget, trace

_VIEWS = op_traits.RESHAPES | {"Identity"}


@dataclass(frozen=True)
class Costs:
    multiply_adds: dict[Node, int]
    """Of the nodes that have any: products, convolutions, recurrent layers and attention."""
    weight_bytes: dict[Node, int]
    """The stored bytes that a node reads, also through nodes that only transform weights."""
    total_weight_bytes: int
    peak_bytes: int
    """The most bytes of activations that are needed at once, if the nodes run one by one in the model's order."""


def count_costs(model: SubmodelExtractor) -> Costs:
    """Count from inferred shapes. The model is run only for the sizes that depend on data or on custom ops."""
    unknown = {t for t in model.results(model.nodes) if model.info(t).nbytes is None and not model.info(t).container}
    values = trace(model, memory_budget(), unknown) if unknown else None

    def form(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
        if values and tensor in unknown and (found := values.form(tensor)):
            return found[0].itemsize * math.prod(found[1]), found[1]
        return model.info(tensor).nbytes or 0, model.info(tensor).static_shape or ()

    stored = {t: {t} for node in model.nodes for t in node.dependencies() if model.is_constant(t)}
    weights, computing = set(stored), []
    for node in model.nodes:
        if all(tensor in stored for tensor in node.dependencies()):
            stored |= dict.fromkeys(node.outputs, _weights_of(node, stored))
        else:
            computing.append(node)
    counts = {node: multiply_adds(node, lambda tensor: form(tensor)[1]) for node in computing}
    return Costs(
        {node: count for node, count in counts.items() if count},
        {node: sum(form(tensor)[0] for tensor in _weights_of(node, stored)) for node in computing},
        sum(form(tensor)[0] for tensor in weights),
        _peak_bytes(computing, lambda tensor: 0 if tensor in stored else form(tensor)[0]),
    )


def _weights_of(node: Node, stored: dict[Tensor, set[Tensor]]) -> set[Tensor]:
    return {weight for tensor in node.dependencies() for weight in stored.get(tensor, ())}


def _peak_bytes(nodes: Sequence[Node], size: Callable[[Tensor], int]) -> int:
    buffers: dict[Tensor, Tensor] = {}
    spans: dict[Tensor, list[int]] = {}
    for position, node in enumerate(nodes):
        for tensor in node.dependencies():
            span = spans.setdefault(buffers.setdefault(tensor, tensor), [0, 0])
            span[1] = max(span[1], position)
        for tensor in filter(None, node.outputs):
            buffers[tensor] = buffers[node.inputs[0]] if node.op in _VIEWS else tensor
            span = spans.setdefault(buffers[tensor], [position, position])
            span[1] = len(nodes) if tensor.is_output else span[1]
    changes = [0] * (len(nodes) + 2)
    for tensor, (first, last) in spans.items():
        changes[first] += size(tensor)
        changes[last + 1] -= size(tensor)
    return max(itertools.accumulate(changes))
