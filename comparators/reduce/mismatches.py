"""Reduce two models that disagree to the smallest pair of submodels that still disagree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.locate.failing_case import FailingCase, failed_outputs
from onnxchain.comparators.locate.layer_errors import in_type_of, interchangeable_pairs
from onnxchain.comparators.locate.minimize import minimize_nodes, shortest_prefix
from onnxchain.comparators.locate.search import CulpritSearch, Divergence
from onnxchain.comparators.reduce.reproducer import Reproducer, can_store, declare_outputs
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.tracing.submodels import Submodel


def reduce_mismatch(case: FailingCase, memory: int, offer: Callable[[Reproducer], None], is_one_model: bool) -> None:
    """Search for smaller pairs of submodels that disagree, and pass each pair to `offer`.

    The search starts from the culprit, and adds more nodes only if the culprit does not fail by itself. `is_one_model`
    means that the two sides are the same model on different backends.
    """
    search = CulpritSearch(case, memory)
    divergence, cutter = search.find(), search.candidate.cutter
    pairs = _SubmodelPairs(search, divergence, is_one_model)

    def fails(nodes: Sequence[Node]) -> bool:
        if found := pairs.failing(nodes):
            offer(found)
        return found is not None

    if fails(divergence.nodes):
        minimize_nodes(divergence.nodes, fails)
        return
    for nodes in ([*divergence.nodes, *cutter.after([divergence.tensor])], cutter.nodes):
        if fails(nodes):
            minimize_nodes(shortest_prefix(nodes, fails), fails)
            return


class _SubmodelPairs:
    """Extracts corresponding submodels from the reference and the candidate, and compares them."""

    def __init__(self, search: CulpritSearch, divergence: Divergence, is_one_model: bool) -> None:
        self._search = search
        self._harmless = set(divergence.harmless)
        self._dynamic = divergence.is_dynamic
        self._is_one_model = is_one_model
        self._feedable = interchangeable_pairs(search.reference, search.candidate, search.pairs)

    def failing(self, nodes: Sequence[Node]) -> Reproducer | None:
        """Return a reproducer for these nodes of the candidate, or None if they do not show a mismatch."""
        search, case = self._search, self._search.case
        cutter = search.candidate.cutter
        outputs = {search.pairs[t]: t for t in cutter.exits(nodes) if t in search.pairs and t not in self._harmless}
        if not outputs:
            return None
        reference, candidate, feed = self._cut(set(nodes), outputs)
        if not can_store(feed):
            return None
        values = {name: search.candidate[tensor] for tensor, name in candidate.outputs.items()}
        criteria = case.criteria_for(feed, values)
        sides = replace(case.reference_model, graph=reference.graph), replace(case.candidate, graph=candidate.graph)
        try:
            result = compare_sides(*sides, criteria)
        except OnnxchainError:
            return None
        return Reproducer(*sides, criteria, result.reason or "") if failed_outputs(result) else None

    def _cut(self, inside: set[Node], outputs: Mapping[Tensor, Tensor]) -> tuple[Submodel, Submodel, Feed]:
        """Extract the reference's submodel and the candidate's, with a feed of the reference's values for both.

        `outputs` maps the reference's tensors to the candidate's.
        """
        reference_trace, candidate_trace = self._search.reference, self._search.candidate
        stops = {new: old for new, old in self._feedable.items() if new.producer not in inside}
        nodes = candidate_trace.cutter.behind(outputs.values(), stops)
        candidate = candidate_trace.cutter.cut(
            nodes,
            list(outputs.values()),
            lambda t: in_type_of(candidate_trace, t, reference_trace[stops[t]]) if t in stops else candidate_trace[t],
            dynamic=self._dynamic,
        )
        declare_outputs(candidate, candidate_trace)
        if self._is_one_model:
            return candidate, candidate, candidate.feed
        entries = {stops[new]: new for new in candidate_trace.cutter.entries(nodes) if new in stops}
        computed = {self._feedable.get(tensor) for tensor in candidate_trace.cutter.results(nodes)}
        cutter = reference_trace.cutter
        reference_nodes = cutter.behind(outputs, set(stops.values()).difference(computed).union(entries))
        reference = cutter.cut(reference_nodes, list(outputs), reference_trace.__getitem__, dynamic=self._dynamic)
        declare_outputs(reference, reference_trace)
        feed = _rename(reference, {old.name: new.name for old, new in {**entries, **outputs}.items()}, candidate)
        return reference, candidate, feed


def _rename(reference: Submodel, names: Mapping[str, str], candidate: Submodel) -> Feed:
    """Give the reference the candidate's input and output names, and any inputs it lacks. Return a feed for both."""
    index = reference.graph.index
    main, wanted = index.main, {*names.values(), *candidate.feed}
    index.names.update(wanted)
    values = {main.tensors[name]: value for name, value in reference.feed.items()}
    renamed = {main.tensors[old]: new for old, new in names.items() if old in main.tensors}
    for tensor in [tensor for scope in main.walk() for name, tensor in scope.tensors.items() if name in wanted]:
        edits.rename(tensor, index.fresh_name(tensor.name))
    for tensor, name in renamed.items():
        if tensor.is_input or tensor.is_output:
            edits.rename(tensor, name)
    for port in candidate.graph.index.main.input_ports:
        if port.tensor.name not in main.tensors:
            unused = Port(index.local(main, port.tensor.name), protos.clone(port.info))
            edits.set_inputs(main, [*main.input_ports, unused])
    return candidate.feed | {tensor.name: value for tensor, value in values.items()}
