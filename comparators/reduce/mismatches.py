"""Ever smaller pairs of models that still disagree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxchain.comparators.compare import Criteria, compare_sides
from onnxchain.comparators.locate.failing_case import FailingCase, failed_outputs
from onnxchain.comparators.locate.layer_errors import in_type_of, interchangeable
from onnxchain.comparators.locate.minimize import minimize_nodes, shortest_prefix
from onnxchain.comparators.locate.search import CulpritSearch, Divergence
from onnxchain.comparators.reduce.reproducer import Reproducer, can_store, declare_outputs
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.tracing.submodels import Submodel


def reduce_mismatch(case: FailingCase, memory: int, offer: Callable[[Reproducer], None], is_one_model: bool) -> None:
    """Start from the culprit, and take in more only if that does not fail by itself."""
    search = CulpritSearch(case, memory)
    finding, cutter = search.find(), search.candidate.cutter
    pairs = _PartPairs(search, finding, is_one_model)

    def fails(nodes: Sequence[Node]) -> bool:
        if found := pairs.failing(nodes):
            offer(found)
        return found is not None

    if fails(finding.nodes):
        minimize_nodes(finding.nodes, fails)
        return
    for nodes in ([*finding.nodes, *cutter.after([finding.tensor])], cutter.nodes):
        if fails(nodes):
            minimize_nodes(shortest_prefix(nodes, fails), fails)
            return


class _PartPairs:
    """Cuts the same part out of both sides."""

    def __init__(self, search: CulpritSearch, finding: Divergence, is_one_model: bool) -> None:
        self._search = search
        self._harmless = set(finding.harmless)
        self._dynamic = finding.is_dynamic
        self._is_one_model = is_one_model
        pairs = search.pairs.items()
        self._feedable = {
            new: old for new, old in pairs if interchangeable(search.reference, old, search.candidate, new)
        }

    def failing(self, nodes: Sequence[Node]) -> Reproducer | None:
        search, case = self._search, self._search.case
        cutter = search.candidate.cutter
        outputs = {search.pairs[t]: t for t in cutter.exits(nodes) if t in search.pairs and t not in self._harmless}
        if not outputs:
            return None
        reference, candidate, feed = self._cut(set(nodes), outputs)
        if not can_store(feed):
            return None
        # An inner tensor is held to the limits of the output that it spoils.
        named = {name: case.tolerances[name] for name in candidate.outputs.values() if name in case.tolerances}
        tolerances = {"": case.tolerances[next(iter(case.expected))], **named}
        criteria = Criteria(Inputs(seed=case.seed, feeds=[feed]), tolerances, case.mask if case.mask in feed else None)
        sides = replace(case.reference, graph=reference.graph), replace(case.candidate, graph=candidate.graph)
        try:
            result = compare_sides(*sides, criteria)
        except OnnxchainError:
            return None
        return Reproducer(*sides, criteria, result.reason or "") if failed_outputs(result) else None

    def _cut(self, inside: set[Node], outputs: Mapping[Tensor, Tensor]) -> tuple[Submodel, Submodel, Feed]:
        """`outputs` go from the reference's to the candidate's. Both parts get the reference's values."""
        theirs, ours = self._search.reference, self._search.candidate
        stops = {new: old for new, old in self._feedable.items() if new.producer not in inside}
        nodes = ours.cutter.behind(outputs.values(), stops)
        candidate = ours.cutter.cut(
            nodes,
            list(outputs.values()),
            lambda t: in_type_of(ours, t, theirs[stops[t]]) if t in stops else ours[t],
            dynamic=self._dynamic,
        )
        declare_outputs(candidate, ours)
        if self._is_one_model:
            return candidate, candidate, candidate.feed
        entries = {stops[new]: new for new in ours.cutter.entries(nodes) if new in stops}
        computed = {self._feedable.get(tensor) for tensor in ours.cutter.results(nodes)}
        their_nodes = theirs.cutter.behind(outputs, set(stops.values()).difference(computed).union(entries))
        reference = theirs.cutter.cut(their_nodes, list(outputs), theirs.__getitem__, dynamic=self._dynamic)
        declare_outputs(reference, theirs)
        feed = _rename(reference, {old.name: new.name for old, new in {**entries, **outputs}.items()}, candidate)
        return reference, candidate, feed


def _rename(reference: Submodel, names: Mapping[str, str], candidate: Submodel) -> Feed:
    """Give the reference the candidate's names for the ports, and all of its inputs. Returns the feed for both."""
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
            edits.set_inputs(
                main, [*main.input_ports, Port(index.local(main, port.tensor.name), protos.clone(port.info))]
            )
    return candidate.feed | {tensor.name: value for tensor, value in values.items()}
