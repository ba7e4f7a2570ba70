"""A finding as users get it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxchain.comparators.culprit import Culprit, CulpritInput, LayerError
from onnxchain.comparators.diff.changes import Differ, attribute_text, stored
from onnxchain.comparators.diff.constants import StoredTensor, constant_change
from onnxchain.comparators.locate.layer_errors import is_float
from onnxchain.comparators.locate.search import CulpritSearch, Divergence
from onnxchain.errors import listed
from onnxchain.loaders.graph.ir import Node, Tensor

_MAX_FUSED = 40


def make_culprit(search: CulpritSearch, finding: Divergence) -> Culprit:
    node = _blamed(search, finding)
    tensor = finding.tensor if finding.tensor.producer is node else next(filter(None, node.outputs))
    way = search.on_the_way() if finding.kind != "fusion" else []
    entries = search.candidate.cutter.entries(finding.nodes)
    return Culprit(
        node=node.name,
        op_type=node.op_type,
        tensor=tensor.name,
        kind=finding.kind,
        reason=_reason(search, finding, way),
        feed=search.case.number,
        reference_tensor=search.pairs[tensor].name if tensor in search.pairs else None,
        own_error=finding.own_error,
        inherited_error=max((search.errors.get(entry, 0.0) for entry in entries), default=0.0),
        output_error=finding.output_error,
        inputs=tuple(_input(search, source) for source in node.inputs if source),
        attributes={attribute.name: attribute_text(node, attribute) for attribute in node.proto.attribute},
        differences=tuple(_differences(search, finding, node)),
        among=tuple(t.name for t in search.candidate.cutter.results(finding.nodes) if len(finding.nodes) > 1),
        first_non_finite=next((t.name for t in way if _turns_non_finite(search, t)), None),
        first_integer=next((t.name for t in way if _is_wrong_integer(search, t)), None),
        harmless=tuple(t.name for t in finding.harmless),
        layers=tuple(
            LayerError(
                node=t.producer.name,
                op_type=t.producer.op_type,
                tensor=t.name,
                error=search.errors[t],
                own_error=search.own[t],
            )
            for t in search.pairs
            if t.producer is not None
        ),
    )


def _blamed(search: CulpritSearch, finding: Divergence) -> Node:
    """Of nodes without counterparts, the first that works on the data is where the sides were last seen together."""
    last = finding.tensor.producer
    assert last is not None
    if finding.kind == "fusion":
        return last
    trace = search.candidate
    for node in finding.nodes:
        reads_data = any(tensor in search.pairs and is_float(trace, tensor) for tensor in node.dependencies())
        if reads_data and node.op not in ("Cast", "Identity") and any(is_float(trace, t) for t in node.outputs if t):
            return node
    return last


def _differences(search: CulpritSearch, finding: Divergence, node: Node) -> Iterator[str]:
    counterpart = search.alignment.counterpart(node)
    if counterpart is not None and (counterpart.op == node.op or len(finding.nodes) == 1):
        changes = list(Differ(search.alignment).nodes(counterpart, node))
        if counterpart.op == node.op or sum(change.kind == "node" for change in changes) == 1:
            yield from (change.detail for change in changes)
            return
    if finding.kind == "fusion" or finding.tensor not in search.pairs:
        return
    # One side has fused or split the nodes, so only their weights can be held against each other.
    stops = {search.pairs[t] for t in search.candidate.cutter.entries(finding.nodes) if t in search.pairs}
    others = search.reference.cutter.behind([search.pairs[finding.tensor]], stops)
    if len(others) > _MAX_FUSED:
        return
    yield f"the reference computes {finding.tensor.name!r} with {' → '.join(other.op_type for other in others)}"
    for name, weight in _weights(finding.nodes).items():
        alike = {other: old for other, old in _weights(others).items() if old.type == weight.type}
        found = {other: constant_change(old, weight) for other, old in alike.items()}
        if found and all(found.values()):
            sole = found.get(name) or (len(found) == 1 and next(iter(found.values())))
            yield f"the weight {name!r} {sole or 'equals none of ' + listed(found)}"


def _weights(nodes: Sequence[Node]) -> dict[str, StoredTensor]:
    return {tensor.name: weight for node in nodes for tensor in node.inputs if (weight := stored(tensor))}


def _reason(search: CulpritSearch, finding: Divergence, way: list[Tensor]) -> str:
    if finding.kind == "fusion":
        ops, side = (
            " → ".join(node.op_type for node in finding.nodes),
            "reference" if finding.in_reference else "candidate",
        )
        return (
            f"the {side}'s backend gives another result for {ops} in one piece than with every tensor exposed, "
            "so a fusion or another optimization is at fault"
        )
    if finding.kind == "drift":
        first = next((tensor.name for tensor in way if search.errors[tensor] > search.case.limit), None)
        passes = f", and pass the tolerance at {first!r}" if first else ""
        return f"no one node is at fault: small errors add up{passes}. This node adds the most"
    if len(finding.nodes) > 1:
        return (
            f"it is one of {len(finding.nodes)} nodes that together are wrong even on the reference's inputs. "
            "The reference has nothing to compare the tensors between them with"
        )
    ours, theirs = search.candidate.form(finding.tensor), search.reference.form(search.pairs[finding.tensor])
    if ours and theirs and ours[1] != theirs[1]:
        return f"its result has the shape {list(ours[1])}, and the reference's {list(theirs[1])}"
    if _turns_non_finite(search, finding.tensor):
        expected = search.reference[search.pairs[finding.tensor]].astype(float)
        peak = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        return f"it gives NaN or infinity, where the reference has values of up to {peak:.3g}"
    return "its result is wrong even on the reference's inputs"


def _input(search: CulpritSearch, tensor: Tensor) -> CulpritInput:
    constant = stored(tensor) if search.candidate.cutter.is_constant(tensor) else None
    if constant is not None:
        return CulpritInput(tensor=tensor.name, type=constant.type, is_constant=True, error=None)
    form = search.candidate.form(tensor)
    kind = f"{form[0].name}{list(form[1])}" if form else "no tensor"
    return CulpritInput(tensor=tensor.name, type=kind, is_constant=False, error=search.errors.get(tensor))


def _turns_non_finite(search: CulpritSearch, tensor: Tensor) -> bool:
    if search.errors[tensor] < math.inf or not (is_float(search.candidate, tensor)):
        return False
    values = search.candidate[tensor], search.reference[search.pairs[tensor]]
    ours, theirs = (np.count_nonzero(~np.isfinite(value)) for value in values)
    return bool(ours > theirs)


def _is_wrong_integer(search: CulpritSearch, tensor: Tensor) -> bool:
    form = search.candidate.form(tensor)
    return form is not None and form[0].kind in "iub" and search.errors[tensor] > 0
