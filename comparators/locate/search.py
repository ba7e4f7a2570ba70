"""Trace both sides of a failed check, pair their tensors, and search for the node to blame."""

from __future__ import annotations

import copy
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from onnxchain.comparators.diff.quantizers import is_qdq
from onnxchain.comparators.locate.counterparts import find_counterparts
from onnxchain.comparators.locate.failing_case import FailingCase, NotLocatedError
from onnxchain.comparators.locate.layer_errors import in_type_of, interchangeable, is_float, own_errors, relative_error
from onnxchain.comparators.locate.margins import DECISIONS, margin
from onnxchain.comparators.locate.minimize import minimize_nodes, shortest_prefix
from onnxchain.comparators.locate.ranking import Ranking, layer_of, rank_layers
from onnxchain.errors import BackendError
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, trace

_log = logging.getLogger(__name__)
# Testing the effect of a node on the outputs takes a run of the rest of the model, so only a few are tested.
_MAX_LARGE = 12  # of those with an own error above the tolerance, which are the likely culprits
_MAX_SMALL = 4  # of those below it, in case a later node amplifies their error
_SEARCH_SECONDS = 5.0


@dataclass(frozen=True)
class Divergence:
    """Where and how the two sides diverge. `kind` and the errors have the same meaning as in `Culprit`."""

    kind: Literal["node", "drift", "fusion", "decision"]
    tensor: Tensor
    """The candidate's tensor at which the fault shows."""
    nodes: Sequence[Node]
    """The nodes that compute `tensor` and can only be compared as a group. Usually there is just one."""
    own_error: float
    output_error: float | None = None
    harmless: list[Tensor] = field(default_factory=list)
    in_reference: bool = False
    """Whether it is the reference's backend that changes its result when it fuses nodes."""
    is_dynamic: bool = False
    """Whether the fault appears only when the input shapes are dynamic."""
    margin: float | None = None
    share: float | None = None
    """In a quantized candidate, the share of the output error that the tensor's layer causes."""
    backend_fault: Node | None = None
    """The one of `nodes` that the two backends compute differently."""


