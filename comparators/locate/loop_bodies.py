"""Go into a Loop or a Scan: make a failing case of the first iteration in which the two bodies disagree."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from onnxchain.comparators.locate.failing_case import FailingCase
from onnxchain.comparators.locate.layer_errors import in_type_of, interchangeable, relative_error
from onnxchain.comparators.locate.search import CulpritSearch
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor

_log = logging.getLogger(__name__)
_MAX_ITERATIONS = 10_000


def body_case(search: CulpritSearch, loop: Node) -> tuple[FailingCase, int] | None:
    """Return the case of a loop's body, with the number of its iteration. Both bodies get the reference's state.

    Return None if the reference has no loop of the same form, or if the bodies agree.
    """
    twin, case = search.alignment.counterpart(loop), search.case
    if loop.op not in ("Loop", "Scan") or twin is None or twin.op != loop.op or loop.scope.index.opset("") < 9:
        return None
    if len({(len(node.subgraphs[0].inputs), len(node.subgraphs[0].outputs)) for node in (loop, twin)}) > 1:
        return None

    def candidate_value(tensor: Tensor) -> Any:
        old = search.pairs.get(tensor)
        if old and interchangeable(search.reference, old, search.candidate, tensor):
            return in_type_of(search.candidate, tensor, search.reference[old])
        return search.candidate[tensor]

    _log.info("Going through the iterations of %s", loop)
    values, last, worst = search.reference.__getitem__, None, None
    with ExitStack() as stack:
        for number in range(_MAX_ITERATIONS):
            if (state := _body_inputs(twin, values, number, last)) is None:
                break
            if not number:
                bodies = [_Body(search.reference.cutter, twin, values, state)]
                bodies.append(_Body(search.candidate.cutter, loop, candidate_value, state))
                runners = [stack.enter_context(body.side.start([body.feed(state)], case.seed)) for body in bodies]
            feeds = [body.feed(state) for body in bodies]
            expected, actual = (r.infer(feed, check_inputs=False) for r, feed in zip(runners, feeds, strict=True))
            last = [expected[name] for name in bodies[0].side.outputs]
            errors = {name: relative_error(value, actual[name]) for name, value in expected.items()}
            if max(errors.values()) > (max(worst[0].values()) if worst else 0):
                worst = errors, number, feeds, expected
                if max(errors.values()) > case.limit:
                    break
    if worst is None:
        return None
    errors, number, feeds, expected = worst
    limit = min(case.limit, max(errors.values()) / 2)
    failed = {name: value for name, value in expected.items() if errors[name] > limit}
    tolerances = dict.fromkeys(["", *failed], Tolerance(rel_l2=limit))
    sides = bodies[0].side, bodies[1].side
    keeps = dict.fromkeys(failed)
    return FailingCase(*sides, case.number, feeds[0], feeds[1], failed, keeps, tolerances, None, case.seed), number


def _body_inputs(loop: Node, value: Callable[[Tensor], Any], number: int, last: list[Any] | None) -> list[Any] | None:
    """Return what a body is given in an iteration, or None if the loop has ended. `last` are its previous outputs."""
    if loop.op == "Loop":
        count, start = (value(tensor) if tensor else None for tensor in loop.inputs[:2])
        goes_on = True if start is None else np.all(start if last is None else last[0])
        if not goes_on or (count is not None and number >= count.item()):
            return None
        ranks = (len(protos.declared_shape(port.info) or ()) for port in loop.subgraphs[0].input_ports)
        counters = [np.full((1,) * rank, item) for item, rank in zip((np.int64(number), True), ranks, strict=False)]
        return counters + ([value(t) for t in loop.inputs[2:]] if last is None else last[1 : len(loop.inputs) - 1])
    carried = len(loop.inputs) - loop.attribute("num_scan_inputs")
    state = [value(tensor) for tensor in loop.inputs[:carried]] if last is None else last[:carried]
    axes, directions = (loop.attribute(f"scan_input_{key}") or itertools.repeat(0) for key in ("axes", "directions"))
    for tensor, axis, backwards in zip(loop.inputs[carried:], axes, directions, strict=False):
        if number >= (scanned := value(tensor)).shape[axis]:
            return None
        state.append(np.asarray(np.take(scanned, -1 - number if backwards else number, axis)))
    return state


class _Body:
    """A loop's body as a model. Its inputs and outputs are named by position, so that two bodies can be compared."""

    def __init__(self, cutter: SubmodelExtractor, loop: Node, value: Callable[[Tensor], Any], state: list[Any]) -> None:
        scope = loop.subgraphs[0]
        outer = [t for node in scope.nodes for t in node.dependencies() if t.scope is not scope]
        # Cutting out the loop gives a model with the weights and the outer tensors that the body reads.
        part = cutter.cut([loop], [], value)
        model = part.graph.skeleton()
        read = {tensor.name for tensor in outer + scope.outputs}
        body = protos.clone(next(protos.subgraphs(model.graph.node[0]))[1])
        read -= {tensor.name for tensor in scope.inputs}
        inputs = [info for info in model.graph.input if info.name in read]
        weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
        self._types = [port.info.type.tensor_type.elem_type for port in scope.input_ports]
        self._outer = {name: given for name, given in part.feed.items() if name in read}
        for position, (info, given) in enumerate(zip(body.input, self._converted(state), strict=True)):
            kind = protos.without_shapes(info.type)
            if isinstance(given, np.ndarray):
                kind = helper.make_tensor_type_proto(dtypes.from_numpy(given.dtype), [None] * given.ndim)
            inputs.append(ValueInfoProto(name=f"body input {position}", type=kind))
            body.node.insert(0, helper.make_node("Identity", [inputs[-1].name], [info.name]))
        for position, info in enumerate(body.output):
            body.node.append(helper.make_node("Identity", [info.name], [f"body output {position}"]))
            info.CopyFrom(ValueInfoProto(name=f"body output {position}"))
        del body.input[:], body.value_info[:]
        body.input.extend(inputs)
        body.initializer.extend(weights)
        model.graph.CopyFrom(body)
        self.side: ModelSide = replace(cutter.side, graph=Graph(model, part.graph.weights))

    def feed(self, state: list[Any]) -> Feed:
        return self._outer | {f"body input {position}": item for position, item in enumerate(self._converted(state))}

    def _converted(self, state: list[Any]) -> list[Any]:
        return [
            item.astype(dtypes.to_numpy(kind), copy=False) if kind and isinstance(item, np.ndarray) else item
            for item, kind in zip(state, self._types, strict=True)
        ]