class CulpritSearch:
    """Searches for the node that causes a failing case.

    The constructor runs both sides with every tensor as an output. `pairs` then maps the candidate's tensors to the
    reference's, and `errors` and `own` hold the total error and the own error of each.
    """

    def __init__(self, case: FailingCase, memory: int) -> None:
        self.case, self.is_quantized = case, case.is_quantized
        self.reference = trace(SubmodelExtractor(case.reference_model, case.feed, case.seed), memory)
        self.candidate = trace(SubmodelExtractor(case.candidate, case.candidate_feed, case.seed), memory)
        found = find_counterparts(self.reference, self.candidate, case.limit, self.is_quantized)
        self.alignment, self.pairs, self.errors = found.alignment, found.pairs, found.errors
        self.own, self._own_values = own_errors(self.reference, self.candidate, self.pairs, self.errors, found.scales)
        self.scales, self._scales_end = found.scales, found.scales_end

    def find(self) -> Divergence:
        """Return the divergence that explains the mismatch. Raise `NotLocatedError` if no node explains it."""
        case = self.case
        fails, output_error = case.judge(_reader(self.reference), _reader(self.candidate))
        if fails:
            found = self._find_among_layers() if self.is_quantized else None
            found = found or self._find_among_tensors(output_error)
            return self._find_decision(found) or found
        # The sides agree when every tensor is an output, so one backend must change its result when it fuses nodes.
        in_reference = case.judge(case.expected.__getitem__, _reader(self.reference))[0]
        return self._find_fusion(self.reference if in_reference else self.candidate)

    def diverging_tensors(self) -> list[Tensor]:
        """Return the tensors that reach a failed output along a path of differing tensors, in topological order."""
        floor = self.case.limit / 1000
        pending = [self.candidate.cutter.main.tensors[name] for name in self.case.expected]
        reached = set(pending)
        for tensor in pending:
            for source in tensor.producer.dependencies() if tensor.producer else ():
                if source not in reached and self.errors.get(source, math.inf) > floor:
                    reached.add(source)
                    pending.append(source)
        return [tensor for tensor in self.pairs if tensor in reached and tensor in self.candidate]

    def layers(self) -> dict[Node, dict[Tensor, Tensor]]:
        """Return the layers that have an own error in floats, each with its tensors and their counterparts."""
        finite = {t: e for t, e in self.own.items() if t.producer and e < math.inf and is_float(self.candidate, t)}
        floor = max(finite.values(), default=0) * 1e-4
        cutter = self.candidate.cutter
        layers: dict[Node, dict[Tensor, Tensor]] = {}
        unknown = set(cutter.after([self._scales_end] if self._scales_end else []))
        for tensor, counterpart in self.pairs.items():
            if finite.get(tensor, 0) > floor and tensor.producer not in unknown:
                layer = layer_of(cutter, tensor, cutter.behind([tensor], self.pairs))
                layers.setdefault(layer, {})[tensor] = counterpart
        return layers

    def rank(self, count: int, seconds: float) -> Ranking:
        if not (layers := self.layers()):
            return Ranking("rel_l2", {}, 0)
        return rank_layers(self.case, self.reference, layers, self._own_difference, count, seconds)

    def _for_reference(self, tensor: Tensor, values: Trace) -> Any:
        """Return a value of the candidate in the type and scale of its counterpart."""
        value = values[tensor] / self.scales[tensor] if tensor in self.scales else values[tensor]
        return in_type_of(self.reference, self.pairs[tensor], value)

    def _own_difference(self, tensor: Tensor) -> Array:
        exact = self.reference[self.pairs[tensor]]
        with np.errstate(all="ignore"):
            difference = self._for_reference(tensor, self._own_values) - exact
        return np.asarray(np.nan_to_num(difference, posinf=0, neginf=0))

    def _find_among_layers(self) -> Divergence | None:
        """Find the layer of a quantized model that costs the most. They all round, so the first one means nothing."""
        broken = (t for t in self.diverging_tensors() if self.own[t] == math.inf and is_float(self.candidate, t))
        if any(broken) or not (ranking := self.rank(1, _SEARCH_SECONDS)).total:
            return None
        ((layer, cost),) = ranking.costs.items()
        tensor = max(self.layers()[layer], key=self.own.__getitem__)
        share = cost / ranking.total
        nodes = self.candidate.cutter.behind([tensor], self.pairs)
        kind: Literal["node", "drift"] = "node" if share > 0.5 else "drift"
        # Only the scale of a Q/DQ pair can be at fault for it. Otherwise the layer is what a user can act on.
        nodes = nodes if all(map(is_qdq, nodes)) else [node for node in nodes if not is_qdq(node)]
        return Divergence(kind, tensor, nodes, self.own[tensor], self._effect(tensor)[1], share=share)

    def _find_decision(self, found: Divergence) -> Divergence | None:
        """Find the decision that turns rounding into the mismatch, unless the node that was found is wrong itself."""
        limit = self.case.limit
        nodes = dict.fromkeys(tensor.producer for tensor in self.diverging_tensors())
        for node in (node for node in nodes if node and node.op in DECISIONS and node.outputs[-1] in self.pairs):
            tensor, twin = node.outputs[-1], self.pairs[node.outputs[-1]].producer
            scores = [source for source in node.inputs if source in self.pairs and is_float(self.candidate, source)]
            if not scores or twin is None or twin.op != node.op or self.errors[tensor] <= limit:
                continue
            if node.op == "Cast" and is_float(self.candidate, tensor):
                continue
            if any(self.errors[t] > limit for t in scores) or (found.own_error > limit and node not in found.nodes):
                return None
            given = [self.reference[source] if source else None for source in twin.inputs]
            gap = margin(twin, given, self.reference[self.pairs[tensor]], self.candidate[tensor])
            largest = np.abs(np.nan_to_num(self.reference[self.pairs[scores[-1]]].astype(float), posinf=0, neginf=0))
            # Rounding explains a margin only up to the error of the scores, and their precision in the candidate.
            noise = max(self.errors[t] for t in scores) + float(np.spacing(self.candidate[scores[-1]].dtype.type(1)))
            least_scale = 1 if node.op == "NonMaxSuppression" else 0  # its margin may be an overlap, from 0 to 1
            if gap is None or gap > 4 * noise * largest.max(initial=least_scale):
                return None
            fails, error = self._effect(tensor, self.candidate)
            if fails:
                return replace(
                    found, kind="decision", tensor=tensor, nodes=[node], own_error=0.0, output_error=error, margin=gap
                )
        return None

    def _find_among_tensors(self, output_error: float) -> Divergence:
        """Find the first suspect whose own error fails the check, or else the one that affects the outputs most."""
        limit = self.case.limit
        suspects = [tensor for tensor in self.diverging_tensors() if self.own[tensor]]
        if not suspects:
            raise NotLocatedError("no node computes the output that differs")
        # In low precision every node has some own error, so only an error far above the median indicates a fault.
        noise_level = 10 * statistics.median_low(self.own[tensor] for tensor in self.diverging_tensors())
        large = [tensor for tensor in suspects if self.own[tensor] > max(limit, noise_level)]
        by_size = sorted(suspects, key=self.own.__getitem__, reverse=True)
        small = [tensor for tensor in by_size if self.own[tensor] <= limit]
        effects: dict[Tensor, float] = {}
        for tensor in dict.fromkeys(large[:_MAX_LARGE] + by_size[:_MAX_SMALL] + small[:_MAX_SMALL]):
            fails, effects[tensor] = self._effect(tensor)
            if fails and (self.own[tensor] > noise_level or effects[tensor] >= output_error / 2):
                return self._divergence("node", tensor, suspects, effects)
        worst = max(effects, key=effects.__getitem__)
        # If one node's own error dwarfs all others, that node is at fault, however small the error. It is not drift.
        dominates = all(self.own[tensor] < self.own[worst] / 100 for tensor in suspects if tensor is not worst)
        return self._divergence("node" if dominates else "drift", worst, suspects, effects)

    def _divergence(
        self, kind: Literal["node", "drift"], tensor: Tensor, suspects: list[Tensor], effects: dict[Tensor, float]
    ) -> Divergence:
        limit = self.case.limit
        reaching = {tensor, *(t for t in suspects if effects.get(t, math.inf) > limit / 10)}
        harmless = [t for t in self.pairs if t in self.candidate and self.own[t] > limit and t not in reaching]
        nodes = self.candidate.cutter.behind([tensor], self.pairs)
        suspect = self._backend_fault(nodes, self.own[tensor]) if len(nodes) > 1 else None
        return Divergence(kind, tensor, nodes, self.own[tensor], effects[tensor], harmless, backend_fault=suspect)

    def _backend_fault(self, nodes: Sequence[Node], error: float) -> Node | None:
        """Return the node of a group that gives another result on the reference's backend, from the same inputs."""
        side, backend = self.case.candidate, self.case.reference_model.backend
        if side.backend == backend:
            return None
        cutter, values = self.candidate.cutter, self.candidate
        other = copy.copy(cutter)
        other.side = replace(cutter.side, backend=backend.for_submodels())
        for node in nodes:
            with suppress(BackendError):
                results = other.run(cutter.cut([node], cutter.results([node]), values.__getitem__))
                if any(relative_error(value, values[tensor]) > error / 4 for tensor, value in results.items()):
                    return node
        return None

    def _effect(self, tensor: Tensor, values: Trace | None = None) -> tuple[bool, float]:
        """Inject one node's own error into the reference. Return whether the outputs then fail, and their error.

        With `values`, the tensor's value there is injected instead.
        """
        _log.info("Following the error of %s to the outputs", tensor.producer)
        reference, old, values = self.reference, self.pairs[tensor], values or self._own_values
        if not interchangeable(reference, old, values, tensor):
            return True, math.inf
        changed = Trace(reference.cutter, reference.memory, base=reference)
        changed[old] = self._for_reference(tensor, values)
        try:
            changed.compute(reference.cutter.after([old]), wanted=())
        except BackendError:  # the injected value led to an invalid size or index
            return True, math.inf
        return self.case.judge(_reader(reference), _reader(changed))

    def _find_fusion(self, side: Trace) -> Divergence:
        """Bisect for the nodes whose result changes when the backend is free to fuse them."""
        cutter, limit, dynamic = side.cutter, self.case.limit, False

        def errors(nodes: Sequence[Node]) -> dict[Tensor, float]:
            _log.info("Running %d nodes of %s together", len(nodes), cutter.side.name)
            try:
                values = cutter.run(cutter.cut(nodes, cutter.exits(nodes), side.__getitem__, dynamic=dynamic))
            except BackendError:
                return {}
            return {tensor: relative_error(side[tensor], value) for tensor, value in values.items()}

        def fails(nodes: Sequence[Node]) -> bool:
            return max(errors(nodes).values(), default=0) > limit

        whole_model_error = max(errors(cutter.nodes).values(), default=0)
        if whole_model_error <= limit:
            dynamic = True
            whole_model_error = max(errors(cutter.nodes).values(), default=0)
        if not whole_model_error:
            raise NotLocatedError(
                "the mismatch disappears when the nodes are copied into a new model and run again. Check the rest of "
                "the model, such as stale shapes in value_info, or state that the backend keeps between feeds"
            )
        limit = min(limit, whole_model_error / 2)
        nodes = minimize_nodes(shortest_prefix(cutter.nodes, fails), fails)
        remaining_errors = errors(nodes)
        tensor = max(remaining_errors, key=remaining_errors.__getitem__)
        if side is self.candidate:
            return Divergence("fusion", tensor, nodes, remaining_errors[tensor], is_dynamic=dynamic)
        paired = [new for new, old in self.pairs.items() if old.producer in nodes and new.producer]
        if not paired:
            raise NotLocatedError(f"the reference's backend changes its result when it fuses {tensor.producer}")
        shown = next((new for new in paired if self.pairs[new] is tensor), paired[-1])
        group = [node for node in self.candidate.cutter.nodes if not set(paired).isdisjoint(node.outputs)]
        return Divergence("fusion", shown, group, remaining_errors[tensor], in_reference=True, is_dynamic=dynamic)


def _reader(values: Trace) -> Callable[[str], Any]:
    """Return a function that looks up a tensor's value in a trace by name."""
    return lambda name: values[values.cutter.main.tensors[name]]
